"""Every tensor type against llama.cpp, on seeded weights.

python -m benchmarks.tensor_types PEERS [TYPE...] [--rounds N]

The model is four layers of SmolLM2-1.7B's sizes, with every matrix in the one type. Its weights are
random blocks, since speed does not depend on their values and the smallest types take long to make.
"""

import argparse
from pathlib import Path

import gguf
import numpy as np

from bellpull import _core
from benchmarks.harness import GRANITE, Cell, rate, row, spread, started
from benchmarks.servers import PLAIN, Peer, launch_peer
from testing.blocks import ALL_TYPES, encode

WIDTH, HIDDEN, LAYERS, HEADS = 2048, 8192, 4, 32
SEED_ROWS = 64  # which are repeated
CELLS = [Cell(1, 4, 32), Cell(1, 128, 1)]
PEER = Peer("llama", "-fa on")


def write_model(path: Path, kind: str, tokenizer: gguf.GGUFReader) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, field in tokenizer.fields.items():
        if key.startswith("tokenizer.ggml"):
            writer.add_key_value(key, field.contents(), *field.types[:2])

    def matrix(name: str, rows: int, columns: int) -> None:
        weights = random.normal(0, columns**-0.5, (SEED_ROWS, columns)).astype("f4")
        data = np.tile(encode(weights, kind, random), (-(-rows // SEED_ROWS), 1))[:rows]
        writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])

    norms = ["output_norm"]
    matrix("token_embd", len(tokenizer.fields["tokenizer.ggml.tokens"].data), WIDTH)
    for layer in range(LAYERS):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            matrix(f"blk.{layer}.{name}", WIDTH, WIDTH)
        for name in ("ffn_gate", "ffn_up"):
            matrix(f"blk.{layer}.{name}", HIDDEN, WIDTH)
        matrix(f"blk.{layer}.ffn_down", WIDTH, HIDDEN)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(peers: Path, kind: str, tokenizer: gguf.GGUFReader, rounds: int) -> list[str]:
    cells = []
    with started() as processes:
        write_model(model := Path(processes.folder, "model.gguf"), kind, tokenizer)
        ours = processes.bellpull("serve", "-m", model, *PLAIN)
        theirs = launch_peer(processes, peers, PEER, model, 1, 2048)[1]
        urls = [ours.ready(), theirs]
        for url in urls:
            rate(url, Cell(1, 8, 2))
        for cell in CELLS:
            turns = [[rate(url, cell) for url in urls] for _ in range(rounds)]
            cells += [f"{median:.0f}" for median in np.median(turns, axis=0)]
            cells.append(spread([a / b for a, b in turns], 2))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument(
        "types", nargs="*", default=list(_core.TensorType.__members__), metavar="TYPE"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.types) - set(ALL_TYPES):
        parser.error(f"there is no type {unknown.pop()!r}; give any of {', '.join(ALL_TYPES)}")
    tokenizer = gguf.GGUFReader(options.peers / GRANITE.format("Q8_0"))
    row("Type", "Decode", "llama.cpp", "Ratio", "Prompt", "llama.cpp", "Ratio")
    for kind in options.types:
        row(kind, *measure(options.peers, kind, tokenizer, options.rounds))


if __name__ == "__main__":
    main()
