"""One chat beside each flood in turn, from another key: python -m benchmarks.neighbours

Every flood gets a new server, which may map 1 GiB more than it has when ready. With --shares, it
measures instead what fair slots give a short request on a server without keys, and what they cost.
"""

import argparse
import multiprocessing
import random
import resource
import threading
import time
from contextlib import suppress
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

import psutil

from benchmarks import floods
from benchmarks.harness import row, spread, started
from testing.api import Api, H, send_raw, text_of, user
from testing.processes import BELLPULL, wait_for

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct:Q8_0"
MEMORY_CAP = 1 << 30
# Every token is an event, because each has a log-probability.
STORY = {"messages": user("Tell a long story."), "ignore_eos": True, "logprobs": True}
STORY |= {"temperature": 0.7, "seed": 1}
CHECKED_TOKENS = 200
KV_TOKEN_BYTES = 23_040  # of both models


class Peak:
    """The peak resident memory of a process and its workers."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._before = self._most = self._now()
        self._is_done = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def _now(self) -> int:
        family = [self._process, *self._process.children()]
        return sum(process.memory_info().rss for process in family)

    def _follow(self) -> None:
        while not self._is_done.wait(0.05):
            with suppress(psutil.Error):
                self._most = max(self._most, self._now())

    def growth_mib(self) -> int:
        self._is_done.set()
        return (self._most - self._before) >> 20


def first_token_s(api: Api, **fields: Any) -> float:
    began = time.monotonic()
    stream = api.stream(H, messages=user(f"What is {random.random()}?"), logprobs=True, **fields)
    wait_for(lambda: stream.times, "a first token")
    stream.leave()
    return float(stream.times[0] - began)


def beside(flood: floods.Flood, times: int, seconds: float) -> None:
    limits = ("prlimit", f"--nofile={flood.most_files}") if flood.most_files else ()
    flags = ("--port", 0, "--api-key", f"chatter,{floods.KEY}", "--kv-tokens", flood.kv_tokens)
    model = IMAGE_MODEL if flood.has_images else TEXT_MODEL
    with started() as processes:
        server = processes.start(*limits, *BELLPULL, "serve", "-m", model, *flags)
        api = Api(server.ready(), "chatter")
        alone = api.chat(**STORY, max_tokens=CHECKED_TOKENS)
        cap = psutil.Process(server.popen.pid).memory_info().data + MEMORY_CAP
        resource.prlimit(server.popen.pid, resource.RLIMIT_DATA, (cap, cap))
        ours, theirs = multiprocessing.Pipe()
        asked = (flood, urlsplit(api.url).port, flood.connections * times, seconds, theirs)
        flooder = multiprocessing.get_context("fork").Process(target=floods.run, args=asked)
        flooder.start()
        ours.recv()
        peak, chat = Peak(server.popen.pid), api.stream(H, **STORY).wait_for_events(3)
        ours.send("go")
        waits: list[float] = []
        while not waits or not ours.poll():
            time.sleep(1)
            waits.append(first_token_s(Api(api.url, "chatter"), max_tokens=8))
        answers = ", ".join(f"{count} {status}" for status, count in ours.recv().items())
        flooder.join()
        chat.wait_for_events(max(2, CHECKED_TOKENS + 1 - len(chat.events))).leave()
        if not text_of(chat.events).startswith(alone):
            raise RuntimeError(f"the chat's text changed beside {flood.name}")
        gap_ms = 1e3 * max(later - earlier for earlier, later in pairwise(chat.times))
        kv_tokens = flood.kv_tokens - api.metric("bellpull_kv_tokens", state="free")
        memory = f"{peak.growth_mib()} ({kv_tokens * KV_TOKEN_BYTES / 2**20:.0f})"
        figures = (f"{gap_ms:.0f}", f"{max(waits):.2f}", memory, answers)
        row(flood.name, f"{flood.connections * times:,}", *figures)


def rate_of_full_server(api: Api, hogs: list[int], visit_every_s: float | None) -> list[float]:
    """Tokens a second over ten seconds, and then each short request's wait."""
    bodies = [{"prompt": f"{random.random()}", "ignore_eos": True, "n": n} for n in hogs]
    connections = [send_raw(api, **body) for body in bodies]
    wait_for(lambda: len(api.busy_slots()) == 16, "a full server")
    time.sleep(1)
    name, waits = "bellpull_generated_tokens_total", []
    before, began = api.metric(name), time.monotonic()
    while time.monotonic() < began + 10:
        time.sleep(visit_every_s or 1)
        if visit_every_s:
            waits.append(first_token_s(api, **random.choice([{}, {"max_tokens": 8}])))
    rate = (api.metric(name) - before) / (time.monotonic() - began)
    for connection in connections:
        connection.close()
    wait_for(lambda: not api.busy_slots(), "an idle server")
    return [rate, *waits]


def shares(rounds: int) -> None:
    loads = {
        "One request of `n: 16`, and a short one every 2 s": ([16], 2.0),
        "16 requests, and a short one every 2 s": ([1] * 16, 2.0),
        "32 requests, which take turns": ([1] * 32, None),
    }
    row("Load, with no token limits", "First token, s", "Total rate, % of 16 undisturbed")
    row("---", "---", "---")
    with started() as processes:
        api = Api(processes.bellpull("serve", "-m", TEXT_MODEL, "--draft-max", 0).ready())
        for name, (hogs, every_s) in loads.items():
            ratios, waits = [], []
            for _ in range(rounds):
                plain = rate_of_full_server(api, hogs[:16], None)[0]
                rate, *more = rate_of_full_server(api, hogs, every_s)
                ratios.append(100 * rate / plain)
                waits += more
            row(name, spread(waits, 2) if waits else "", spread(ratios, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the floods whose names have this in them")
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="the usual size")
    parser.add_argument("--seconds", type=float, default=8, help="that a flood lasts at most")
    parser.add_argument("--shares", type=int, metavar="ROUNDS")
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if args.shares:
        shares(args.shares)
        return
    figures = ("Longest gap, ms", "Slowest first token, s", "Peak memory (KV pages), +MiB")
    row("Flood", "Connections", *figures, "Its answers")
    row(*["---"] * 6)
    for flood in floods.FLOODS:
        for times in args.times if args.only in flood.name else ():
            beside(flood, times, args.seconds)


if __name__ == "__main__":
    main()
