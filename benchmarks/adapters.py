"""What four LoRA adapters at once cost, in turns: python -m benchmarks.adapters

One server has them, and each client picks another. The other server has none.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from bellpull.cli.bench import Workload
from benchmarks.harness import NO_END, SAMPLING, Cell, row, spread, started
from benchmarks.servers import PLAIN
from benchmarks.vectors import downloaded
from testing.api import Api, C, together

KINDS = {
    "rank 8, queries and values": (8, ("q_proj", "v_proj")),
    "rank 16, every matrix": (16, ("_proj",)),
}
NAMES = [f"adapter{number}" for number in range(4)]
CELLS = [Cell(4, 16, 48), Cell(16, 16, 32), Cell(4, 256, 1)]


def write_adapter(model: Path, folder: Path, rank: int, targets: tuple[str, ...]) -> Path:
    tensors, normal = {}, np.random.default_rng().normal
    with safe_open(model / "model.safetensors", "numpy") as weights:
        for name in weights.keys():  # noqa: SIM118
            if (module := name.removesuffix(".weight")).endswith(targets):
                rows, columns = weights.get_slice(name).get_shape()
                for side, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                    key = f"base_model.model.{module}.lora_{side}.weight"
                    tensors[key] = normal(0, 0.02, shape).astype(np.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))
    return folder


def seconds(api: Api, cell: Cell, names: list[str]) -> float:
    fields = SAMPLING | NO_END | {"stream": False}
    loads = [Workload(name, cell.prompt_tokens, cell.tokens, True, fields) for name in names]
    bodies = [loads[client % len(loads)].body() for client in range(cell.clients)]
    began = time.monotonic()
    together([partial(api.ask, C, **body) for body in bodies])
    return time.monotonic() - began


def compare(model: Path, quantize: str, kind: str, rounds: int) -> None:
    with started() as processes:
        flags = ("-m", model, "-a", "base", "--quantize", quantize, *PLAIN)
        folders = [write_adapter(model, processes.folder / name, *KINDS[kind]) for name in NAMES]
        loras = [word for folder in folders for word in ("--lora", folder)]
        plain, adapted = (Api(processes.stack("memory", (*flags, *more))) for more in ((), loras))
        sides, costs = [(plain, ["base"]), (adapted, NAMES)], []
        for api, names in sides:
            seconds(api, Cell(4, 16, 4), names)
        for cell in CELLS:
            times: dict[Api, list[float]] = {plain: [], adapted: []}
            for turn in range(rounds):
                for api, names in sides[:: 1 if turn % 2 else -1]:
                    times[api].append(seconds(api, cell, names))
            costs.append(spread([100 * (b / a - 1) for a, b in zip(*times.values(), strict=True)]))
        row(f"{quantize.upper()}, {kind}", *costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", nargs="+", default=["q8_0", "q4_0"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    row("More time, %", "4 clients", "16 clients", "4 prompts of 256 tokens")
    row(*["---"] * 4)
    for quantize in args.quantize:
        for kind in KINDS:
            compare(Path(downloaded(args.model)), quantize, kind, args.rounds)


if __name__ == "__main__":
    main()
