"""A folder whose only tokenizer is tekken.json, against Mistral's own library and vocabulary."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bellpull.engine.loading.weights.tekken import read_tekken
from bellpull.gateway.prompt.model import ParsedCard
from testing.api import Api
from testing.processes import ROOT
from tests.engine.test_cards import card_of
from tests.engine.test_model_files import refusal
from tests.engine.test_vocabularies import CORPUS, ODD
from tests.support.cache import cached_folder
from tests.support.models import write_tiny

# Their own dependencies are among the tests' already.
PACKAGES = [
    *("mistral-common==1.13.1", "tiktoken==0.14.0"),
    *("pycountry==26.2.16", "pydantic-extra-types==2.11.1"),
]
VERSIONS = {
    "v3": "Mistral, as a list",
    "v7": "Mistral, as a list",
    "v11": "Mistral",
    "v13": "Mistral",
}
SIZE = 3000
TEXTS = [CORPUS, *ODD, "HTTPServer don't 12345 x/\n/y", "Привет, мир! 你好，世界 مرحبا नमस्ते"]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Été", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"{name:0<9}", "type": "function", "function": function}


CALLED = [
    say("user", "Weather?"),
    say("assistant", None, tool_calls=[call("weather", {"city": "Nîmes"}), call("time", {})]),
    say("tool", '{"sky": "clear"}', tool_call_id="weather00"),
    say("tool", 'about "noon"', tool_call_id="time00000"),
]
TALK = [
    say("system", "Be brief."),
    say("user", "Hi"),
    say("assistant", "Hello. "),
    say("user", "Bye"),
]
CHATS = [
    {"messages": [say("user", " Hi there\n")]},
    {"messages": TALK},
    {"messages": [*TALK, say("user", "for now")], "tools": TOOLS},
    {"messages": CALLED, "tools": TOOLS},
    {"messages": [*CALLED, say("assistant", "Clear."), say("user", "Thanks")], "tools": TOOLS},
]


def write_references(folder):
    library = folder / "library"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", library]
    subprocess.run([*install, *PACKAGES], check=True)
    whole = Path(shutil.copy(library / "mistral_common/data/tekken_240911.json", folder))
    data = json.loads(whole.read_text())
    data["vocab"] = data["vocab"][: SIZE + 100]
    later = ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    # The later versions list their special tokens, in any order.
    named = [*list(read_tekken(whole).special_ids)[:20], *later]
    listed = [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(named)]
    cases = {whole.name: [str(whole), TEXTS, []]}
    for version in VERSIONS:
        data["config"] |= {"version": version, "default_vocab_size": SIZE}
        path = folder / f"tekken-{version}.json"
        path.write_text(json.dumps(data | ({"special_tokens": listed} if version[2:] else {})))
        cases[version] = [str(path), [], CHATS]
    answers = subprocess.check_output(
        [sys.executable, "-m", "tests.support.mistral_reference"],
        input=json.dumps(list(cases.values())).encode(),
        env=os.environ | {"PYTHONPATH": str(library)},
        cwd=ROOT,
    )
    (folder / "answers").write_text(json.dumps(dict(zip(cases, json.loads(answers), strict=True))))
    shutil.rmtree(library)


@pytest.fixture(scope="module")
def references():
    return cached_folder("tekken", write_references)


def expected(references, case):
    return json.loads((references / "answers").read_text())[case]


@pytest.fixture
def folder(tmp_path):
    folder = write_tiny(tmp_path / "model", model_type="mistral", vocab_size=SIZE, eos_token_id=2)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder


def test_mistrals_whole_vocabulary_cuts_text_as_its_own_library_does(references, folder):
    shutil.copy(references / "tekken_240911.json", folder / "tekken.json")
    tokenizer = ParsedCard(card_of(folder, 131072)).tokenizer
    found = [tokenizer.encode(text) for text in TEXTS]
    assert found == expected(references, "tekken_240911.json")
    assert [tokenizer.decode(tokens[1:]) for tokens in found] == TEXTS


@pytest.mark.parametrize("version", VERSIONS)
def test_a_chat_gets_the_tokens_that_mistrals_library_gives_it(
    processes, references, folder, version
):
    shutil.copy(references / f"tekken-{version}.json", folder / "tekken.json")
    card = ParsedCard(card_of(folder, SIZE))
    assert card.markup.name == VERSIONS[version]
    api = Api(processes.stack("memory", ("-m", folder)))
    for chat, tokens in zip(CHATS, expected(references, version), strict=True):
        prompt = api.ask("/apply-template", **chat)["prompt"]
        # The gateway gives calls new ids, of nine hexadecimal digits.
        new_ids = dict.fromkeys(re.findall(r"\b[0-9a-f]{9}\b", prompt))
        for new, given in zip(new_ids, ("weather00", "time00000"), strict=False):
            prompt = prompt.replace(new, given)
        assert prompt == card.tokenizer.decode(tokens)
        assert card.tokenizer.encode(prompt) == tokens


def test_a_folders_own_template_comes_first(references, folder):
    shutil.copy(references / "tekken-v7.json", folder / "tekken.json")
    (folder / "chat_template.jinja").write_text("its own")
    assert card_of(folder, SIZE).chat_template == "its own"


def test_a_file_with_too_few_tokens_is_refused(references, folder):
    data = json.loads((references / "tekken-v7.json").read_text())
    (folder / "tekken.json").write_text(json.dumps(data | {"vocab": data["vocab"][:300]}))
    assert "tekken.json does not have the tokens that it states" in refusal(folder)
