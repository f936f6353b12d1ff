"""Bellpull against llama.cpp, ik_llama.cpp and OpenVINO: python -m benchmarks.versus PEERS

Prints a table for each model, and draws docs/speed.png from SmolLM2-1.7B's, unless with --avx2.
"""

import argparse
from pathlib import Path
from statistics import median

import msgspec

from bellpull import _core
from benchmarks import chart
from benchmarks.contest import Contest, Result
from benchmarks.harness import HEADLINE, Cell, row, spread
from benchmarks.servers import NAMES, OURS
from testing.processes import ROOT

SAVED = ROOT / f"build/versus-k{_core.KERNEL_VERSION}.json"
MODELS = [HEADLINE, "SmolLM3-3B-Q4_K_M"]
CELLS = [Cell(1, 16, 48), Cell(8, 16, 32), Cell(16, 16, 32), Cell(1, 500, 1), Cell(1, 4000, 1)]
Tables = dict[str, dict[str, Result]]  # by title, and then by cell


def print_table(title: str, results: dict[str, Result]) -> None:
    row(title, OURS, *NAMES.values(), "Over the best", "Share of ceiling")
    row(*["---"] * (len(NAMES) + 4))
    for cell, r in results.items():
        rates = {
            n: f"{median(own):.1f}" + "†" * (len(own) < len(r.ours)) for n, own in r.theirs.items()
        }
        theirs = (rates.get(name, "") for name in NAMES.values())
        row(cell, f"{median(r.ours):.1f}", *theirs, spread(r.ratios, 2), f"{r.ceiling_share:.0%}")
    for cell, r in results.items():
        print(
            f"\n{cell}:", ", ".join(f"{name} `{flags}`" for name, flags in r.flags.items()), end=""
        )
    shares = [100 * share for result in results.values() for share in result.bandwidth_shares]
    print(f"\nOne client streams the weights at {spread(shares)}% of the read bandwidth.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS, help="names of files in PEERS/gguf")
    parser.add_argument("--avx2", action="store_true", help="keep all servers from using AVX-512")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--resume", action="store_true", help=f"keep what {SAVED.name} has")
    args = parser.parse_args()
    tables = msgspec.json.decode(SAVED.read_bytes(), type=Tables) if args.resume else {}
    SAVED.parent.mkdir(exist_ok=True)
    for model in args.models:
        title = model.replace("-Instruct", "") + ", AVX2 only" * args.avx2
        known = tables.setdefault(title, {})
        if cells := [cell for cell in CELLS if str(cell) not in known]:
            contest = Contest(args.peers, args.peers / f"gguf/{model}.gguf", args.avx2)
            for cell in cells:
                known[str(cell)] = contest.run(cell, args.rounds)
                SAVED.write_bytes(msgspec.json.encode(tables))
        ordered = {str(cell): known[str(cell)] for cell in CELLS}
        print_table(title, ordered)
        if model == HEADLINE and not args.avx2:
            chart.draw(title, ordered, ROOT / "docs/speed.png")


if __name__ == "__main__":
    main()
