"""The `bellpull` command."""

import contextlib
import gc
import json
import logging
import os
import resource
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

import typer
import uvloop

from bellpull.cli import stalls as stall_views
from bellpull.cli.listings import (
    print_experts,
    print_models,
    print_usage,
    served_model,
)
from bellpull.cli.llama_flags import from_llama_server
from bellpull.cli.options import (
    AllocatorFlags,
    CommonFlags,
    EngineFlags,
    GatewayFlags,
    InspectFlags,
    listed,
    refuse_quoted_variables,
    with_flag_groups,
)
from bellpull.engine.stage.settings import StageSettings
from bellpull.errors import SetupError

if TYPE_CHECKING:
    from bellpull.cli.client import ApiClient
    from bellpull.cli.run import ServiceHost

app = typer.Typer(
    help="A self-hosted LLM server for many users at once.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def allow_many_streams() -> None:
    """Each stream is a file descriptor, and the usual soft limit is 1,024."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def run_services(common: CommonFlags, add: "Callable[[ServiceHost], None]") -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%FT%T%z")
    logging.getLogger("bellpull").setLevel(common.log_level.upper())
    # These libraries' threads would only compete with the engine's.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    allow_many_streams()
    # With the default of 700, each message that serves many streams sets off a collection.
    gc.set_threshold(50_000, 2, 2)
    # The longest that the trace exporter's thread may keep the GIL from the scheduler.
    sys.setswitchinterval(0.0005)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    from bellpull.cli.run import ServiceHost

    async def run() -> None:
        host = ServiceHost(common)
        add(host)
        await host.run()

    uvloop.run(run())


def _on_nats(common: CommonFlags) -> CommonFlags:
    if not listed(common.nats):
        raise SetupError(
            "a single service needs --nats URL to reach the others; "
            "`bellpull serve` runs all three without NATS"
        )
    return common


def _show(found: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        print_text(found)


@app.callback(invoke_without_command=True)
def options(
    show_version: Annotated[
        bool, typer.Option("--version", "-V", help="Show the version.")
    ] = False,
) -> None:
    if show_version:
        print(f"bellpull {version('bellpull')}")
        raise typer.Exit


@app.command()
@with_flag_groups
def serve(
    engine: EngineFlags, gateway: GatewayFlags, allocator: AllocatorFlags, common: CommonFlags
) -> None:
    """Run the gateway, the allocator and an engine for each model in one process."""

    def add(host: "ServiceHost") -> None:
        host.add_engine(engine)
        host.add_allocator(allocator)
        host.add_gateway(gateway, is_alone=not listed(common.nats))

    run_services(common, add)


@app.command()
@with_flag_groups
def gateway(flags: GatewayFlags, common: CommonFlags) -> None:
    """Run a gateway: the HTTP API."""
    run_services(_on_nats(common), lambda host: host.add_gateway(flags, is_alone=False))


@app.command()
@with_flag_groups
def allocator(flags: AllocatorFlags, common: CommonFlags) -> None:
    """Run the allocator: the queue, and the choice of engine and slot."""
    run_services(_on_nats(common), lambda host: host.add_allocator(flags))


@app.command()
@with_flag_groups
def engine(flags: EngineFlags, common: CommonFlags) -> None:
    """Run an engine for each model."""
    run_services(_on_nats(common), lambda host: host.add_engine(flags))


@app.command()
@with_flag_groups
def stage(flags: StageSettings, common: CommonFlags) -> None:
    """Offer this machine's devices to engines that have a `remote` in their --device."""
    run_services(_on_nats(common), lambda host: host.add_stages(flags))


@app.command()
@with_flag_groups
def inspect(flags: InspectFlags) -> None:
    """Show a model's family, types and memory, and whether it fits, without loading it."""
    from bellpull.cli.inspect import print_report, report

    if not (model := flags.given or flags.model):
        raise SetupError("name a model: `bellpull inspect` takes a hub id, a folder or a GGUF file")
    found = report(replace(flags, model=model))
    _show(found, flags.as_json, print_report)
    raise typer.Exit(0 if found["fits"] else 1)


Url = Annotated[str, typer.Argument(help="The server.", envvar="BELLPULL_URL")]
Keys = Annotated[
    list[str] | None,
    typer.Option(help="The server's key.", envvar="BELLPULL_API_KEY", metavar="KEY"),
]
ModelName = Annotated[
    str | None, typer.Option("--model", "-m", help="The model's name.", show_default="the only one")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LOCAL_URL = "http://127.0.0.1:8080"


def _server(url: str, keys: list[str] | None) -> "ApiClient":
    from bellpull.cli.client import ApiClient

    return ApiClient(url, next(iter(listed(keys)), None))


ModelsDir = Annotated[
    str | None,
    typer.Option(help="A folder of models.", envvar="BELLPULL_MODELS_DIR", metavar="FOLDER"),
]


@app.command()
def pull(
    models: Annotated[list[str], typer.Argument(help="Hub ids.", metavar="MODEL...")],
    models_dir: ModelsDir = None,
) -> None:
    """Download models into the hub's cache, or into a folder of models."""
    from bellpull.cli import downloads

    for model in models:
        downloads.pull(model, models_dir)


@app.command("list")
def list_models(
    url: Annotated[
        str | None, typer.Argument(help="A server, to list its models and their states instead.")
    ] = None,
    api_key: Keys = None,
    models_dir: ModelsDir = None,
    as_json: AsJson = False,
) -> None:
    """List the models in the hub's cache and in a folder of models, with their sizes."""
    if url:
        found = map(served_model, _server(url, api_key).listing("/v1/models", "data"))
        _show(list(found), as_json, print_models)
    else:
        from bellpull.cli.downloads import on_disk

        _show(list(on_disk(models_dir)), as_json, print_models)


@app.command()
def chat(
    url: Url = LOCAL_URL,
    api_key: Keys = None,
    model: ModelName = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Ask this, before any piped text, and end.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    temperature: Annotated[
        float, typer.Option("--temperature", "--temp", help="0 takes the likeliest token.", min=0)
    ] = 0.7,
    max_tokens: Annotated[int | None, typer.Option(help="Of each reply.", min=1)] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeatable.")] = None,
) -> None:
    """Chat with a running server, and see the speeds of each reply."""
    from bellpull.cli.chat import chat

    fields = {"model": model, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    chat(_server(url, api_key), fields, system, prompt)


@app.command()
def bench(
    url: Url = LOCAL_URL,
    api_key: Keys = None,
    model: ModelName = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(
            "--concurrency", "-c", help="Clients at once.", metavar="N,N...", show_default="1,2,4,8"
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(help="At each concurrency.", min=1, max=10_000)] = 5,
    prompt_tokens: Annotated[int, typer.Option(help="In each prompt.", min=1, max=1 << 20)] = 32,
    max_tokens: Annotated[int, typer.Option(help="In each reply.", min=1)] = 128,
    token_ids: Annotated[
        bool, typer.Option("--token-ids", help="Send token ids to /v1/completions, not a chat.")
    ] = False,
    extra: Annotated[
        str, typer.Option(help="More request fields, as JSON; null drops one.")
    ] = "{}",
    as_json: AsJson = False,
) -> None:
    """Measure any OpenAI-compatible server at several concurrencies."""
    from bellpull.cli.bench import Workload
    from bellpull.cli.bench_report import bench, parse_clients, parse_extra

    clients, fields = parse_clients(listed(concurrency or ["1,2,4,8"])), parse_extra(extra)
    server = _server(url, api_key)
    workload = Workload(model or server.only_model(), prompt_tokens, max_tokens, token_ids, fields)
    allow_many_streams()
    bench(server, workload, clients, rounds, as_json)


@app.command()
def stalls(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            help="The server, and a request's or a trace's id to see only that.",
            metavar="[URL] [ID]",
            show_default=f"$BELLPULL_URL, or {LOCAL_URL}",
        ),
    ] = None,
    api_key: Keys = None,
    cause: Annotated[str | None, typer.Option(help="Only stalls with this cause.")] = None,
    engine: Annotated[str | None, typer.Option(help="Only those on this engine.")] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help="Only this model's.")] = None,
    key: Annotated[str | None, typer.Option(help="Only those of the key with this name.")] = None,
    since: Annotated[str, typer.Option(help="How far back, such as 10m.")] = "24h",
    limit: Annotated[int, typer.Option(help="How many to list.", min=1)] = 20,
    by_cause: Annotated[bool, typer.Option("--by-cause", help="Show only the sums.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say why a request was slow, or list the recent stalls with their causes."""
    url, name = stall_views.split_words(words or [])
    server = _server(url or os.environ.get("BELLPULL_URL") or LOCAL_URL, api_key)
    if name:
        answer = server.get("/requests", {"id": name}, "known_since")
        _show(answer, as_json, stall_views.print_requests)
        raise typer.Exit(0 if answer["requests"] else 1)
    query = {"cause": cause, "engine": engine, "model": model, "key": key, "limit": limit}
    query["seconds"] = stall_views.parse_seconds(since)
    answer = server.get("/stalls", query, "known_since")
    part = answer["by_cause" if by_cause else "stalls"]
    print_text = stall_views.print_sums if by_cause else stall_views.print_stalls
    _show(part if as_json else answer, as_json, print_text)
    if as_json:  # a list has no place for them
        stall_views.print_gaps(answer, sys.stderr)


@app.command()
def experts(url: Url = LOCAL_URL, api_key: Keys = None, as_json: AsJson = False) -> None:
    """Show the expert cache's hit rate, and what other sizes would give."""
    _show(_server(url, api_key).listing("/experts", "experts"), as_json, print_experts)


@app.command()
def usage(url: Url = LOCAL_URL, api_key: Keys = None, as_json: AsJson = False) -> None:
    """Show the requests and tokens of each key: all with an admin key, and otherwise your own."""
    _show(_server(url, api_key).listing("/usage", "usage"), as_json, print_usage)


def main() -> None:
    status = 0
    try:
        refuse_quoted_variables(os.environ)
        app(args=from_llama_server(sys.argv[1:]), prog_name="bellpull")
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except SystemExit as exit_:
        status = int(exit_.code or 0)
    with contextlib.suppress(BrokenPipeError):  # as after `| head`
        sys.stdout.flush()
        sys.stderr.flush()
    # The services are closed by now. A usual exit would wait for a download or a load to end.
    os._exit(status)
