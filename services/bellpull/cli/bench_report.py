"""Runs the rounds of `bellpull bench`, and prints them as a table or as JSON."""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, replace
from statistics import median

from rich.console import Console

from bellpull.cli.bench import Round, Workload, run_round
from bellpull.cli.client import ApiClient, Json
from bellpull.cli.terminal import harmless, print_table
from bellpull.errors import SetupError

JSON_VERSION = 1
MOST_CLIENTS = 1024
WARM_UP_TOKENS = 8

# Each figure's heading, and how its worst round is picked.
_FIGURES: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "tokens_per_s": ("Tokens/s", min),
    "client_tokens_per_s": ("Per client", min),
    "first_token_ms": ("First token, ms", max),
    "longest_gap_ms": ("Longest gap, ms", max),
}


def parse_clients(words: tuple[str, ...]) -> list[int]:
    if not words or not all(
        re.fullmatch(r"\d{1,4}", word) and 1 <= int(word) <= MOST_CLIENTS for word in words
    ):
        raise SetupError(f"--concurrency takes numbers from 1 to {MOST_CLIENTS}, such as 1,2,4,8")
    return [int(word) for word in words]


def parse_extra(text: str) -> Json:
    try:
        extra = json.loads(text)
    except ValueError:
        extra = None
    if not isinstance(extra, dict):
        raise SetupError("""--extra takes a JSON object, such as '{"top_k": 40}'""")
    return extra


def summary(clients: int, rounds: list[Round]) -> Json:
    result: Json = {"clients": clients}
    for name, (_, worst) in _FIGURES.items():
        values = [value for one in rounds if (value := getattr(one, name)) is not None]
        result[name] = {"median": median(values), "worst": worst(values)} if values else None
    return result | {"rounds": [one._asdict() for one in rounds]}


def _cell(figure: Json | None) -> str:
    if figure is None:
        return "-"
    digits = 1 if figure["median"] < 100 else 0
    return f"{figure['median']:,.{digits}f} ({figure['worst']:,.{digits}f})"


def _row(result: Json) -> dict[str, str]:
    figures = {heading: _cell(result[name]) for name, (heading, _) in _FIGURES.items()}
    return {"Clients": str(result["clients"]), **figures}


def _print_results(workload: Workload, results: list[Json]) -> None:
    first = results[0]["rounds"][0]
    prompt = round((first["prompt_tokens"] or 0) / results[0]["clients"]) or workload.prompt_tokens
    rounds = len(results[0]["rounds"])
    print(
        f"{harmless(str(workload.model))}: {prompt:,} tokens in, {workload.tokens:,} out. "
        f"The median of {rounds} round{'s' * (rounds > 1)} (the worst round)."
    )
    print_table([_row(result) for result in results])


def _warn(workload: Workload, results: list[Json]) -> None:
    rounds = [(result["clients"], one) for result in results for one in result["rounds"]]
    if not all(one["has_usage"] for _, one in rounds):
        print("note: the server sent no usage, so each event counts as a token", file=sys.stderr)
    elif any(one["tokens"] < clients * workload.tokens for clients, one in rounds):
        print("note: some replies ended early; only the tokens sent count", file=sys.stderr)


def bench(
    server: ApiClient, workload: Workload, concurrencies: list[int], rounds: int, as_json: bool
) -> None:
    """What was measured before a failure or Ctrl-C is still printed."""
    results: list[Json] = []
    try:
        with Console(stderr=True).status("Warming up", refresh_per_second=2) as status:
            run_round(server, replace(workload, tokens=min(workload.tokens, WARM_UP_TOKENS)), 1)
            for clients in concurrencies:
                measured = []
                for number in range(1, rounds + 1):
                    status.update(f"{clients} at once, round {number} of {rounds}")
                    measured.append(run_round(server, workload, clients))
                results.append(summary(clients, measured))
    finally:
        if results and as_json:
            about = {"version": JSON_VERSION, "url": server.base, **asdict(workload)}
            print(json.dumps(about | {"results": results}, indent=2))
        elif results:
            _print_results(workload, results)
        _warn(workload, results)
