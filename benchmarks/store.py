"""Stored pages: how much sooner turn two starts on a new engine, and what writing costs.

python -m benchmarks.store MODEL.gguf [restart | writing] [--rounds 5]
"""

import argparse
import os
import random
import statistics
import time
from pathlib import Path
from typing import Any

from bellpull.cli.bench import TOKEN_IDS
from bellpull_schemas.pages import PAGE_TOKENS
from benchmarks.harness import Cell, measure, row, spread, started
from benchmarks.servers import PLAIN, checked
from testing.api import Api, C, text_of
from testing.processes import wait_for

CONVERSATION, REPLY, QUESTION = 2000, 32, 16  # tokens; the first includes the reply
LOAD = Cell(8, 48, 97)  # every token but the last is in a whole page
WRITTEN = "bellpull_store_written_bytes_total"


def _stores(processes: Any) -> dict[str, tuple[object, ...]]:
    broker = processes.nats(f'jetstream {{ store_dir: "{processes.folder}" }}')
    return {
        "--cache-dir": ("--cache-dir", processes.folder / "pages"),
        "--cache-bucket": ("--nats", broker.address, "--cache-bucket", "bench"),
    }


def _drop_from_memory(folder: Path) -> None:
    """As after a reboot, so that the pages come from the disk."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _first_token(api: Api, prompt: list[int]) -> tuple[float, str]:
    began = time.monotonic()
    stream = api.stream(C, prompt=prompt, max_tokens=8, seed=1, temperature=1, logprobs=0)
    text = text_of(stream.finish())
    return stream.times[0] - began, text


def after_restart(model: Path, rounds: int) -> None:
    """The first engine is killed. Cold is the same turn on the new one, under another key."""
    row("Store", "Cold, s", "From the store, s", "Sooner")
    with started() as processes:
        for name, flags in _stores(processes).items():
            command = ("serve", "-m", model, *PLAIN, "--api-key", "ann,bob", *flags)
            server, cold_s, warm_s = processes.bellpull(*command), [], []
            for _ in range(rounds):
                prompt = random.choices(TOKEN_IDS, k=CONVERSATION - REPLY)
                body = {"n_predict": REPLY, "ignore_eos": True, "return_tokens": True}
                prompt += Api(server.ready(), "ann").ask("/completion", prompt=prompt, **body)[
                    "tokens"
                ]
                prompt += random.choices(TOKEN_IDS, k=QUESTION)
                time.sleep(3)  # while its user reads
                server.kill()
                _drop_from_memory(processes.folder)
                server = processes.bellpull(*command)
                warm, cold = (
                    _first_token(Api(server.ready(), key), prompt) for key in ("ann", "bob")
                )
                if warm[1] != cold[1]:
                    raise RuntimeError(f"the texts differ: {warm[1]!r} and {cold[1]!r}")
                cold_s.append(cold[0])
                warm_s.append(warm[0])
            server.kill()
            sooner = [cold / warm for cold, warm in zip(cold_s, warm_s, strict=True)]
            row(f"`{name}`", spread(cold_s, 1), spread(warm_s, 2), spread(sooner, 1))


def _round_s(api: Api, page_bytes: float) -> float:
    """Until the last page is written, though no client waits for that."""
    pages = LOAD.clients * ((LOAD.prompt_tokens + LOAD.tokens - 1) // PAGE_TOKENS)
    goal = api.metric(WRITTEN) + pages * page_bytes
    seconds, ended = measure(api.url, LOAD)[1].seconds, time.monotonic()
    wait_for(lambda: api.metric(WRITTEN) >= goal, "the writes")
    return seconds + time.monotonic() - ended


def while_writing(model: Path, rounds: int) -> None:
    with started() as processes:
        stores = {"none": (), **_stores(processes)}
        servers = [processes.bellpull("serve", "-m", model, *PLAIN, *f) for f in stores.values()]
        apis = [Api(checked(server.ready())) for server in servers]
        apis[1].ask(C, prompt=list(TOKEN_IDS[: 2 * PAGE_TOKENS]), max_tokens=1)
        page_bytes = wait_for(lambda: apis[1].metric(WRITTEN), "two pages") / 2
        by_round = []
        for number in range(rounds + 1):
            order = [(number + step) % len(apis) for step in range(len(apis))]
            by_round.append({n: _round_s(apis[n], page_bytes * (n > 0)) for n in order})
        row("Store", f"Share of the rate without one, {LOAD}", "Standard error")
        for index, name in list(enumerate(stores))[1:]:
            shares = [seconds[0] / seconds[index] for seconds in by_round[1:]]
            row(f"`{name}`", spread(shares, 3), f"{statistics.stdev(shares) / rounds**0.5:.3f}")


def main() -> None:
    kinds = {"restart": after_restart, "writing": while_writing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("kind", choices=kinds, nargs="?", default="restart")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    kinds[given.kind](given.model.resolve(), given.rounds)


if __name__ == "__main__":
    main()
