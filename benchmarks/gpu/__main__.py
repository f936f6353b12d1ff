"""Decoding and prompts on a GPU, at Q8_0: in the core, through the server, and in transformers.

Each figure is also given as a share of what PyTorch's copy or matrix product reaches on that GPU.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from bellpull.engine.loading.devices import find_gpus
from benchmarks.gpu.core import BareCore, prompts_of
from benchmarks.gpu.model import Shape, write_model
from benchmarks.gpu.reference import Ceilings, Reference, measure_ceilings
from benchmarks.gpu.server import serving
from benchmarks.harness import row
from testing.core import relative_error

REFERENCE = "transformers"
MOST_ERROR = 0.05  # of the logits' spread; nearly all of it is the reference's BF16


class Plan(NamedTuple):
    shape: Shape
    sequences: tuple[int, ...] = (1, 8, 32, 128)
    prompts: tuple[int, ...] = (512, 2048)
    prompt_tokens: int = 128  # of a decoding sequence
    steps: int = 128
    side: int = 8192  # of the matrices that measure the ceilings

    def decoded(self, sequences: int) -> list[list[int]]:
        return prompts_of(sequences, self.prompt_tokens, self.shape.vocabulary)

    def prompt(self, tokens: int) -> list[int]:
        return prompts_of(1, tokens, self.shape.vocabulary)[0]


PLANS = {
    "8b": Plan(Shape(32, 4096, 14336, 32, 8, 128256)),  # Llama 3 8B
    "1b": Plan(Shape(16, 2048, 8192, 32, 8, 128256)),  # Llama 3.2 1B
    "tiny": Plan(Shape(1, 64, 128, 1, 1, 1024), (1, 9), (40,), prompt_tokens=2, steps=6, side=64),
}


class Seconds(NamedTuple):
    steps: list[float]  # by the plan's sequences
    prompts: list[float]  # by its prompts


def check(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"error: {problem}")


def measure_core(core: BareCore, plan: Plan) -> Seconds:
    steps = [core.step(plan.decoded(count), plan.steps) for count in plan.sequences]
    check(len({step.tokens for step in steps}) == 1, "the core's text changes with the load")
    idle = ", ".join(f"{step.idle_s * 1e6:.0f}" for step in steps)
    print(f"By sequences, the GPU waits {idle} microseconds between two steps.")
    prompts = [core.prefill_s(plan.prompt(tokens), repeats=10) for tokens in plan.prompts]
    return Seconds([step.seconds for step in steps], prompts)


def checked_logits(core: BareCore, plan: Plan) -> NDArray[np.float32]:
    """Of the shortest prompt. Its rows take every kernel in turn, which must change no bit."""
    prompt = plan.prompt(plan.prompts[0])
    whole = core.logits(prompt, [len(prompt)])
    chunks = [len(prompt) - sum(plan.sequences), *plan.sequences]
    check(np.array_equal(core.logits(prompt, chunks), whole), "logits change with a window's size")
    return whole


def measure_server(path: Path, plan: Plan) -> Seconds:
    sizes = (plan.prompt_tokens, plan.steps)
    with serving(path, plan.sequences[-1]) as server:
        is_same = server.has_same_text_among(plan.sequences[-1], *sizes)
        check(is_same, "the server's text changes with the load")
        steps = [count / server.tokens_per_s(count, *sizes) for count in plan.sequences]
        return Seconds(steps, [server.first_token_s(tokens) for tokens in plan.prompts])


def measure_reference(reference: Reference, plan: Plan) -> Seconds:
    steps = [reference.step_s(plan.decoded(count), plan.steps) for count in plan.sequences]
    return Seconds(steps, [reference.prefill_s(plan.prompt(tokens)) for tokens in plan.prompts])


def report(plan: Plan, ceilings: Ceilings, measured: dict[str, Seconds]) -> None:
    def head(title: str, share: str) -> None:
        print(f"\nTokens/s, with the time and {share}:\n")
        row(title, *measured)
        row(*["---"] * (1 + len(measured)))

    def cell(tokens: int, seconds: float, least_s: float) -> str:
        return f"{tokens / seconds:,.0f} ({seconds * 1e3:.2f} ms, {least_s / seconds:.0%})"

    head("Sequences", f"the weights' share of {ceilings.bytes_per_s / 1e9:,.0f} GB/s")
    read_s = {n: plan.shape.step_bytes(n == REFERENCE) / ceilings.bytes_per_s for n in measured}
    for index, count in enumerate(plan.sequences):
        row(count, *(cell(count, own.steps[index], read_s[n]) for n, own in measured.items()))
    head("Prompt", f"the share of {ceilings.flops / 1e12:,.0f} TFLOP/s")
    for index, tokens in enumerate(plan.prompts):
        least_s = plan.shape.prompt_flops(tokens) / ceilings.flops
        row(
            f"{tokens:,}", *(cell(tokens, own.prompts[index], least_s) for own in measured.values())
        )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/test-gpu bench", description=__doc__)
    parser.add_argument("--shape", choices=PLANS, default="8b")
    parser.add_argument("--reference-on", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--no-reference-times", action="store_true", help="spares the minutes of torch.compile"
    )
    options = parser.parse_args()
    plan, device = PLANS[options.shape], options.reference_on
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch cannot use the GPU; name a Python with a CUDA build in $PYTHON")
    print(f"{find_gpus()[0]}; transformers {transformers.__version__} on {device}", flush=True)
    ceilings = measure_ceilings(plan.side, device)
    torch.cuda.empty_cache()

    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder) / "seeded.gguf", plan.shape)
        kv_tokens = plan.sequences[-1] * (plan.prompt_tokens + plan.steps + 16) + plan.prompts[-1]
        core = BareCore(path, kv_tokens, torch.get_num_threads())
        measured = {"Core": measure_core(core, plan)}
        logits = checked_logits(core, plan)
        core.close()
        measured["Server"] = measure_server(path, plan)
        reference = Reference(path, plan.shape, device)
    error = relative_error(logits, reference.logits(plan.prompt(plan.prompts[0])))
    check(
        error < MOST_ERROR, f"the logits differ from transformers' by {error:.1%} of their spread"
    )
    print(f"The logits are within {error:.1%} of transformers', and no text changes with the load.")
    if not options.no_reference_times:
        measured[REFERENCE] = measure_reference(reference, plan)
    report(plan, ceilings, measured)


if __name__ == "__main__":
    main()
