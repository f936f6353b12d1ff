"""Measures one row of the comparison: finds the best peer and flags, then alternates with it."""

import random
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from bellpull import _core
from bellpull.cli.bench import TOKEN_IDS, StreamTiming, Workload, round_of, time_stream
from bellpull.cli.client import ApiClient
from bellpull.engine.loading.machine import default_threads
from bellpull.errors import SetupError
from benchmarks.ceiling import Ceiling
from benchmarks.harness import NO_END, SAMPLING, Cell, measure, rate, started
from benchmarks.servers import Peer, UnfitError, candidates, launch_peer, start_bellpull, start_peer

TRIAL_TOKENS = 16
PREFILL_ROWS = 256  # in one window
LONG_CONTEXT = 4000
LONG_CLIENTS = 4
LONG_TOKENS = 32
PUNCTUATION = 30  # a token that is punctuation in both models
PREFILL_TIMEOUT_S = 1200
CACHED_S = 10  # a first token that takes longer means that the prompt was not cached


@dataclass
class Result:
    """Tokens a second, round by round."""

    peer: str
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    ceiling: list[float] = field(default_factory=list)  # of the matmuls alone
    bandwidth_shares: list[float] = field(default_factory=list)  # for one client

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.theirs, strict=True)]


def _decode_rate(url: str, prompts: list[list[int]], tokens: int = LONG_TOKENS) -> float:
    """Tokens a second after the first token. Prompt N must be cached in slot N."""
    server, start = ApiClient(url, None, CACHED_S), threading.Barrier(len(prompts))

    def client(slot: int) -> StreamTiming:
        own = {"prompt": prompts[slot], "id_slot": slot, "cache_prompt": True}
        return time_stream(server, Workload(None, 0, tokens, True, SAMPLING | NO_END | own), start)

    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(client, range(len(prompts))))
    each = round_of(streams).client_tokens_per_s
    if not each or any(stream.arrivals[0] - stream.sent > CACHED_S for stream in streams):
        raise SetupError(f"{url} did not keep its prompts")
    return len(prompts) * each


def _prefill(url: str, prompt: list[int], slot: int) -> None:
    body = {"prompt": prompt, "max_tokens": 1, "id_slot": slot, "cache_prompt": True}
    # ik_llama.cpp fails a reply that ends within a character.
    body["logit_bias"] = {str(PUNCTUATION): 100}
    httpx.post(f"{url}/v1/completions", json=body, timeout=PREFILL_TIMEOUT_S).raise_for_status()


class WarmPeer:
    """A peer that has prefilled a long prompt."""

    def __init__(self, process: Any, url: str, prompt: list[int], filename: str) -> None:
        self._process, self._url, self._prompt, self._filename = process, url, prompt, filename
        _prefill(url, prompt, 0)
        self._act("save", 0)

    def _act(self, action: str, slot: int) -> None:
        url, body = f"{self._url}/slots/{slot}?action={action}", {"filename": self._filename}
        httpx.post(url, json=body, timeout=60).raise_for_status()

    def decode_rate(self, clients: int, tokens: int = LONG_TOKENS) -> float:
        """Fills the slots anew, as ik_llama.cpp drops prompts and fragments its cache."""
        try:
            # ik_llama.cpp's answer to "erase" is often lost, so short prompts overwrite the slots.
            for slot in range(LONG_CLIENTS):
                _prefill(self._url, [TOKEN_IDS.stop + slot], slot)
            for slot in range(clients):
                self._act("restore", slot)
            return _decode_rate(self._url, [self._prompt] * clients, tokens)
        except (SetupError, httpx.HTTPError) as error:
            self._process.kill()  # or it would go on prefilling during the others' trials
            raise SetupError(str(error)) from None


def _best(peers: Iterable[Peer], trial: Callable[[Peer], float], cell: str) -> Peer:
    """The machine's speed drifts, so the two best peers of a first trial get two more trials."""

    def tried(peer: Peer) -> float:
        try:
            return trial(peer)
        except SetupError as error:  # some flags abort a peer only with several clients
            print(f"{peer} is left out of {cell}: {error}", file=sys.stderr)
            return 0

    rates = {peer: tried(peer) for peer in peers}
    print(cell, *(f"{peer} {rate:.0f}" for peer, rate in rates.items()), sep="; ", file=sys.stderr)
    finalists = sorted(filter(rates.get, rates), key=rates.__getitem__)[-2:]
    trials = {peer: [rates[peer]] for peer in finalists}
    for peer in finalists * 2:
        trials[peer].append(tried(peer))
    return max(finalists, key=lambda peer: (all(trials[peer]), sum(trials[peer])))


