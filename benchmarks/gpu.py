"""Decoding on a GPU at Q8_0, against transformers at BF16, on seeded weights of an 8B Llama.

Both are driven from Python a step at a time, with no server. transformers has a static cache, with
which it compiles its step into CUDA graphs.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
import transformers

from bellpull import _core
from bellpull.engine.loading.devices import find_gpus
from bellpull_schemas.window import (
    Output,
    Span,
    Window,
)
from benchmarks.harness import row
from testing.core import Core, add_span, new_window

SEQUENCES = (1, 8, 32)
UNTIMED_STEPS = 3  # in which graphs are made


class ModelShape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    prompt: int
    steps: int


SHAPES = {
    "8b": ModelShape(32, 4096, 14336, 32, 8, 128256, prompt=128, steps=128),
    "tiny": ModelShape(1, 64, 128, 2, 1, 256, prompt=2, steps=6),
}


def matrices(s: ModelShape) -> dict[str, tuple[int, int]]:
    keys = s.width // s.heads * s.kv_heads
    layer = {
        **{"attn_q": (s.width, s.width), "attn_k": (keys, s.width), "attn_v": (keys, s.width)},
        **{"attn_output": (s.width, s.width), "ffn_down": (s.width, s.hidden)},
        **{"ffn_gate": (s.hidden, s.width), "ffn_up": (s.hidden, s.width)},
    }
    ends = dict.fromkeys(("token_embd", "output"), (s.vocabulary, s.width))
    return ends | {f"blk.{n}.{name}": size for n in range(s.layers) for name, size in layer.items()}


def write_model(path: Path, s: ModelShape) -> int:
    """Returns the bytes of the weights that one step reads."""
    writer, random = gguf.GGUFWriter(path, "llama", use_temp_file=True), np.random.default_rng(0)
    writer.add_context_length(8192)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.hidden)
    writer.add_block_count(s.layers)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    norms = [f"blk.{n}.{kind}_norm" for n in range(s.layers) for kind in ("attn", "ffn")]
    for name in (*norms, "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(s.width, np.float32))
    read = 0
    for name, (rows, columns) in matrices(s).items():
        blocks = random.integers(0, 256, (rows, columns // 32, 34), np.uint8)
        blocks[..., :2] = np.array([columns**-0.5 / 74], "<f2").view(np.uint8)
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)
        read += 0 if name == "token_embd" else blocks.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return read


def usual_step_s(times: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(times[UNTIMED_STEPS:]))


def bellpull_step_s(core: Any, s: ModelShape, sequences: int) -> float:
    pages = -(-(s.prompt + s.steps) // _core.PAGE_TOKENS)
    tokens = np.random.default_rng(0).integers(0, s.vocabulary, (sequences, s.prompt)).tolist()
    window = new_window()
    for index, prompt in enumerate(tokens):
        add_span(window, prompt, 0, range(index * pages, (index + 1) * pages))
        window.outputs.append(Output(index, len(window.tokens) - 1, s.prompt))
    times = []
    for position in range(s.prompt, s.prompt + s.steps):
        (result,) = core.run(window)
        if result.error:
            raise RuntimeError(result.error.message)
        window = Window(
            position,
            tokens=result.tokens,
            spans=[Span(index, position, 1) for index in range(sequences)],
            outputs=[Output(index, index, position + 1) for index in range(sequences)],
        )
        times.append(time.perf_counter())
    return usual_step_s(times)


def reference_model(s: ModelShape, device: str) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        **{"num_hidden_layers": s.layers, "hidden_size": s.width, "intermediate_size": s.hidden},
        **{"num_attention_heads": s.heads, "num_key_value_heads": s.kv_heads},
        **{"vocab_size": s.vocabulary, "eos_token_id": None, "pad_token_id": 0},
    )
    torch.manual_seed(0)
    models: Any = transformers.AutoModelForCausalLM
    with torch.device(device):
        return models.from_config(config, dtype=torch.bfloat16).eval()


def reference_step_s(model: Any, s: ModelShape, sequences: int) -> float:
    times: list[float] = []

    def note(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        tokens[0, -1].item()  # waits for the step
        times.append(time.perf_counter())
        return torch.zeros(sequences, dtype=torch.bool, device=model.device)

    prompts = torch.randint(1, s.vocabulary, (sequences, s.prompt), device=model.device)
    model.generate(
        prompts,
        max_new_tokens=s.steps,
        do_sample=False,
        cache_implementation="static",
        stopping_criteria=[note],
    )
    return usual_step_s(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--reference-on", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    s, on_gpu = SHAPES[options.shape], options.reference_on == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch cannot use the GPU; install a CUDA build of it into .venv")
    print(f"{find_gpus()[0]}; transformers {transformers.__version__} on {options.reference_on}")

    with tempfile.TemporaryDirectory() as folder:
        read = write_model(path := Path(folder) / "seeded.gguf", s)
        core = Core(path, device="cuda", threads=torch.get_num_threads())
        own = [bellpull_step_s(core, s, sequences) for sequences in SEQUENCES]
        core.pipeline.close()
    model = reference_model(s, options.reference_on)
    row("Sequences", "Bellpull, tokens/s", "transformers, tokens/s", "Ratio")
    row(*["---"] * 4)
    for sequences, step_s in zip(SEQUENCES, own, strict=True):
        other_s = reference_step_s(model, s, sequences)
        row(
            sequences,
            *(f"{sequences / t:,.0f}" for t in (step_s, other_s)),
            f"{other_s / step_s:.2f}",
        )
    print(f"\nOne sequence reads weights at {read / own[0] / 1e9:,.2f} GB/s.")
    if on_gpu:
        gpu = torch.cuda.get_device_properties(0)
        peak = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
        print(f"That is {read / own[0] / peak:.0%} of the memory's {peak / 1e9:,.0f} GB/s.")


if __name__ == "__main__":
    main()
