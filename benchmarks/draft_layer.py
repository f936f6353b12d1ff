"""A model's own draft layer against plain decoding, in turns: python -m benchmarks.draft_layer

The model has Qwen3.5-4B's shape and made-up weights, so this measures what drafts cost and save
at a given rate of acceptance, and not how often a trained layer is right. Its layers add nothing
to the embedding. Its draft layer sees the next token's, mixed with more or less of the last one's.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.harness import row, spread, started

WIDTH, VOCABULARY, TOKENS = 2560, 248_320, 64
SHAPE: dict[str, Any] = {
    **{"model_type": "qwen3_5_text", "vocab_size": VOCABULARY, "hidden_size": WIDTH},
    **{"num_hidden_layers": 32, "intermediate_size": 9216, "tie_word_embeddings": False},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
}
NOISES = (0.15, 0.5, 100)


def write_model(folder: Path, noise: float) -> None:
    """What is all zeros is a hole in the file."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPE)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    shapes |= {n.replace("model.layers.3.", "mtp.layers.0."): s for n, s in shapes.items()}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    shapes |= {f"mtp.{name}.weight": (WIDTH,) for name in norms}
    given = {
        "model.embed_tokens.weight": torch.empty(VOCABULARY, WIDTH, dtype=torch.half).normal_(),
        "lm_head.weight": torch.empty(VOCABULARY, WIDTH, dtype=torch.half).normal_(0, 0.04),
        "mtp.fc.weight": torch.cat([torch.eye(WIDTH), noise * torch.eye(WIDTH)], 1).half(),
    }
    header: dict[str, Any] = {}
    end = 0
    for name, shape in (shapes | {name: tuple(w.shape) for name, w in given.items()}).items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(start + end)
        for name, weight in given.items():
            file.seek(start + header[name]["data_offsets"][0])
            file.write(weight.numpy().data)
    config.save_pretrained(folder)
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))


def run(url: str, clients: int, turn: int) -> tuple[float, list[Any]]:
    """Tokens a second, from the first request to the last byte, and the replies."""

    def ask(client: int) -> Any:
        body = {"prompt": [client + 1], "seed": 100 * turn + client, "n_predict": TOKENS}
        body |= {"samplers": ["temperature"], "temperature": 1, "return_tokens": True}
        return http.post("/completion", json=body | {"ignore_eos": True}).raise_for_status().json()

    with httpx.Client(base_url=url, timeout=600) as http, ThreadPoolExecutor(clients) as pool:
        began = time.monotonic()
        replies = list(pool.map(ask, range(clients)))
        return clients * TOKENS / (time.monotonic() - began), replies


def compare(urls: list[str], clients: int, rounds: int) -> None:
    plain, ratios, timings = [], [], []
    for turn in range(rounds):
        order = sorted(urls, reverse=turn % 2 == 1)
        runs = {url: run(url, clients, turn) for url in order}
        (rate, expected), (drafted_rate, found) = (runs[url] for url in urls)
        if [reply["tokens"] for reply in found] != [reply["tokens"] for reply in expected]:
            raise RuntimeError("drafts changed the text")
        plain.append(rate)
        ratios.append(drafted_rate / rate)
        timings += [reply["timings"] for reply in found]
    drafts, right = (sum(t.get(key, 0) for t in timings) for key in ("draft_n", "draft_n_accepted"))
    row(clients, f"{right} of {drafts}", f"{statistics.median(plain):.1f}", spread(ratios, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    row("Clients", "Drafts accepted", "Plain, tokens/s", "With the draft layer, ratio")
    for noise in NOISES:
        with tempfile.TemporaryDirectory() as folder, started() as processes:
            write_model(Path(folder), noise)
            engine = ("-m", folder, "--quantize", "q4_0", "--kv-tokens", 1024, "--batch", 4)
            urls = [
                processes.stack("memory", (*engine, *more)) for more in (("--draft-max", 0), ())
            ]
            for clients in (1, 4) if noise == NOISES[0] else (1,):
                compare(urls, clients, args.rounds)


if __name__ == "__main__":
    main()
