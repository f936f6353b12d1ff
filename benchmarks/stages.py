"""A model split over two processes that have a core each, as if on two machines.

python -m benchmarks.stages PEERS [ratios | groups | worst | delay] [--model FILE] [--rounds 5]

`delay` puts the stage in a network namespace of its own, so it needs root.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.models import describe
from benchmarks.harness import Cell, rate, row, spread, started
from benchmarks.servers import PLAIN, checked
from testing.api import Api
from testing.processes import BELLPULL, free_port, is_healthy, wait_for

MODEL = "gguf/SmolLM2-1.7B-Instruct-Q4_K_M.gguf"
CLIENTS = (1, 2, 4, 8, 16)
PROMPT_TOKENS = 16
LONG_PROMPT = Cell(1, 2000, 1)
DELAY_MS = 5
NAMESPACE = f"bellpull-{os.getpid()}"
NEAR, FAR = "10.254.18.1", "10.254.18.2"  # the two ends of a pair of virtual interfaces


def _pinned(*cores: int) -> tuple[str, ...]:
    allowed = sorted(os.sched_getaffinity(0))
    return ("taskset", "-c", ",".join(str(allowed[core]) for core in cores))


def _serve(processes: Any, broker: Any, cores: Sequence[int], *flags: object) -> str:
    """The gateway, the allocator, NATS and the clients run on whichever core is free."""
    on_nats = ("--nats", broker.address)
    processes.start(*_pinned(*cores), *BELLPULL, "engine", *on_nats, *PLAIN, *flags)
    processes.bellpull("allocator", *on_nats)
    return checked(processes.bellpull("gateway", *on_nats).ready())


def start_local(processes: Any, model: Path, cores: Sequence[int], *flags: object) -> str:
    return _serve(processes, processes.nats(), cores, "-m", model, *flags)


def start_split(
    processes: Any, model: Path, *flags: object, delay_ms: float | None = None
) -> tuple[str, str]:
    """Returns the URL, and the first layer of the remote stage."""
    broker = processes.nats()
    address, inside = broker.address, list[str]()
    if delay_ms is not None:
        address = processes.slow_link(broker, "--host", NEAR, "--delay-ms", delay_ms).url
        inside = ["ip", "netns", "exec", NAMESPACE]
    stage = processes.start(
        *inside, *_pinned(1), *BELLPULL, "stage", "--nats", address, "-m", model
    )
    url = _serve(processes, broker, [0], "-m", model, "--device", "cpu,remote", *flags)
    return url, stage.says(r"holds layers (\d+)")[1]


def start_rpc(processes: Any, peers: Path, model: Path, layers: int) -> str:
    """llama.cpp, with its last `layers` layers on its RPC server. It counts the head as one."""
    programs, rpc_port, port = peers / "peers/llama/bin", free_port(), free_port()
    rpc = (programs / "ggml-rpc-server", "-t", 1, "-p", rpc_port)
    processes.start(*_pinned(1), "stdbuf", "-oL", *rpc).says("endpoint")
    processes.start(
        *(*_pinned(0), programs / "llama-server", "-m", model, "--port", port, "-t", 1),
        *("--rpc", f"127.0.0.1:{rpc_port}", "-ngl", layers + 1, "-np", 8, "-c", 4096),
        *("--cache-ram", 0, "-fa", "on"),
    )
    wait_for(lambda: is_healthy(f"http://127.0.0.1:{port}"), "llama.cpp")
    return checked(f"http://127.0.0.1:{port}")


def _alternate(urls: Sequence[str], cell: Cell, rounds: int) -> list[list[float]]:
    """Tokens a second, by server and then by round."""
    by_round = [[rate(url, cell) for url in urls] for _ in range(rounds)]
    return [list(rates) for rates in zip(*by_round, strict=True)]


def _ratio(ours: list[float], theirs: list[float]) -> str:
    return spread([a / b for a, b in zip(ours, theirs, strict=True)], 2)


def compare(given: argparse.Namespace, model: Path) -> None:
    with started() as processes:
        split, cut = start_split(processes, model)
        layers = len(describe(read_gguf(model)).layers)
        alone = {"one engine on one core": start_local(processes, model, [0])}
        local = start_local(processes, model, [0, 1], "--layer-split", cut)
        rpc = start_rpc(processes, given.peers, model, layers - int(cut))
        print(f"The second stage begins at layer {cut}.")
        row("Load", "Two processes, tokens/s", "Against", "Its tokens/s", "Ratio")
        contests = {
            Cell(16, PROMPT_TOKENS, given.tokens): alone | {"the same split in one process": local},
            Cell(8, PROMPT_TOKENS, given.tokens): {"llama.cpp over RPC": rpc},
            LONG_PROMPT: alone,
        }
        for cell, rivals in contests.items():
            if given.clients and cell.clients not in given.clients:
                continue
            ours, *theirs = _alternate([split, *rivals.values()], cell, given.rounds)
            for name, rates in zip(rivals, theirs, strict=True):
                row(cell, spread(ours, 1), name, spread(rates, 1), _ratio(ours, rates))


def by_groups(given: argparse.Namespace, model: Path) -> None:
    with started() as processes:
        two, cut = start_split(processes, model, "--batch-groups", 2)
        one, _ = start_split(processes, model, "--batch-groups", 1, "--layer-split", cut)
        print(f"The second stage begins at layer {cut}.")
        row("Tokens/s", "One group", "Two groups", "Ratio")
        for clients in given.clients or CLIENTS:
            cell = Cell(clients, PROMPT_TOKENS, given.tokens)
            rates = _alternate([one, two], cell, given.rounds)
            figures = (f"{statistics.median(own):.1f}" for own in rates)
            row(cell, *figures, _ratio(rates[1], rates[0]))


def worst_round(given: argparse.Namespace, model: Path) -> None:
    with started() as processes:
        url, _ = start_split(processes, model)
        row("Load", "Median, tokens/s", f"Worst of {given.rounds}", "Share")
        for clients in given.clients or CLIENTS[1:]:
            cell = Cell(clients, PROMPT_TOKENS, given.tokens)
            (rates,) = _alternate([url], cell, given.rounds)
            median = statistics.median(rates)
            row(cell, f"{median:.1f}", f"{min(rates):.1f}", f"{min(rates) / median:.0%}")


@contextlib.contextmanager
def _namespace() -> Iterator[None]:
    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    near = f"bp{os.getpid()}"
    ip(f"netns add {NAMESPACE}")
    try:
        ip(f"link add {near} type veth peer name far netns {NAMESPACE}")
        for prefix, name, address in (("", near, NEAR), (f"-n {NAMESPACE}", "far", FAR)):
            ip(f"{prefix} address add {address}/30 dev {name}")
            ip(f"{prefix} link set {name} up")
        yield
    finally:
        ip(f"netns delete {NAMESPACE}")


def _watched(url: str, cell: Cell) -> tuple[float, int]:
    """The rate, and the number of groups that the engine had for most of the round."""
    api, groups = Api(url), []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(rate, url, cell)
        while not running.done():
            wait([running], timeout=0.5)
            groups.append(len({slot["group"] for slot in api.get("/slots")}))
        return running.result(), statistics.mode(groups)


def with_delay(given: argparse.Namespace, model: Path) -> None:
    """The undelayed stage is behind the same relay, whose own cost is not a network's."""
    slots = ("--batch", max(given.clients or CLIENTS))
    with _namespace(), started() as processes:
        near, cut = start_split(processes, model, *slots, "--batch-groups", 2, delay_ms=0)
        same = (*slots, "--layer-split", cut)
        two, _ = start_split(processes, model, *same, "--batch-groups", 2, delay_ms=DELAY_MS)
        free, _ = start_split(processes, model, *same, delay_ms=DELAY_MS)
        row("Load", "No delay, tokens/s", "Two groups", "The engine's choice", "Groups chosen")
        for clients in given.clients or CLIENTS[2:]:
            cell, rates, chosen = Cell(clients, PROMPT_TOKENS, given.tokens), [], []
            for _ in range(given.rounds):
                fixed, (own, groups) = [rate(near, cell), rate(two, cell)], _watched(free, cell)
                rates.append([*fixed, own])
                chosen.append(groups)
            undelayed, *delayed = map(list, zip(*rates, strict=True))
            shares = (_ratio(own, undelayed) for own in delayed)
            row(cell, spread(undelayed, 1), *shares, spread(chosen))


def main() -> None:
    kinds = {"ratios": compare, "groups": by_groups, "worst": worst_round, "delay": with_delay}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=lambda text: Path(text).resolve())
    parser.add_argument("kind", choices=kinds, nargs="?", default="ratios")
    parser.add_argument("--model", default=MODEL, help="a path within PEERS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    parser.add_argument("--clients", type=int, nargs="+")
    given = parser.parse_args()
    kinds[given.kind](given, given.peers / given.model)


if __name__ == "__main__":
    main()
