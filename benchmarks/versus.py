"""Bellpull against the better of llama.cpp and ik_llama.cpp: python -m benchmarks.versus PEERS

Prints the tables of docs/performance.md, and draws docs/speed.png.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import msgspec

from benchmarks import chart, latency
from benchmarks.contest import LONG_CONTEXT, Contest, Result
from benchmarks.harness import GRANITE, MODEL, Cell, row, spread
from testing.processes import ROOT

SAVED = ROOT / "build/versus.json"
AVX2 = "SmolLM2-360M, Q8_0, AVX2 only"
MODELS = {
    "SmolLM2-360M, Q8_0": MODEL.format("Q8_0"),
    "SmolLM2-360M, Q4_K_M": MODEL.format("Q4_K_M"),
    "granite-3.1-1b-a400m, Q4_K_M": GRANITE.format("Q4_K_M"),
    AVX2: MODEL.format("Q8_0"),
}
CELLS = [*(Cell(clients, 16, 64) for clients in (1, 4, 8, 16)), Cell(1, 1000, 1)]
LONG = {n: f"{Cell(n)} at {LONG_CONTEXT:,} tokens" for n in (1, 4)}
ROWS = [*map(str, CELLS), *LONG.values()]


class Results(msgspec.Struct):
    tables: dict[str, dict[str, Result]] = {}
    figures: list[latency.Figure] = []


def measure(peers: Path, title: str, rounds: int, known: dict[str, Result]) -> Iterator[None]:
    """Measures the cells that `known` lacks, and yields after each cell."""
    is_avx2 = title == AVX2
    cells = [cell for cell in (CELLS[::2] if is_avx2 else CELLS) if str(cell) not in known]
    needs_long = not is_avx2 and LONG[1] not in known
    if not cells and not needs_long:
        return
    contest = Contest(peers, peers / MODELS[title], is_avx2, rounds)
    for cell in cells:
        known[str(cell)] = contest.short(cell)
        yield
    if needs_long:
        known |= {LONG[clients]: result for clients, result in contest.long().items()}
        yield


def print_table(title: str, results: dict[str, Result]) -> None:
    row(title, "Bellpull", "Peer", "Ratio", "Ceiling", "Share of ceiling", "Best peer")
    row(*["---"] * 7)
    for cell in filter(results.__contains__, ROWS):
        r = results[cell]
        share = median(a / b for a, b in zip(r.ours, r.ceiling, strict=True))
        figures = (spread(r.ours), spread(r.theirs), spread(r.ratios, 2))
        row(cell, *figures, f"{median(r.ceiling):,.0f}", f"{share:.0%}", r.peer)
    shares = [100 * share for result in results.values() for share in result.bandwidth_shares]
    print(f"\nOne client streams the weights at {spread(shares)}% of the read bandwidth.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--resume", action="store_true", help=f"keep what {SAVED.name} has")
    args = parser.parse_args()
    results = msgspec.json.decode(SAVED.read_bytes(), type=Results) if args.resume else Results()
    SAVED.parent.mkdir(exist_ok=True)
    for title in MODELS:
        known = results.tables.setdefault(title, {})
        for _ in measure(args.peers, title, args.rounds, known):
            SAVED.write_bytes(msgspec.json.encode(results))
        print_table(title, known)
    results.figures = results.figures or latency.figures(args.peers, min(args.rounds, 3))
    SAVED.write_bytes(msgspec.json.encode(results))
    latency.print_figures(results.figures)
    shown = {title: results.tables[title] for title in MODELS if title != AVX2}
    ordered = {title: {cell: known[cell] for cell in ROWS} for title, known in shown.items()}
    chart.draw(ordered, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
