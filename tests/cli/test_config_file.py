"""`--config FILE`, read by the real command line."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from bellpull.cli import main, options
from bellpull.cli.config_file import FILE_FLAGS
from bellpull.cli.gateway_settings import settings_from
from bellpull.cli.llama_flags import from_llama_server
from bellpull.cli.model_flags import named_models
from bellpull.errors import SetupError
from testing.api import Api, C
from tests.e2e.test_examples import blocks


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """The flags that the services would be started with, by group."""
    found = SimpleNamespace()
    process = SimpleNamespace(
        add_engine=lambda flags: setattr(found, "engine", flags),
        add_allocator=lambda flags: setattr(found, "allocator", flags),
        add_gateway=lambda flags, is_alone: setattr(found, "gateway", flags),
    )

    def run_services(common, add):
        found.common = dataclasses.replace(common, config=None)
        add(process)

    monkeypatch.setattr(main, "run_services", run_services)

    def run(text, *words, command="serve"):
        vars(found).clear()
        (tmp_path / "bellpull.toml").write_bytes(text.encode())
        words = from_llama_server([command, *words, "--config", str(tmp_path / "bellpull.toml")])
        main.app(words, standalone_mode=False)
        return SimpleNamespace(**vars(found))

    return run


def test_a_file_gives_what_the_same_flags_give(parse):
    text = """
        version = "1"
        model = "owner/repo:Q8_0"
        parallel = 4
        ctx_size = "2048"
        Cache-Type = "Q8_0"
        layer-split = [11, 22]
        regroup = false
        cpu-moe = true
        api-key = ["one", 2]
        allow-origin = "https://a.example"
        engine-wait = 0.5
        slot-policy = "lru"
    """
    words = "-m owner/repo:Q8_0 --batch 4 -c 2048 --cache-type q8_0 --layer-split 11,22"
    words += " --no-regroup --cpu-moe --api-key one --api-key 2 --allow-origin https://a.example"
    words += " --engine-wait 0.5 --slot-policy lru"
    expected = parse("", *words.split())
    assert expected.engine.batch == 4
    assert parse(text) == parse("\ufeff" + text.replace("\n", "\r\n")) == expected


def test_a_flag_wins_over_a_variable_and_a_variable_over_the_file(parse, monkeypatch):
    monkeypatch.setenv("BELLPULL_BATCH", "2")
    monkeypatch.setenv("BELLPULL_THREADS", "2")
    engine = parse('model = "m"\nbatch = 1\nthreads = 1\nctx-size = 1', "-t", "3").engine
    assert (engine.ctx_size, engine.batch, engine.threads) == (1, 2, 3)


def test_defaults_for_requests_are_overridden_field_by_field(parse):
    text = """model = "m"
        [default]
        temperature = 0.2
        top_k = 7
        chat_template_kwargs = { enable_thinking = false }
    """
    defaults = settings_from(parse(text, "--temp", "0.9").gateway, True).defaults
    kwargs = {"enable_thinking": False}
    assert defaults == {"temperature": 0.9, "top_k": 7, "chat_template_kwargs": kwargs}


def test_paths_are_taken_from_the_files_folder(parse, tmp_path):
    (tmp_path / "m.gguf").touch()
    found = parse('model = "m.gguf"\nmodel-draft = "a/b"\napi-key-file = "keys"\nnats-ca = "~/ca"')
    assert (found.engine.models, found.engine.model_draft) == ([str(tmp_path / "m.gguf")], "a/b")
    assert found.gateway.api_key_file == tmp_path / "keys"
    assert found.common.nats_ca == Path.home() / "ca"


def test_every_flag_that_takes_a_file_is_treated_as_one():
    groups = (options.EngineFlags, options.GatewayFlags, options.CommonFlags)
    fields = [field for group in groups for field in dataclasses.fields(group)]
    paths = {f.name.replace("_", "-") for f in fields if f.type == Path | None}
    # Three are taken as text, since an empty Path would be the current folder.
    assert {*paths, "cache-dir", "lora", "mmproj", "models-dir"} == {*FILE_FLAGS, "config"}


def test_one_file_serves_every_service(parse):
    text = 'nats = "host"\nmodel = "m"\nport = 9\nmax-queue = 3'
    assert parse(text, command="engine").engine.models == ["m"]
    assert parse(text, command="gateway").gateway.port == 9
    assert parse(text, command="allocator").allocator.max_queue == 3


def test_a_models_table_wins_over_the_flags_that_all_models_share(parse, tmp_path):
    text = """
        [models.chat]
        model = "a/b"
        batch = 2
        lora = ["terse"]
        default = { temperature = 0.1 }
        [models."c/d"]
        on_demand = true
    """
    found = parse(text, "-m", "c/d", "--batch", "8", "--top-k", "3")
    other, chat = named_models(found.engine)
    assert (chat.name, chat.settings.model, chat.settings.batch) == ("chat", "a/b", 2)
    assert list(chat.settings.lora) == [str(tmp_path / "terse")]
    assert (other.name, other.settings.batch, other.settings.lora) == ("c/d", 8, None)
    assert (chat.is_pinned, other.is_pinned) == (True, False)
    defaults_for = settings_from(found.gateway, True).defaults_for
    assert (defaults_for("chat"), defaults_for("c/d")) == (
        {"top_k": 3, "temperature": 0.1},
        {"top_k": 3},
    )


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("", "-m a/b -m c/d --alias x", "--alias is for one model"),
        ("", "-m a/b -m c/d --lora x", "--lora is for one model"),
        ("", "-m a/b -m a/b", "two models would be served as 'a/b'"),
        ("[models.typo]\nbatch = 1", "-m a/b", "'typo', which is not served"),
        ("", "", "name a model with -m"),
    ],
)
def test_flags_that_do_not_say_which_model_they_mean_are_refused(parse, text, words, cause):
    with pytest.raises(SetupError, match=cause):
        named_models(parse(text, *words.split()).engine)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version 2.*reads version 1"),
        ("api-keys = 'k'", "did you mean 'api-key'"),
        ("temperature = 1", r"under \[default\]"),
        ("[engine]\nbatch = 1", "put its keys at the top"),
        ("config = 'other.toml'", "'config' is no flag"),
        ("batch = 0", "'batch' is wrong"),
        ("batch = 1.5", "'batch' is wrong"),
        ("batch = true", "not true or false"),
        ("webui = 'perhaps'", "'webui' is wrong"),
        ("host = {a = 1}", "not a table"),
        ("batch = 1\nparallel = 2", "--batch a second time"),
        ("[models.a]\nport = 1", r"under .models.\"a\"., 'port' cannot be set for one model"),
        ("[models.a]\nalias = 'b'", "the table's name"),
        ("[models.a]\nbatch = 0", "'batch' is wrong"),
        ("[models.a]\non-demand = 1", "true or false"),
        ("models = ['a']", "give each a table"),
        ("[[model]]\nbatch = 1", r"is written .models.NAME"),
        ("model: a/b", "is not TOML.*line 1"),
        ("batch = " + "[" * 5000, "is not TOML"),
        ("#" * (2 << 20), "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_the_file_and_the_fix(parse, text, cause):
    with pytest.raises(SetupError, match=f"bellpull.toml.*{cause}"):
        parse(text, "-m", "m")


@pytest.mark.parametrize("empty", ['""', "[]"])
def test_an_empty_key_does_not_leave_the_server_open(parse, empty):
    with pytest.raises(SetupError, match="--api-key is empty"):
        settings_from(parse(f"api-key = {empty}", "-m", "m").gateway, True)


@pytest.mark.parametrize(("text", "words"), [('models-dir = ""', ()), ("", ("--models-dir", ""))])
def test_an_empty_folder_of_models_is_not_the_current_one(parse, text, words):
    with pytest.raises(SetupError, match="name a model"):
        named_models(parse(text, *words).engine)


def test_the_manuals_example_is_read(parse):
    (example,) = blocks("configuration.md", "toml")
    assert parse(example).engine.batch == 8


def test_the_manuals_example_of_several_models_is_read(parse):
    (example,) = blocks("several-models.md", "toml")
    found = {model.name: model.is_pinned for model in named_models(parse(example).engine)}
    assert found == {"chat": True, "search": False}


def test_a_server_and_inspect_take_it(processes, tiny, tmp_path):
    config = tmp_path / "bellpull.toml"
    config.write_text(f'model = "{tiny}"\nalias = "é"\nctx-size = 96\n[default]\nmax_tokens = 3')
    inspect = processes.bellpull("inspect", "--config", config, "--json")
    api = Api(processes.bellpull("serve", env={"BELLPULL_CONFIG": str(config)}).ready())
    reply = api.ask(C, prompt="a", ignore_eos=True)
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("é", 3)
    assert inspect.popen.wait(60) == 0
    assert json.loads(inspect.log)["context"] == 96
