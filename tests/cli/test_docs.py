"""The docs name what the code has, with its real defaults and limits, and nothing that it lacks."""

import re

import pytest
import typer

from bellpull.bus.memory import MemoryBus
from bellpull.cli.llama_flags import translate
from bellpull.cli.main import app
from bellpull.errors import SetupError
from bellpull.gateway import request
from bellpull.gateway.http import (
    body,
    chat_body,
    connections,
    generation_body,
    reply_rules,
    samplers,
)
from bellpull.gateway.http.llama import infill
from bellpull.gateway.http.vectors import exchange
from bellpull.gateway.prompt import template, texts
from bellpull.gateway.prompt.grammars import checker
from bellpull.gateway.prompt.images import decoding, loading, sources
from bellpull.gateway.service import Gateway
from bellpull.gateway.settings import GatewaySettings
from bellpull.gateway.text import json_text
from bellpull.telemetry.stalls import Cause
from bellpull.telemetry.tracing import Tracing
from testing.api import Api
from testing.processes import ROOT
from tests.support.stack import routes_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def code_in(text):
    return re.findall(r"`([^`]+)`", text)


def table_rows(page, *headings):
    """The cells of every table row directly under these headings."""
    parts = re.split(r"(?m)^#+ (.*)\n", prose(ROOT / "docs" / page))
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    text = re.sub(r"(?m)^\|.*\n\|---.*", "", "".join(sections[name] for name in headings))
    rows = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    assert rows
    return [[cell.strip() for cell in row] for row in rows]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each_page
