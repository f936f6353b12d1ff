"""What no server can beat on this machine: a model's matmuls alone, and reading memory.

python -m benchmarks.ceiling MODEL [--threads N] [--kernels NAME] [--rows 1,4,16] [--rounds N]

Attention, norms, sampling and HTTP are left out. A decode step gives every row its logits, and a
prompt only its last. Experts are picked at random, which spreads rows more than a real router does.
"""

import argparse
import itertools
import random
from collections import Counter

from bellpull import _core, _testing
from bellpull.engine.loading import machine
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import choose_cpu
from bellpull.engine.loading.weights.folder import read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.loading.weights.locate import locate
from bellpull.engine.loading.weights.sources import core_source
from bellpull.engine.models import describe
from bellpull.engine.models.parts import Linear
from bellpull.engine.models.program import Block
from benchmarks.harness import row, spread

Group = list[tuple[int, int, int]]  # matmuls that run together: (matrix, first row, rows)


class Ceiling:
    def __init__(self, model: str, kernels: str, threads: int) -> None:
        path, _, quantize = locate(model)
        checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
        self.weights = Weights(describe(checkpoint), quantize)
        self.core = _testing.BareMatmuls(kernels, threads)
        self._numbers: dict[Linear, int] = {}
        self._random = random.Random(0)
        for block in (*self.weights.model.layers, self.weights.model.exit):
            experts = block.experts.mlps if block.experts else []
            for linear in itertools.chain(block.matrices, *experts):
                source = core_source(linear.tensor, self.weights.held_as(linear))
                self._numbers[linear] = self.core.load(source)

    def _matmuls(self, block: Block, rows: int) -> list[Group]:
        # Neighbours of one width mostly share their input, and then it is quantised once.
        groups = itertools.groupby(block.matrices, lambda linear: linear.tensor.shape[-1])
        matmuls = [[(self._numbers[linear], 0, rows) for linear in group] for _, group in groups]
        if moe := block.experts:
            everyone = range(len(moe.mlps))
            picks = Counter(e for _ in range(rows) for e in self._random.sample(everyone, moe.used))
            ups, downs, first = [], [], 0
            for expert, count in sorted(picks.items()):
                gate, up, down = (self._numbers[linear] for linear in moe.mlps[expert])
                ups += [(gate, first, count), (up, first, count)]
                downs.append((down, first, count))
                first += count
            matmuls += [ups, downs]
        return matmuls

    def tokens_per_s(self, rows: int, is_prompt: bool) -> float:
        model = self.weights.model
        matmuls = [group for layer in model.layers for group in self._matmuls(layer, rows)]
        return rows / self.core.run(matmuls + self._matmuls(model.exit, 1 if is_prompt else rows))

    @property
    def decode_bytes(self) -> int:
        model = self.weights.model
        return sum(self.weights.decode_bytes(choose_cpu(), b) for b in (*model.layers, model.exit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=machine.default_threads())
    parser.add_argument("--kernels", default=_core.instruction_sets()[0])
    parser.add_argument("--rows", default="1,2,4,8,16,32,64,128,256")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    ceiling = Ceiling(options.model, options.kernels, options.threads)
    counts = [int(count) for count in options.rows.split(",")]
    cells = list(itertools.product(counts, (False, True)))
    ceiling.tokens_per_s(max(counts), False)  # touches the scratch memory
    bandwidth = []
    rates: dict[tuple[int, bool], list[float]] = {cell: [] for cell in cells}
    for _ in range(options.rounds):
        bandwidth.append(ceiling.core.read_memory())
        for cell in cells:
            rates[cell].append(ceiling.tokens_per_s(*cell))
    print(f"{options.kernels} kernels, threads: {options.threads}")
    print(f"Reading memory: {spread([b / 1e9 for b in bandwidth], 1)} GB/s")
    allowed = spread([b / ceiling.decode_bytes for b in bandwidth])
    print(f"One row reads {ceiling.decode_bytes / 1e6:.0f} MB, which allows {allowed} tokens/s\n")
    row("Rows", "Decode, tokens/s", "Prompt, tokens/s")
    row("---", "---", "---")
    for count in counts:
        row(count, spread(rates[count, False]), spread(rates[count, True]))


if __name__ == "__main__":
    main()
