"""`bellpull serve`, over HTTP."""

import contextlib
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from bellpull.cli.bench import Round, Workload, run_round
from bellpull.cli.client import ApiClient
from bellpull.engine.loading.devices import LIBRARY_VARIABLE
from benchmarks.harness import SAMPLING, started

ROUNDS = 3


class Server:
    def __init__(self, url: str) -> None:
        self._url = url

    def tokens_per_s(self, clients: int, prompt_tokens: int, tokens: int) -> float:
        """Of all clients, after their first tokens."""
        rounds = self._rounds(clients, prompt_tokens, tokens)
        return clients * statistics.median(each.client_tokens_per_s or 0 for each in rounds)

    def first_token_s(self, prompt_tokens: int) -> float:
        return statistics.median(r.first_token_ms for r in self._rounds(1, prompt_tokens, 1)) / 1e3

    def has_same_text_among(self, clients: int, prompt_tokens: int, tokens: int) -> bool:
        workload = Workload(None, prompt_tokens, tokens, True, SAMPLING | {"seed": 1})
        bodies = [workload.body() for _ in range(clients)]

        def text(body: object) -> str:
            reply = httpx.post(self._url + workload.path, json=body, timeout=600).raise_for_status()
            return str(reply.json()["choices"][0]["text"])

        with ThreadPoolExecutor(clients) as pool:
            *_, among = pool.map(text, bodies)
        return bool(among) and among == text(bodies[-1])

    def _rounds(self, clients: int, prompt_tokens: int, tokens: int) -> list[Round]:
        """After one that warms up."""
        workload = Workload(None, prompt_tokens, tokens, True, SAMPLING)
        api = ApiClient(self._url, None)
        rounds = [run_round(api, workload, clients) for _ in range(1 + ROUNDS)]
        if any(each.tokens != clients * tokens for each in rounds):
            raise RuntimeError(f"not all of {clients} clients got {tokens} tokens")
        return rounds[1:]


@contextlib.contextmanager
def serving(path: Path, slots: int) -> Iterator[Server]:
    """Every client must have a slot, since the time before its first token does not count."""
    env = {name: value for name, value in os.environ.items() if name == LIBRARY_VARIABLE}
    with started() as processes:
        flags = ("-m", path, "--device", "cuda", "--batch", slots)
        yield Server(processes.bellpull("serve", *flags, env=env).ready())
