"""What the benchmarks share: servers to start, `bellpull bench`'s rounds, and table rows."""

import contextlib
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psutil

from bellpull.cli.bench import Round, Workload, run_round
from bellpull.cli.client import ApiClient
from testing.processes import Processes

SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.05}
# Under `ignore_eos` the peers ban the end of text, and Bellpull samples it and sends no event. With
# this bias all do the same work. The tokens are granite's end and SmolLM2's.
NO_END = {"logit_bias": {"0": -100, "2": -100}}
MODEL = "gguf/SmolLM2-360M-Instruct-{}.gguf"  # in the peers' folder
HEADLINE = "SmolLM2-1.7B-Instruct-Q4_K_M"
GRANITE = "gguf/granite-3.1-1b-a400m-instruct-{}.gguf"


class Cell(NamedTuple):
    clients: int
    prompt_tokens: int = 32
    tokens: int = 128

    def __str__(self) -> str:
        if self.tokens == 1:
            return f"{self.prompt_tokens:,}-token prompt"
        return f"{self.clients} client{'s' * (self.clients > 1)}"


@contextlib.contextmanager
def started() -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder, Processes(folder) as processes:
        yield processes


def request_bytes(prompt_tokens: int, tokens: int, **more: Any) -> bytes:
    """For clients that hang up rudely, or that are too many for a thread each."""
    fields = {"stream": True, "stream_options": {"include_usage": True}, **SAMPLING, **more}
    data = json.dumps(Workload(None, prompt_tokens, tokens, True, fields).body()).encode()
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


def measure(url: str, cell: Cell) -> tuple[float, Round]:
    """Tokens a second, from the first request to the last byte: of the prompt, if there is no
    reply to speak of, and otherwise of the replies."""
    workload = Workload(None, cell.prompt_tokens, cell.tokens, True, SAMPLING | NO_END)
    measured = run_round(ApiClient(url, None), workload, cell.clients)
    if measured.tokens != cell.clients * cell.tokens:
        raise RuntimeError(f"{cell} asked for {cell.tokens} tokens each, and got {measured.tokens}")
    counted = cell.prompt_tokens if cell.tokens == 1 else cell.tokens
    return cell.clients * counted / measured.seconds, measured


def rate(url: str, cell: Cell) -> float:
    return measure(url, cell)[0]


def spread(values: Sequence[float], digits: int = 0) -> str:
    median, low, high = statistics.median(values), min(values), max(values)
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def cpu_s(process: Any) -> float:
    return float(sum(psutil.Process(process.popen.pid).cpu_times()[:2]))


def resident_mib(process: Any) -> float:
    return float(psutil.Process(process.popen.pid).memory_info().rss / 2**20)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
