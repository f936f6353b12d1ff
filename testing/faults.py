"""Ways to slow real processes down. Each returns the slowed stream's trace id and the seconds that
it was really made to lose."""

import json
import os
import re
import socket
import sys
import time
from itertools import pairwise
from statistics import median
from urllib.parse import urlsplit

from testing.api import C, pears

CHAT = {"prompt": "Once", "ignore_eos": True, "max_tokens": 3000, "logprobs": 0}
SETTLING_EVENTS = 40
# For the engine: what a stream has lost is worked out from its usual pace, which drafts vary.
STEADY = ("--draft-max", 0)


def _during(api, disturb):
    stream = api.stream(C, **CHAT).wait_for_events(SETTLING_EVENTS)
    first = len(stream.events) - 1
    disturb()
    stream.wait_for_events(5).leave()
    usual_s = median(b - a for a, b in pairwise(stream.times[: first + 1]))
    tokens = sum(len(e["choices"][0]["logprobs"]["tokens"]) for e in stream.events[first + 1 :])
    early = sum(len(e["choices"][0]["logprobs"]["tokens"]) for e in stream.events[: first + 1])
    per_token_s = usual_s * (first + 1) / early
    return stream.trace_id, stream.times[-1] - stream.times[first] - tokens * per_token_s


def freeze(api, process, seconds=0.8):
    return _during(api, lambda: process.freeze(seconds))[0], seconds


def long_prompt(api, tokens=1500):
    return _during(api, lambda: api.text(f"{time.time()}" + pears(tokens), max_tokens=1))


def hog_a_stage(api, processes, engine, stage, seconds=3.0):
    cpus = engine.says(rf"stage {stage}: .* on CPUs ([\d,]+)")[1].split(",")

    def hog():
        loop = (sys.executable, "-S", "-c", "while True: pass")
        hogs = [processes.start("taskset", "-c", cpu, *loop) for cpu in cpus for _ in range(3)]
        time.sleep(seconds)
        for process in hogs:
            process.kill()

    assert len(os.sched_getaffinity(0)) > 1, "stages need two CPUs to have one each"
    return _during(api, hog)


def unread_socket(api, seconds=2.0):
    """Nothing is read until the reply has been complete for `seconds`."""
    body = json.dumps({**CHAT, "stream": True, "logprobs": 20, "max_tokens": 300}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", urlsplit(api.url).port))
        head = b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (
            C.encode(),
            len(body),
        )
        connection.sendall(head + body)
        received = connection.recv(1024)
        began = time.monotonic()
        while api.metric("bellpull_sequences"):
            time.sleep(0.3)
        time.sleep(seconds)
        unread_s = time.monotonic() - began
        while b"[DONE]" not in received[-64:]:
            more = connection.recv(1 << 16)
            assert more, "the stream was cut"
            received += more
    return re.search(rb"x-trace-id: (\w+)", received)[1].decode(), unread_s
