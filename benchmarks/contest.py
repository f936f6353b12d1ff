"""Measures one row of the comparison: finds each peer's best flags, then lets all take turns."""

import sys
from dataclasses import dataclass, field
from functools import cache
from itertools import zip_longest
from pathlib import Path
from statistics import median

from bellpull import _core
from bellpull.engine.loading.machine import default_threads
from bellpull.errors import SetupError
from benchmarks.ceiling import Ceiling
from benchmarks.harness import Cell, measure, rate, started
from benchmarks.servers import NAMES, Peer, UnfitError, candidates, start_bellpull, start_peer

PREFILL_ROWS = 256  # in one window
TRIAL_TOKENS = 8
MOST_TRIAL_CLIENTS = 8
TRIAL_PROMPT = Cell(1, 1000, 1)
# Flags whose short trials are closer than this get one more each, as the machine's speed drifts.
CLOSE = 0.93
# A peer under this share of the best one in the first round sits out the others.
FAR_BEHIND = 0.8


@dataclass
class Result:
    """Tokens a second, round by round."""

    flags: dict[str, str]  # by the peer's name
    theirs: dict[str, list[float]]
    ours: list[float] = field(default_factory=list)
    ceiling: list[float] = field(default_factory=list)  # of the matmuls alone
    bandwidth_shares: list[float] = field(default_factory=list)  # for one client

    @property
    def ratios(self) -> list[float]:
        """Over whichever peer was the best in each round."""
        rounds = zip_longest(self.ours, *self.theirs.values(), fillvalue=0.0)
        return [ours / max(theirs) for ours, *theirs in rounds]

    @property
    def ceiling_share(self) -> float:
        return median(a / b for a, b in zip(self.ours, self.ceiling, strict=True))


class Contest:
    def __init__(self, peers: Path, model: Path, avx2: bool) -> None:
        self._peers, self._model, self._avx2 = peers, model, avx2
        kernels = "avx2" if avx2 else _core.instruction_sets()[0]
        self._ceiling = Ceiling(str(model), kernels, default_threads())
        self._ceiling.tokens_per_s(PREFILL_ROWS, True)  # touches its scratch memory
        self._best = cache(self._best_of)

    def _theirs(self, peer: Peer, cell: Cell) -> float:
        context = cell.clients * 256 * -(-(cell.prompt_tokens + cell.tokens + 16) // 256)
        with started() as processes:
            url = start_peer(processes, self._peers, peer, self._model, cell.clients, context)
            return rate(url, cell)

    def _tried(self, peer: Peer, trial: Cell) -> float:
        try:
            found = self._theirs(peer, trial)
        except (SetupError, UnfitError) as error:  # some flags abort only with several clients
            print(f"{trial}: {peer} failed: {error}", file=sys.stderr)
            return 0
        print(f"{trial}: {peer}: {found:.1f}", file=sys.stderr)
        return found

    def _best_of(self, build: str, trial: Cell) -> Peer | None:
        own = [peer for peer in candidates(self._avx2) if peer.build == build]
        rates = {peer: self._tried(peer, trial) for peer in own}
        close = [peer for peer in own if rates[peer] > CLOSE * max(rates.values())]
        if len(close) > 1 and trial != TRIAL_PROMPT:
            rates = {peer: rates[peer] + self._tried(peer, trial) for peer in close}
        return max(close, key=rates.__getitem__, default=None)

    def run(self, cell: Cell, rounds: int) -> Result:
        """Every round starts fresh servers."""
        is_prompt = cell.tokens == 1
        clients = min(cell.clients, MOST_TRIAL_CLIENTS)
        trial = TRIAL_PROMPT if is_prompt else Cell(clients, 4, TRIAL_TOKENS)
        best = {name: peer for build, name in NAMES.items() if (peer := self._best(build, trial))}
        result = Result({name: peer.flags for name, peer in best.items()}, {n: [] for n in best})
        ceiling, rows = self._ceiling, PREFILL_ROWS if is_prompt else cell.clients
        for _ in range(rounds):
            with started() as processes:
                ours, measured = measure(start_bellpull(processes, self._model, self._avx2), cell)
            result.ours.append(ours)
            tries = 1 if is_prompt else 3
            result.ceiling.append(max(ceiling.tokens_per_s(rows, is_prompt) for _ in range(tries)))
            if cell.clients == 1 and measured.client_tokens_per_s:
                bandwidth = max(ceiling.core.read_memory() for _ in range(3))
                streamed = measured.client_tokens_per_s * ceiling.decode_bytes
                result.bandwidth_shares.append(streamed / bandwidth)
            for name, peer in best.items():
                result.theirs[name].append(self._theirs(peer, cell))
            least = FAR_BEHIND * max(rates[0] for rates in result.theirs.values())
            best = {name: peer for name, peer in best.items() if result.theirs[name][0] >= least}
        return result