class Contest:
    def __init__(self, peers: Path, model: Path, avx2: bool, rounds: int) -> None:
        self._peers, self._model, self._avx2, self._rounds = peers, model, avx2, rounds
        kernels = "avx2" if avx2 else _core.instruction_sets()[0]
        self._ceiling = Ceiling(str(model), kernels, default_threads())
        self._ceiling.tokens_per_s(PREFILL_ROWS, True)  # touches its scratch memory
        self._usable = [peer for peer in candidates(avx2) if self._can_serve(peer)]

    def _can_serve(self, peer: Peer) -> bool:
        with started() as processes:
            try:
                start_peer(processes, self._peers, peer, self._model, 1, 2048)
            except UnfitError as error:
                print(f"{self._model.name}: {error}", file=sys.stderr)
                return False
        return True

    def _ceiling_at(self, rows: int, is_prompt: bool) -> float:
        return max(self._ceiling.tokens_per_s(rows, is_prompt) for _ in range(3))

    def _theirs(self, peer: Peer, cell: Cell) -> float:
        context = 1280 if cell.tokens == 1 else 256 * cell.clients
        with started() as processes:
            url = start_peer(processes, self._peers, peer, self._model, cell.clients, context)
            return rate(url, cell)

    def short(self, cell: Cell) -> Result:
        """Every round starts fresh servers."""
        is_prompt = cell.tokens == 1
        trial = Cell(1, 500, 1) if is_prompt else Cell(cell.clients, 4, TRIAL_TOKENS)
        peer = _best(self._usable, lambda candidate: self._theirs(candidate, trial), str(cell))
        result, ceiling = Result(str(peer)), self._ceiling
        for _ in range(self._rounds):
            with started() as processes:
                url = start_bellpull(processes, self._model, self._avx2)
                ours, measured = measure(url, cell)
            result.ours.append(ours)
            rows = PREFILL_ROWS if is_prompt else cell.clients
            result.ceiling.append(self._ceiling_at(rows, is_prompt))
            if cell.clients == 1 and measured.client_tokens_per_s:
                bandwidth = max(ceiling.core.read_memory() for _ in range(3))
                streamed = measured.client_tokens_per_s * ceiling.decode_bytes
                result.bandwidth_shares.append(streamed / bandwidth)
            result.theirs.append(self._theirs(peer, cell))
        return result

    def long(self) -> dict[int, Result]:
        """Results by the number of clients. The servers stay up, as the prompts take minutes.

        Our prompts differ, so that no page is shared. A peer prefills one and copies it.
        """
        prompts = [random.choices(TOKEN_IDS, k=LONG_CONTEXT) for _ in range(LONG_CLIENTS)]
        context = LONG_CLIENTS * (LONG_CONTEXT + 96)
        # With a shared cache every client would attend over all four prompts.
        peers = [p._replace(flags=p.flags.replace(" -kvu", "")) for p in self._usable]
        peers = [p for p in peers if p.build.startswith("llama") or "-rtr" in p.flags]
        with started() as processes:
            ours = start_bellpull(processes, self._model, self._avx2)
            for slot, prompt in enumerate(prompts):
                _prefill(ours, prompt, slot)
            warm_peers: dict[Peer, WarmPeer] = {}
            for peer in peers:
                up = launch_peer(processes, self._peers, peer, self._model, LONG_CLIENTS, context)
                warm_peers[peer] = WarmPeer(*up, prompts[0], f"slot{len(warm_peers)}")
            return {n: self._alternate(ours, prompts[:n], warm_peers) for n in (1, LONG_CLIENTS)}

    def _alternate(
        self, ours: str, prompts: list[list[int]], warm_peers: dict[Peer, WarmPeer]
    ) -> Result:
        clients = len(prompts)
        cell = f"{Cell(clients)} at a long context"
        peer = _best(warm_peers, lambda p: warm_peers[p].decode_rate(clients, TRIAL_TOKENS), cell)
        result = Result(str(peer))
        for _ in range(self._rounds):
            result.ours.append(_decode_rate(ours, prompts))
            result.ceiling.append(self._ceiling_at(clients, False))
            result.theirs.append(warm_peers[peer].decode_rate(clients))
        return result
