"""Code completion. The prompts are those of the models' own cards."""

import ollama
import openai
import pytest
from tokenizers import Tokenizer

from testing.api import Api, C
from tests.support.cache import downloaded
from tests.support.models import add_tokens, convert, write_tiny
from tests.support.stack import stack

PREFIX, SUFFIX = "def add(a, b):\n    total = ", "\n    return total\n"
CODE = {"input_prefix": PREFIX, "input_suffix": SUFFIX}
QWEN = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def api(started, bus, coder):
    return Api(started.stack(bus, ("-m", coder)))


def test_each_client_gets_what_the_models_own_prompt_gives(api):
    expected = api.text(QWEN, max_tokens=8)
    assert expected != api.text(PREFIX, max_tokens=8)
    assert api.ask("/infill", **CODE, n_predict=8)["content"] == expected
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none")
    stream = client.completions.create(
        model="coder", prompt=PREFIX, suffix=SUFFIX, stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
    options = {"temperature": 0, "num_predict": 8, "repeat_penalty": 1}
    assert (
        ollama.Client(api.url).generate("coder", PREFIX, SUFFIX, options=options).response
        == expected
    )
    assert "insert" in ollama.Client(api.url).show("coder").capabilities


def test_other_files_come_first_and_the_oldest_give_way(api):
    extra = [{"filename": "old.py", "text": "x" * 3000}, {"filename": "a.py", "text": "a = 1\n"}]
    prompt = f"<|repo_name|>project\n<|file_sep|>a.py\na = 1\n<|file_sep|>current_file\n{QWEN}a +"
    found = api.ask("/infill", **CODE, input_extra=extra, prompt="a +", n_predict=4, n_probs=1)
    expected = api.ask("/completion", prompt=prompt, n_predict=4, n_probs=1)
    assert found["completion_probabilities"] == expected["completion_probabilities"]


def test_a_marker_ends_the_reply_and_one_in_the_code_is_text(api, coder):
    pad = Tokenizer.from_file(str(coder / "tokenizer.json")).token_to_id("<|fim_pad|>")
    ended = api.ask("/infill", **CODE, logit_bias=[[pad, 100]], n_predict=8)
    assert (ended["content"], ended["tokens_predicted"], ended["stop_type"]) == ("", 1, "eos")
    reply = api.ask(C, prompt="<|fim_pad|>", suffix="b", max_tokens=1, return_token_ids=True)
    assert pad not in reply["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (
            ["<fim_prefix>", "<fim_middle>", "<fim_suffix>"],
            "<fim_prefix>a<fim_suffix>z<fim_middle>",
        ),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]z[PREFIX]a"),
        (
            ["<｜fim▁hole｜>", "<｜fim▁begin｜>", "<｜fim▁end｜>"],
            "<｜fim▁begin｜>a<｜fim▁hole｜>z<｜fim▁end｜>",
        ),
    ],
    ids=["StarCoder", "Codestral", "DeepSeek"],
)
async def test_other_families_markers_are_found_in_a_folder_and_in_gguf(tmp_path, markers, prompt):
    folder = write_tiny(tmp_path / "model", num_hidden_layers=1)
    expected = add_tokens(folder, markers).encode(prompt).ids
    for model in (folder, convert(folder, tmp_path / "m.gguf", "Q8_0")[0]):
        async with stack(model) as client:
            reply = await client.ask(C, prompt="a", suffix="z", max_tokens=1, return_token_ids=True)
        assert reply["choices"][0]["prompt_token_ids"] == expected


def test_a_model_without_markers_says_so(lone):
    for path, body in (("/infill", CODE), (C, {"prompt": PREFIX, "suffix": SUFFIX})):
        response = lone.post(path, **body)
        assert (response.status_code, response.json()["error"]["code"]) == (
            400,
            "infill_not_supported",
        )


@pytest.mark.full
def test_a_real_model_writes_what_it_does_in_transformers(processes):
    from transformers import pipeline

    model = downloaded("ibm-granite/granite-3.1-1b-a400m-instruct")
    prompt = f"<fim_prefix>{PREFIX}<fim_suffix>{SUFFIX}<fim_middle>"
    generate = pipeline("text-generation", str(model), dtype="float32")
    [expected] = generate(prompt, max_new_tokens=8, do_sample=False, return_full_text=False)
    api = Api(processes.bellpull("serve", "-m", model).ready())
    assert api.ask("/infill", **CODE, n_predict=8)["content"] == expected["generated_text"]
