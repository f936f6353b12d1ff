"""The servers that are compared, and how each is started."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.avx2 import build_kernels, check_loaded
from testing.api import Api
from testing.processes import is_healthy, wait_for

OURS = "Bellpull"
NAMES = {"llama": "llama.cpp", "ik": "ik_llama.cpp", "openvino": "OpenVINO"}
# Drafts are measured apart, by benchmarks.speculation.
PLAIN = ("--draft-max", 0)
COUNTING = "Count to twenty: one, two, three, four, five, six,"


class UnfitError(Exception):
    """A server that does not start, or writes garbage, is not worth timing."""


class Peer(NamedTuple):
    build: str  # a key of NAMES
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
        ("openvino", "--batched-tokens 256"),
        ("openvino", "--batched-tokens 1024 --group-size 64"),
    ]
    return [Peer(build, own, avx2) for build, own in flags]


def checked(url: str) -> str:
    """This warms it up as well."""
    response = Api(url).post("/v1/completions", prompt=COUNTING, max_tokens=3)
    if not response.is_success or response.json()["choices"][0]["text"] != " seven, eight":
        raise UnfitError(f"it counts on with {response.text[:80]!r}")
    return url


def start_bellpull(
    processes: Any,
    model: Path,
    avx2: bool = False,
    bus: str = "memory",
    flags: Sequence[object] = (),
) -> str:
    kernels = ("--kernels", "avx2") if avx2 else ()
    return checked(processes.stack(bus, ("-m", model, *PLAIN, *kernels, *flags)))


def _address() -> tuple[int, str]:
    """Not `free_port`, whose closed connection ik_llama.cpp cannot bind over."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    return port, f"http://127.0.0.1:{port}"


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
    (port, url), threads = _address(), len(os.sched_getaffinity(0))
    server = processes.start(
        *prefix,
        peers.resolve() / "peers" / peer.build / "bin/llama-server",
        *("-m", model.resolve(), "--port", port),
        *("-t", threads, "-np", slots, "-c", context, "--cache-ram", 0),
        *peer.flags.split(),
        env=build_kernels(peers, peer.build) if peer.is_avx2 else None,
        cwd=processes.folder,  # ik_llama.cpp writes a log there
    )
    wait_for(lambda: server.popen.poll() is not None or is_healthy(url), str(peer))
    if peer.is_avx2 and server.popen.poll() is None:
        check_loaded(peers, peer.build, server.popen.pid)
    return server, url


def launch_openvino(processes: Any, peers: Path, peer: Peer, model: Path) -> tuple[Any, str]:
    """It serves its own 4-bit export of the model, so it meets only 4-bit files."""
    name, _, kind = model.stem.rpartition("-")
    export = peers / "openvino" / f"{name}-int4"
    if not kind.startswith("Q4") or not export.exists():
        raise UnfitError(f"{peer} is left out: it needs a Q4 file, and {export}")
    (port, url), threads = _address(), len(os.sched_getaffinity(0))
    server = processes.start(
        # -P keeps this folder's modules from hiding OpenVINO's dependencies.
        *(peers / "openvino/venv/bin/python", "-P", Path(__file__).with_name("openvino_server.py")),
        *(export, "--port", port, "--threads", threads, *peer.flags.split()),
        env={"ONEDNN_MAX_CPU_ISA": "AVX2"} if peer.is_avx2 else None,
    )
    wait_for(lambda: server.popen.poll() is not None or is_healthy(url), str(peer))
    return server, url


def start_peer(
    processes: Any, peers: Path, peer: Peer, model: Path, slots: int, context: int
) -> str:
    if peer.build == "openvino":
        server, url = launch_openvino(processes, peers, peer, model)
    else:
        server, url = launch_peer(processes, peers, peer, model, slots, context)
    try:
        return checked(url)
    except (UnfitError, httpx.TransportError) as error:
        server.kill()
        raise UnfitError(f"{peer} is left out: {error}") from None
