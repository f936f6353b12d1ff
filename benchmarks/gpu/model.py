"""A Llama with seeded weights at Q8_0 and a generated tokenizer, and what it costs to run."""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0]
CODE_SPREAD = 74  # the standard deviation of a random byte
CONTEXT = 8192
EPSILON = 1e-5
ROPE_BASE = 500_000.0


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int

    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        width, hidden, keys = self.width, self.hidden, self.width // self.heads * self.kv_heads
        return {
            **{"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)},
            **{"attn_output": (width, width), "ffn_down": (width, hidden)},
            **{"ffn_gate": (hidden, width), "ffn_up": (hidden, width)},
        }

    def step_bytes(self, is_bf16: bool) -> int:
        """Of the weights that a decode step reads."""
        weights = self.layers * sum(map(math.prod, self.layer_matrices().values()))
        weights += self.vocabulary * self.width
        return 2 * weights if is_bf16 else weights // BLOCK_WEIGHTS * BLOCK_BYTES

    def prompt_flops(self, tokens: int) -> int:
        """The fewest that give the next token. Of the last layer, that takes only keys and values.

        The one row that goes on from there is left out.
        """
        sizes = {name: math.prod(size) for name, size in self.layer_matrices().items()}
        layer = sum(sizes.values()) + (tokens + 1) * self.width
        return 2 * tokens * ((self.layers - 1) * layer + sizes["attn_k"] + sizes["attn_v"])


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    pieces = ["<s>", "</s>", *sorted(ByteLevel.alphabet()), "ab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*pieces, *(f"Ġw{n}" for n in range(len(pieces), size))])
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (size - 2))
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)


def write_model(path: Path, shape: Shape) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(ROPE_BASE)
    _add_tokenizer(writer, shape.vocabulary)
    norms = [f"blk.{n}.{kind}_norm" for n in range(shape.layers) for kind in ("attn", "ffn")]
    for name in (*norms, "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))

    def add_matrices(names: list[str], rows: int, columns: int) -> None:
        """Each begins a row further into one random matrix, which is quicker to make."""
        size = (rows + len(names)) * columns // BLOCK_WEIGHTS * BLOCK_BYTES
        words = random.bit_generator.random_raw(size // 8 + 1)
        blocks = words.view(np.uint8)[:size].reshape(rows + len(names), -1, BLOCK_BYTES)
        blocks[..., :2] = np.array([columns**-0.5 / CODE_SPREAD], "<f2").view(np.uint8)
        for first, name in enumerate(names):
            data = blocks[first : first + rows].reshape(rows, -1)
            writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    add_matrices(["token_embd", "output"], shape.vocabulary, shape.width)
    for name, size in shape.layer_matrices().items():
        add_matrices([f"blk.{n}.{name}" for n in range(shape.layers)], *size)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