def test_named_paths_and_benchmarks_exist(page):
    text = page.read_text()
    folders = "benchmarks|deploy|docs|engine_core|schemas|scripts|services|testing|tests"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[\w./-]*\w", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"\bbenchmarks\.([a-z]\w+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(
    ("command", "page", "headings"),
    [
        ("serve", "configuration.md", ("Engine", "Gateway", "Allocator", "Process")),
        ("stage", "stages.md", ("Devices",)),
        ("chat", "commands.md", ("chat",)),
        ("bench", "commands.md", ("bench",)),
    ],
)
def test_the_tables_of_flags_have_every_flag_and_its_default(command, page, headings):
    rows = [row for row in table_rows(page, *headings) if row[0].startswith("`-")]
    documented = {frozenset(code_in(flags)): default.strip("`") for flags, default, _ in rows}
    options = {
        frozenset(option.opts + option.secondary_opts): option
        for option in COMMANDS[command].params
        if option.opts[0].startswith("-")
    }
    if command == "stage":
        shared = {frozenset(option.opts) for option in COMMANDS["allocator"].params}
        options = {flags: option for flags, option in options.items() if flags not in shared}
    elif command != "serve":  # the page's first paragraph has it, for all the clients
        del options[frozenset(["--api-key"])]
    assert documented.keys() == options.keys()
    for flags, option in options.items():
        default, said = option.default, documented[flags]
        if isinstance(option.show_default, str):  # it is worked out later, and --help describes it
            assert said == option.show_default or not option.show_default[0].isdigit(), flags
        elif isinstance(default, bool):
            assert said in (("on",) if default else ("off", "")), flags
        elif isinstance(default, int | float):
            assert float(said) == default, flags
        elif default not in (None, "{}"):
            assert said == default, flags


def fate_of(flag):
    try:
        found = translate(["serve", flag, "1"])
    except SetupError as error:
        return "refused" if "is not supported" in str(error) else "translated"
    if any("changes nothing" in note for note in found.notes):
        return "accepted"
    return "own" if flag in found.words else "translated"


def test_llama_servers_flags_are_taken_as_its_table_says():
    own = {name for p in COMMANDS["serve"].params for name in p.opts + p.secondary_opts}
    for flags, said in table_rows("llama-server.md", "Flags"):
        for flag in (flag for flag in code_in(flags) if re.fullmatch(r"[\w-]+", flag)):
            if "own flags" in said:
                assert flag in own
            else:
                assert fate_of(flag) in re.findall("translated|accepted|refused", said), flag


async def test_the_tables_of_routes_have_every_route():
    rows = table_rows("api.md", "API") + table_rows("pages.md", "How the pages are made")
    documented = {path for row in rows for path in re.findall(r"/[\w./-]+", row[0])}
    gateway = Gateway(MemoryBus(), Tracing("gateway"), GatewaySettings())
    real = {re.sub("{.*}", "NAME", path) for _, path in routes_of(gateway)}
    gateway.close()
    documented |= {"/", "/monitor", "/web/NAME", "/favicon.ico"}  # the pages and their files
    assert real == documented | {path.removeprefix("/v1") for path in documented}


def test_the_table_of_stalls_has_every_cause():
    rows = table_rows("observability.md", "Stalls") + table_rows(
        "outages.md", "Time lost to an outage"
    )
    assert {name for row in rows for name in code_in(row[0]) if name[0] != "-"} == set(Cause)


def test_the_tables_of_metrics_have_every_metric(processes, tiny_moe):
    tables = {
        "bellpull_": table_rows("observability.md", "Metrics and slots"),
        "llamacpp:": table_rows("llama-server.md", "Metrics"),
    }
    documented = {
        prefix + name for prefix, rows in tables.items() for row in rows for name in code_in(row[0])
    }
    api = Api(processes.bellpull("serve", "-m", tiny_moe).ready())
    assert set(re.findall(r"# TYPE (\S+)", api.http.get("/metrics").text)) == documented


def test_the_table_of_sampling_fields_has_their_defaults():
    defaults, said = samplers.SamplerFields().model_dump(), {}
    for names, default, meaning in table_rows("api.md", "Sampling"):
        if default.isdigit():
            said |= {name: default for name in code_in(names) if name in defaults}
        said |= dict(re.findall(r"`(\w+)`(?: tokens)? \(([\d.]+)", meaning))
    assert len(said) > 10
    assert {name: float(value) for name, value in said.items()} == {n: defaults[n] for n in said}


# By the row's name: its numbers in order, or the first of them.
LIMITS = {
    "Headers": (
        *(connections.MAX_HEAD_BYTES / 2**10, connections.HEAD_S),
        *(connections.MAX_UNFINISHED_HEADS, connections.MAX_PIPELINED),
    ),
    "An idle connection": (connections.HEAD_S, connections.KEEP_ALIVE_S),
    "An upload": (body.UPLOAD_RATE / 2**10, body.UPLOAD_S),
    "Body": (body.MAX_BODY_BYTES / 2**20, body.MAX_IMAGE_BODY_BYTES / 2**20, json_text.MAX_DEPTH),
    "JSON in a body": (*json_text.MAX_COUNTS.values(), json_text.MAX_DIGITS),
    "Sequences in a request": (generation_body.MAX_SEQUENCES,),
    "Texts to embed": (exchange.MAX_TEXTS, texts.MAX_TOKENS / 2**20, exchange.MAX_FLOATS / 2**20),
    "`stop_token_ids`": (
        reply_rules.MAX_STOP_TOKENS,
        reply_rules.MAX_BAD_WORDS,
        reply_rules.MAX_BAD_WORD_CHARACTERS,
    ),
    "Files in `input_extra`": (infill.MAX_SNIPPETS,),
    "Messages": (chat_body.MAX_MESSAGES,),
    "`guided_choice`": (generation_body.MAX_CHOICES,),
    "Tools": (chat_body.MAX_TOOLS,),
    "Checking a grammar": (checker.LIMIT_S, checker.MEMORY_BYTES / 2**30),
    "An image": (
        decoding.MAX_PIXELS / 1e6,
        decoding.MAX_WEBP_PIXELS / 1e6,
        decoding.LONGEST_SIDE,
        decoding.MAX_GIF_HEADER_BYTES / 2**10,
    ),
    "A request's images": (loading.MAX_FILE_BYTES / 2**20, loading.MAX_TILE_BYTES / 2**20),
    "A remote image": (
        sources.MAX_REMOTE_BYTES / 2**20,
        sources.REMOTE_WAIT_S,
        sources.MAX_REDIRECTS,
    ),
    "DRY's": (samplers.MAX_BREAKERS, samplers.MAX_BREAKER_CHARACTERS),
    "Stop strings": (generation_body.MAX_STOPS, generation_body.MAX_STOP_CHARACTERS),
    "`logit_bias`": (samplers.MAX_BIASES,),
    "Alternatives": (generation_body.MAX_TOP_LOGPROBS,),
    "Log-probabilities": (request.MAX_HELD_LOGPROBS,),
    "Rendering a chat template": (template.MAX_RENDER_S, template.MAX_CHARACTERS / 2**20),
    "A client that reads nothing": (connections.UNREAD_S,),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_table_of_limits_has_the_real_ones(name):
    (said,) = (limit for what, limit in table_rows("api.md", "Limits") if what.startswith(name))
    numbers = tuple(float(n.replace(",", "")) for n in re.findall(r"\d[\d,]*", said))
    assert numbers[: len(LIMITS[name])] == LIMITS[name]
