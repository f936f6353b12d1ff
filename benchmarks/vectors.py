"""Embeddings and reranking against llama.cpp and sentence-transformers, in turns.

python -m benchmarks.vectors PEERS
"""

import argparse
import base64
import os
import random
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

from benchmarks.harness import row, spread, started
from benchmarks.servers import Peer, launch_peer
from benchmarks.speculation import TEXT
from testing.api import Api

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
# How many texts, and the fewest and the most words in one.
LOADS = {"sentences": (512, 6, 24), "passages": (96, 60, 160)}
BATCH, CLIENTS = 32, 2
LLAMA_FLAGS = [f"-fa {fa} -b {n} -ub {n}" for fa in ("on", "off") for n in (256, 1024)]
LLAMA_SLOTS = 16

Rows = NDArray[np.float32]
Side = Callable[[list[str]], Rows]


def made_up(count: int, fewest: int, most: int) -> list[str]:
    words = TEXT.split()
    return [" ".join(random.choices(words, k=random.randint(fewest, most))) for _ in range(count)]


def downloaded(repo: str) -> str:
    wanted = ["*.json", "model*.safetensors", "vocab.txt"]
    return snapshot_download(repo, allow_patterns=wanted, ignore_patterns="onnx/*")


def converted(peers: Path, repo: str, kind: str) -> Path:
    if not (path := peers / f"gguf/{Path(repo).name}-{kind}.gguf").exists():
        script = [peers / "venv/bin/python", peers / "src/llama/convert_hf_to_gguf.py"]
        flags = ["--outtype", kind.lower(), "--outfile", str(path)]
        subprocess.run([*script, downloaded(repo), *flags], check=True, capture_output=True)
    return path


def embed(api: Api, texts: list[str], **more: Any) -> Rows:
    items = api.ask("/v1/embeddings", input=texts, encoding_format="base64", **more)["data"]
    return np.array([np.frombuffer(base64.b64decode(i["embedding"]), np.float32) for i in items])


def rerank(api: Api, texts: list[str]) -> Rows:
    results = api.ask("/v1/rerank", query=TEXT[:60], documents=texts)["results"]
    return np.array([r["relevance_score"] for r in sorted(results, key=lambda r: r["index"])])


def over_http(url: str, ask: Callable[[Api, list[str]], Rows] = embed) -> Side:
    api = Api(url)

    def side(texts: list[str]) -> Rows:
        batches = [texts[first : first + BATCH] for first in range(0, len(texts), BATCH)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            return np.concatenate(list(pool.map(partial(ask, api), batches)))

    return side


def timed(side: Side, texts: list[str]) -> tuple[float, Rows]:
    time.sleep(0.3)  # for the last side's threads to stop spinning
    began = time.monotonic()
    rows = side(texts)
    return len(texts) / (time.monotonic() - began), rows


def compare(title: str, load: str, ours: Side, theirs: Side, rounds: int) -> None:
    """Every round has new texts, and checks that both sides have computed the same."""
    rates: dict[Side, list[float]] = {ours: [], theirs: []}
    for turn in range(rounds):
        texts, results = made_up(*LOADS[load]), []
        for side in (ours, theirs)[:: 1 if turn % 2 else -1]:
            rate, rows = timed(side, texts)
            rates[side].append(rate)
            results.append(rows / np.linalg.norm(rows, axis=-1, keepdims=True))
        if (results[0] * results[1]).sum(axis=-1).min() < 0.995:
            raise RuntimeError(f"the two sides of {title!r} disagree")
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
    row(title, load, *(f"{median(side):,.0f}" for side in rates.values()), spread(ratios, 2))


def against_llama(peers: Path, repo: str, kind: str, rounds: int) -> None:
    model = converted(peers, repo, kind)
    with started() as processes:
        ours, sides = over_http(processes.stack("memory", ("-m", model))), {}
        for flags in LLAMA_FLAGS:
            peer = Peer("llama", f"--embeddings {flags}")
            _, url = launch_peer(processes, peers, peer, model, LLAMA_SLOTS, 256 * LLAMA_SLOTS)
            sides[flags] = over_http(url)
        for load, (count, *words) in LOADS.items():
            trial = made_up(count // 3, *words)
            rates = {flags: max(timed(s, trial)[0] for _ in "ab") for flags, s in sides.items()}
            best = max(rates, key=rates.__getitem__)
            ours(trial)
            title = f"{Path(repo).name}, {kind}; llama.cpp `{best}`"
            compare(title, load, ours, sides[best], rounds)


def against_sentence_transformers(repo: str, rounds: int) -> None:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    folder, is_reranker = downloaded(repo), repo == RERANKER
    model: Any = (CrossEncoder if is_reranker else SentenceTransformer)(folder, device="cpu")

    def theirs(texts: list[str]) -> Rows:
        pairs = [(TEXT[:60], text) for text in texts]
        return np.asarray(model.predict(pairs) if is_reranker else model.encode(texts))

    with started() as processes:
        ours = over_http(
            processes.stack("memory", ("-m", folder)), rerank if is_reranker else embed
        )
        for side in (ours, theirs):
            side(made_up(BATCH, 6, 160))
        for load in LOADS:
            compare(f"{Path(repo).name}; sentence-transformers", load, ours, theirs, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the models whose names have this in them")
    args = parser.parse_args()
    row("Model and peer", "Texts", "Bellpull", "Peer", "Ratio")
    row(*["---"] * 5)
    for repo in (name for name in (*EMBEDDERS, RERANKER) if args.only in name):
        for kind in ("F16", "Q8_0") if repo in EMBEDDERS else ():
            against_llama(args.peers, repo, kind, args.rounds)
        against_sentence_transformers(repo, args.rounds)


if __name__ == "__main__":
    main()
