"""Every flag of llama-server's is translated, explained or refused by name."""

import re

import pytest
import typer

from bellpull.cli import llama_tables
from bellpull.cli.gateway_settings import settings_from
from bellpull.cli.llama_flags import from_llama_server, translate
from bellpull.cli.main import app
from bellpull.cli.options import GatewayFlags
from bellpull.errors import SetupError

SERVE = typer.main.get_command(app).commands["serve"]
OWN = {name for option in SERVE.params for name in option.opts + option.secondary_opts}
# Flags of ik_llama.cpp's other programs, such as its benchmark.
IK_TOOLS_ONLY = (
    *("-nrep", "--n-repetitions", "-dkvc", "--dump-kv-cache", "--perplexity", "--all-logits"),
    "--output-tensor-name",
)
VALUES = {
    **dict.fromkeys(("-l", "--logit-bias"), "5+1"),
    **dict.fromkeys(("-hff", "--hf-file"), "a-Q8_0.gguf"),
    "--embd-normalize": "2",
}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-hf a/b -hff b-UD-Q4_K_XL-00001-of-00002.gguf", "--model a/b:UD-Q4_K_XL"),
        ("-fa on -m x -b 512 -ub=64 --mlock -np -1", "-m x"),
        ("-nkvo -ctkd q8_0 -Cr 0-3 -cmoed --spec-ngram-map-k4v-size-n 4 -fmoe -mla 3 -m x", "-m x"),
        ("--mirostat 0 --dynatemp-range=0.0 --adaptive-target -1 -ncmoe 0", ""),
        ("-ngl 0 -dev CUDA0,CUDA1", "--device cpu --device cuda:0,cuda:1"),
        ("-ctk q8_0 --top_p 0.9", "--cache-type q8_0 --default top_p=0.9"),
        ("--kv-unified-per-slot 64 --ctx_size=512", "--ctx-size 512 --ctx-size 64"),
        ("--reasoning-budget 0 -rea auto", "--default reasoning_effort=none"),
        ("--reasoning-budget 99", "--default reasoning_budget=99"),
        ("--embeddings --reranking --lora a --models-max 2", "--lora a --models-max 2"),
        ("-rea true --temp -1", "--default reasoning_effort=on --default temperature=0"),
        ("-l 5+1 -l 6-inf", "--default logit_bias=[[5, 1.0], [6, false]]"),
        ("--cors-origins localhost", "--allow-origin localhost"),
        ("--api-key -sp --alias=--lora -c512", "--api-key -sp --alias --lora -c512"),
    ],
)
def test_its_flags_become_ours(theirs, ours):
    assert " ".join(translate(theirs.split()).words) == ours


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        ("--lora-scaled a", "give --lora"),
        ("--spm-infill", "the model's markers"),
        ("--models-preset a.ini", "a table in --config"),
        ("--mirostat 2", "not supported"),
        ("--temp", "needs a value"),
        ("-l pear", "15043"),
        ("-ctx 512", "is no flag"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(theirs, cause):
    with pytest.raises(SetupError, match=f"{theirs.split()[0]} .*{cause}"):
        translate(theirs.split())


def test_no_flag_has_two_fates():
    names = ("RENAMED", "DEFAULTS", "SWITCHES", "SPECIAL", "IDLE", "REFUSED")
    flags = [flag.rstrip("=?") for name in names for flag in getattr(llama_tables, name)]
    assert len(flags) == len(set(flags))
    assert OWN & set(flags) == {"-dev", "--device", "-np", "--parallel"}
    assert llama_tables.OFF_AT.keys() <= llama_tables.REFUSED.keys()


def test_its_variables_are_named_and_their_values_are_not(monkeypatch, capsys):
    for name in ("LLAMA_ARG_HOST", "LLAMA_API_KEY"):
        monkeypatch.setenv(name, "secret")
    assert from_llama_server(["serve"]) == ["serve"]
    said = capsys.readouterr().err
    assert all(f"note: {name} is not read" in said for name in ("LLAMA_ARG_HOST", "LLAMA_API_KEY"))
    assert "secret" not in said


@pytest.mark.parametrize("name", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
def test_a_server_is_not_left_open_because_its_keys_are_llama_servers(monkeypatch, name):
    monkeypatch.setenv(name, "secret")
    with pytest.raises(SetupError, match=f"{name} is not read"):
        settings_from(GatewayFlags(), is_alone=True)
    assert settings_from(GatewayFlags(api_key=["own"]), is_alone=True).api_keys == ("own",)


def llama_flags(source):
    """Each flag that the server takes, with its number of values."""
    for option in (source / "llama/common/arg.cpp").read_text().split("add_opt(common_arg(")[1:]:
        only = re.search(r"(?s)set_examples\(\{(.*?)\}", option)
        if only and not re.search("_SERVER|_COMMON", only[1]):
            continue
        if re.search(r"set_excludes\(\{[^}]*_SERVER", option):
            continue
        names = re.search(r"(?:\{[^}]*\},\s*)+", option)[0]
        handler = re.search(r"\]\(common_params &([^)]*)\)", option)[1]
        for flag in re.findall(r'"(.*?)"', names):
            yield flag, 0 if "bool" in handler else handler.count(",")


def ik_flags(source):
    """Its programs share one parser, so this has only what llama.cpp has in none of its own."""
    text = (source / "ik/common/common.cpp").read_text()
    parser = text.partition("bool gpt_params_find_arg(")[2].partition("\n}\n")[0]
    others = (source / "llama/common/arg.cpp").read_text()
    for branch in re.split(r"\n    if \((?=arg ==)", parser)[1:]:
        for flag in re.findall(r'arg == "(.*?)"', branch.partition("{")[0]):
            if f'"{flag}"' not in others and flag not in IK_TOOLS_ONLY:
                yield flag, branch.partition("\n    }")[0].count("CHECK_ARG")


@pytest.mark.full
@pytest.mark.parametrize(("listed", "at_least"), [(llama_flags, 400), (ik_flags, 100)])
def test_every_flag_in_the_peers_source_is_known(peers, listed, at_least, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    flags, wrong = dict(listed(peers / "src")), {}
    assert len(flags) >= at_least
    for flag, count in flags.items():
        try:
            words = from_llama_server(
                ["serve", flag, *[VALUES.get(flag, "0")] * count, "--regroup"]
            )
        except SetupError as error:
            if f"llama-server's {flag} is not supported; " not in str(error):
                wrong[flag] = str(error)
            continue
        if flag in ("-h", "--help", "--usage", "--version"):
            assert {"-h", "--help", "--version"} & set(words)
            continue
        # Typer's own parser must find no stray word, and the flag after this one intact.
        values, stray, _ = SERVE.make_parser(typer.Context(SERVE)).parse_args(words[1:])
        if stray or "regroup" not in values or (flag in words and flag not in OWN):
            wrong[flag] = words
    assert wrong == {}
