"""The servers that are compared, and how each is started."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.avx2 import build_kernels, check_loaded
from testing.api import Api
from testing.processes import free_port, is_healthy, wait_for

NAMES = {"llama": "llama.cpp", "ik": "ik_llama.cpp"}
# Drafts are measured apart, by benchmarks.speculation.
PLAIN = ("--draft-max", 0)


class UnfitError(Exception):
    """A server that does not start, or writes garbage, is not worth timing."""


class Peer(NamedTuple):
    build: str  # a folder in PEERS/peers
    flags: str
    is_avx2: bool = False

    def __str__(self) -> str:
        return f"{NAMES[self.build]} `{self.flags}`"


def candidates(avx2: bool) -> list[Peer]:
    flags = [
        ("llama", "-fa on"),
        ("llama", "-fa off -kvu -ub 1024"),
        ("ik", "-rtr -fa off"),
        ("ik", "-fa off"),
        ("ik", "-rtr -fa on"),
    ]
    return [Peer(build, own, avx2) for build, own in flags]


def checked(url: str) -> str:
    """This warms it up as well."""
    response = Api(url).post("/v1/completions", prompt="one, two, three, four, five,", max_tokens=3)
    if not response.is_success or response.json()["choices"][0]["text"] != " six, seven":
        raise UnfitError(f"it counts on with {response.text[:80]!r}")
    return url


def start_bellpull(processes: Any, model: Path, avx2: bool = False, bus: str = "memory") -> str:
    kernels = ("--kernels", "avx2") if avx2 else ()
    return checked(processes.stack(bus, ("-m", model, *PLAIN, *kernels)))


def launch_peer(
    processes: Any,
    peers: Path,
    peer: Peer,
    model: Path,
    slots: int,
    context: int,
    prefix: Sequence[str] = (),
) -> tuple[Any, str]:
    """`context` is that of all slots together. `prefix` goes before the command."""
    port, threads = free_port(), len(os.sched_getaffinity(0))
    url = f"http://127.0.0.1:{port}"
    server = processes.start(
        *prefix,
        peers.resolve() / "peers" / peer.build / "bin/llama-server",
        *("-m", model.resolve(), "--port", port),
        *("-t", threads, "-np", slots, "-c", context, "--cache-ram", 0),
        *("--slot-save-path", processes.folder, *peer.flags.split()),
        env=build_kernels(peers, peer.build) if peer.is_avx2 else None,
        cwd=processes.folder,  # ik_llama.cpp writes a log there
    )
    wait_for(lambda: server.popen.poll() is not None or is_healthy(url), str(peer))
    if peer.is_avx2 and server.popen.poll() is None:
        check_loaded(peers, peer.build, server.popen.pid)
    return server, url


def start_peer(
    processes: Any, peers: Path, peer: Peer, model: Path, slots: int, context: int
) -> str:
    server, url = launch_peer(processes, peers, peer, model, slots, context)
    try:
        return checked(url)
    except (UnfitError, httpx.TransportError) as error:
        server.kill()
        raise UnfitError(f"{peer} is left out: {error}") from None
