"""Ways to slow real processes down. Those with an `api` return the slowed stream's trace id and the
seconds that it was really made to lose."""

import contextlib
import ctypes
import json
import os
import re
import socket
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from testing.api import C, pears

CHAT = {"prompt": "Once", "ignore_eos": True, "max_tokens": 3000, "logprobs": 0}
SETTLING_EVENTS = 40
# For the engine: what a stream has lost is worked out from its usual pace, which drafts vary.
STEADY = ("--draft-max", 0)
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000


@contextlib.contextmanager
def stopped_thread(process, name):
    """Signals stop a whole process, and only a debugger can stop one thread."""
    names = Path(f"/proc/{process.popen.pid}/task").glob("*/comm")
    thread = min(int(n.parent.name) for n in names if n.read_text() == f"{name}\n")
    ptrace = ctypes.CDLL(None, use_errno=True).ptrace
    for request in (PTRACE_SEIZE, PTRACE_INTERRUPT):
        assert ptrace(request, thread, None, None) == 0, os.strerror(ctypes.get_errno())
    os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        if ptrace(PTRACE_DETACH, thread, None, None):  # it has ended, and must be reaped
            os.waitpid(thread, WAIT_FOR_THREADS)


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
