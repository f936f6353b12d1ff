"""Speculation against plain decoding, in turns: python -m benchmarks.speculation PEERS

Every reply with drafts is checked to be the plain one.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from benchmarks.harness import MODEL, SAMPLING, row, spread, started

DRAFT = "gguf/SmolLM2-135M-Instruct-Q8_0.gguf"
TEXT = (
    "The old mill stands where the river bends, about a mile below the village. It ground wheat "
    "for two hundred years, untill the railway made flour cheaper to bring in than to make. The "
    "last miller left in 1931, and the roof fell in durring the winter of 1947. Since then, ivy "
    "has covered the north wall and swallows have nested in the gears. In 2019 a group of "
    "neighbours bought the ruin for one pound. They have cleared the race, rebuilt the sluice and "
    "found a carpenter who can make a new wheel from oak. They hope to grind there first sack next "
    "autumn, and to sell bread at the market on Saturdays."
)
REWRITE = f"{TEXT}\n\nRewrite the text above with its spelling mistakes fixed. Change nothing else."
STORY = "Write a long story about a lighthouse keeper who finds a map."
CODE = "Write a Python class for a bank account, with deposit, withdraw and transfer methods."


class Task(NamedTuple):
    name: str
    prompt: str
    temperature: float
    clients: int = 1


TASKS = [
    Task("Rewrite a text", REWRITE, 0),
    Task("Write code", CODE, 0),
    Task("Write a story", STORY, 0.8),
    Task("Write a story, 8 clients", STORY, 0.8, 8),
]


def run(url: str, task: Task, turn: int) -> tuple[float, list[str]]:
    """Tokens a second, from the first request to the last byte, and the texts."""

    def ask(client: int) -> Any:
        body = {
            "messages": [{"role": "user", "content": task.prompt}],
            "temperature": task.temperature,
            "seed": 100 * turn + client,
            "max_tokens": 160,
        }
        response = http.post("/v1/chat/completions", json=body | SAMPLING)
        return response.raise_for_status().json()

    with httpx.Client(base_url=url, timeout=600) as http, ThreadPoolExecutor(task.clients) as pool:
        began = time.monotonic()
        replies = list(pool.map(ask, range(task.clients)))
        seconds = time.monotonic() - began
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / seconds, [reply["choices"][0]["message"]["content"] for reply in replies]


def compare(task: Task, urls: list[str], rounds: int) -> None:
    """The first server is the baseline. An untimed round first gets the prompt cached."""
    rates: list[list[float]] = [[] for _ in urls]
    for turn in range(rounds + 1):
        texts = set()
        for index in sorted(range(len(urls)), reverse=turn % 2 == 1):
            rate, replies = run(urls[index], task, turn)
            rates[index] += [rate] if turn else []
            texts.add(tuple(replies))
        if len(texts) > 1:
            raise RuntimeError(f"drafts changed the text of {task.name!r}")
    ratios = [[b / a for a, b in zip(rates[0], side, strict=True)] for side in rates[1:]]
    row(task.name, f"{statistics.median(rates[0]):.0f}", *(spread(side, 2) for side in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    engine = ("-m", args.peers / MODEL.format("Q8_0"))
    with started() as processes:
        flags = [("--draft-max", 0), (), ("--model-draft", args.peers / DRAFT)]
        urls = [processes.stack("memory", (*engine, *more)) for more in flags]
        row("", "Plain, tokens/s", "Prompt lookup, ratio", "With SmolLM2-135M, ratio")
        for task in TASKS:
            compare(task, urls, args.rounds)


if __name__ == "__main__":
    main()
