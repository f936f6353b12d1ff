"""The `bellpull` command."""

import gc
import json
import logging
import os
import resource
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any

import typer
import uvloop

from bellpull.cli.client import fetch
from bellpull.cli.options import (
    AllocatorFlags,
    CommonFlags,
    EngineFlags,
    GatewayFlags,
    flag,
    listed,
    with_flag_groups,
)
from bellpull.errors import SetupError

if TYPE_CHECKING:
    from bellpull.cli.run import Process

app = typer.Typer(
    help="A self-hosted LLM server for many users at once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def run_services(common: CommonFlags, add: "Callable[[Process], None]") -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("bellpull").setLevel(common.log_level.upper())
    # Threads of theirs would only compete with the stages.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Each stream is a file descriptor, and the usual soft limit is 1,024.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # With the default of 700, every frame for many streams sets off a collection.
    gc.set_threshold(50_000, 2, 2)
    # The trace exporter's thread may keep the scheduler from the GIL for this long.
    sys.setswitchinterval(0.0005)
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    from bellpull.cli.run import Process

    async def run() -> None:
        process = Process(common)
        add(process)
        await process.run()

    uvloop.run(run())


def _on_nats(common: CommonFlags) -> CommonFlags:
    if not listed(common.nats):
        raise SetupError(
            "a single service needs --nats URL to reach the others; "
            "`bellpull serve` runs all three without NATS"
        )
    return common


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"bellpull {version('bellpull')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command()
@with_flag_groups
def serve(
    engine: EngineFlags, gateway: GatewayFlags, allocator: AllocatorFlags, common: CommonFlags
) -> None:
    """Run the gateway, the allocator and an engine in one process."""

    def add(process: "Process") -> None:
        process.add_engine(engine)
        process.add_allocator(allocator)
        process.add_gateway(gateway, is_alone=not listed(common.nats))

    run_services(common, add)


@app.command()
@with_flag_groups
def gateway(flags: GatewayFlags, common: CommonFlags) -> None:
    """Run a gateway: the HTTP API."""
    run_services(_on_nats(common), lambda process: process.add_gateway(flags, is_alone=False))


@app.command()
@with_flag_groups
def allocator(flags: AllocatorFlags, common: CommonFlags) -> None:
    """Run the allocator: the queue, and the choice of engine and slot."""
    run_services(_on_nats(common), lambda process: process.add_allocator(flags))


@app.command()
@with_flag_groups
def engine(flags: EngineFlags, common: CommonFlags) -> None:
    """Run an engine: one model."""
    run_services(_on_nats(common), lambda process: process.add_engine(flags))


Url = Annotated[str, typer.Argument(help="A gateway.", envvar="BELLPULL_URL")]
Keys = Annotated[list[str] | None, flag("--api-key", "The gateway's key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LOCAL_URL = "http://127.0.0.1:8080"


def _show(found: list[dict[str, Any]], as_json: bool, table: Callable[[Any], None]) -> None:
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        table(found)


@app.command()
def stalls(
    url: Url = LOCAL_URL,
    api_key: Keys = None,
    limit: Annotated[int, typer.Option(help="How many to list.", min=1)] = 20,
    as_json: AsJson = False,
) -> None:
    """List the recent slow spells, newest first, each with its cause."""
    from bellpull.cli.stalls import print_stalls

    _show(fetch(url, next(iter(listed(api_key)), None), "stalls")[:limit], as_json, print_stalls)


@app.command()
def experts(url: Url = LOCAL_URL, api_key: Keys = None, as_json: AsJson = False) -> None:
    """Show the expert cache's hit rate, and what other sizes would give."""
    from bellpull.cli.experts import print_experts

    _show(fetch(url, next(iter(listed(api_key)), None), "experts"), as_json, print_experts)


def main() -> None:
    status = 0
    try:
        app(prog_name="bellpull")
    except SetupError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 1
    except SystemExit as exit_:
        status = int(exit_.code or 0)
    sys.stdout.flush()
    sys.stderr.flush()
    # The services are closed by now, and a download or a load that is still going is not wanted.
    os._exit(status)
