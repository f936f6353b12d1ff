"""Stored pages: how much sooner turn two starts on a new engine, and what writing costs.

python -m benchmarks.store MODEL.gguf [restart | writing] [--rounds 5]
"""

import argparse
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellpull.cli.bench import TOKEN_IDS
from benchmarks.harness import Cell, measure, row, spread, started
from benchmarks.servers import PLAIN
from testing.api import Api, C, text_of

CONVERSATION, REPLY, QUESTION = 2000, 32, 16  # tokens; the first includes the reply
LOAD = Cell(8, 16, 49)  # every token but the last is in a whole page
WAVES = 2
WRITTEN = "bellpull_store_written_bytes_total"


def _stores(processes: Any) -> dict[str, tuple[object, ...]]:
    broker = processes.nats(f'jetstream {{ store_dir: "{processes.folder}" }}')
    on_nats = ("--nats", broker.address)
    return {
        "none": on_nats,
        "--cache-dir": (*on_nats, "--cache-dir", processes.folder / "pages"),
        "--cache-bucket": (*on_nats, "--cache-bucket", "bench"),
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
        for name, flags in list(_stores(processes).items())[1:]:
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
                Api(server.ready(), "ann").text("Hello", max_tokens=1)  # a new gateway holds it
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


def _stage_cpu_s(server: Any) -> float:
    tasks = Path(f"/proc/{server.popen.pid}/task").iterdir()
    own = [task for task in tasks if (task / "comm").read_text().startswith("stage-")]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in own) / 1e9


def _round(processes: Any, model: Path, flags: Sequence[object]) -> tuple[float, float, float]:
    """Tokens a second, the processor time of the stage's threads in a second, and bytes written.

    A wave's pages are written during the next, so the first wave is not timed.
    """
    server = processes.bellpull("serve", "-m", model, *PLAIN, *flags)
    api = Api(server.ready())
    measure(api.url, LOAD)
    written, cpu_s, began = api.metric(WRITTEN), _stage_cpu_s(server), time.monotonic()
    for _ in range(WAVES):
        measure(api.url, LOAD)
    seconds, cpu_s = time.monotonic() - began, _stage_cpu_s(server) - cpu_s
    written = api.metric(WRITTEN) - written
    server.kill()
    return WAVES * LOAD.clients * LOAD.tokens / seconds, cpu_s / seconds, written / seconds


def while_writing(model: Path, rounds: int) -> None:
    """The machine's speed drifts by more than writing costs. The second figure does not."""
    with started() as processes:
        stores = list(_stores(processes).items())
        measured: dict[str, list[tuple[float, float, float]]] = {name: [] for name, _ in stores}
        for number in range(rounds):
            for name, flags in stores[number % 3 :] + stores[: number % 3]:
                measured[name].append(_round(processes, model, flags))
    row("Store", "Share of the rate", "Share of the stage's processor time", "Written, MB/s")
    for name, _ in stores[1:]:
        own, none = np.array(measured[name]), np.array(measured["none"])
        shares = own[:, :2] / none[:, :2]
        figures = zip(shares.mean(axis=0), shares.std(axis=0, ddof=1) / rounds**0.5, strict=True)
        written = f"{own[:, 2].mean() / 1e6:.1f}"
        row(f"`{name}`", *(f"{mean:.3f} ± {error:.3f}" for mean, error in figures), written)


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
