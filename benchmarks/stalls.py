"""How much of an injected delay gets the right cause, and an undisturbed server's false alarms.

python -m benchmarks.stalls PEERS [--quiet-minutes 5]
"""

import argparse
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, Cell, rate, row, started
from testing import faults
from testing.api import Api, C
from testing.fleet import Fleet, PacedFleet
from testing.processes import wait_for

OUTAGE_S = 5


def attribution(model: Path) -> None:
    row("Disturbance", "Right cause", "Injected, ms", "Attributed to it")
    with started() as processes:
        broker = processes.nats()
        on_nats = ("--nats", broker.address)
        flags = ("-m", model, "--layer-split", "auto", *faults.STEADY)
        engine = processes.bellpull("engine", *on_nats, *flags)
        processes.bellpull("allocator", *on_nats)
        gateway = processes.bellpull("gateway", *on_nats)
        api = Api(gateway.ready())
        cases: dict[str, tuple[str, Callable[[], tuple[str, float]]]] = {
            "SIGSTOP of the engine": ("starved_cpu", lambda: faults.freeze(api, engine)),
            "SIGSTOP of the gateway": ("starved_cpu", lambda: faults.freeze(api, gateway)),
            "SIGSTOP of NATS": ("bus", lambda: faults.freeze(api, broker)),
            "CPU hogs on stage 1's core": (
                "starved_cpu",
                lambda: faults.hog_a_stage(api, processes, engine, 1),
            ),
            "An unread socket": ("slow_reader", lambda: faults.unread_socket(api)),
            "A 1,500-token prompt": ("another_prompt", lambda: faults.long_prompt(api)),
        }
        for name, (cause, provoke) in cases.items():
            trace_id, injected_s = provoke()
            time.sleep(0.5)
            found_ms = sum(ms for (c, _), ms in api.lost_ms(trace_id).items() if c == cause)
            row(name, f"`{cause}`", round(injected_s * 1e3), f"{found_ms / 1e3 / injected_s:.0%}")


def outages() -> None:
    """The fault is ended after OUTAGE_S, and the other gateway is asked."""
    row("Outage", "Named after, s", "Cause", "The stream's pause, ms", "To that cause", "To all")
    cases = [
        ("Engine killed", "engine", "engine", "down", "engine_down"),
        ("Engine frozen", "engine", "engine", "frozen", "engine_frozen"),
        ("Engine's link frozen", "link", "engine", "frozen", "cut_off"),
        ("Allocator killed", "allocator", "allocator", "down", "allocator_down"),
        ("Allocator frozen", "allocator", "allocator", "frozen", "allocator_frozen"),
        ("NATS killed", "broker", "nats", "down", "nats_down"),
        ("NATS frozen", "broker", "nats", "frozen", "nats_down"),
        ("Gateway frozen", "gateway", "gateway", "frozen", "gateway_frozen"),
    ]
    for name, victim, kind, state, cause in cases:
        with started() as processes:
            named_s, pause_ms, losses = _outage(PacedFleet(processes), victim, kind, state)
        own, every = losses.get(cause, 0), sum(losses.values())
        shares = (f"{ms / pause_ms:.0%}" for ms in (own, every))
        row(name, f"{named_s:.1f}", f"`{cause}`", round(pause_ms), *shares)


def _outage(
    fleet: Any, victim: str, kind: str, state: str
) -> tuple[float, float, dict[str, float]]:
    own, other = fleet.apis
    process = fleet.gateways[0] if victim == "gateway" else getattr(fleet, victim)
    start = partial(own.stream, C, prompt="w1", max_tokens=8000)
    own.text("w1", max_tokens=1)  # a new gateway holds its first request
    with ThreadPoolExecutor() as pool:
        running = None if victim == "allocator" else start().wait_for_events(20)
        process.signal(signal.SIGKILL if state == "down" else signal.SIGSTOP)
        began, coming = time.monotonic(), pool.submit(lambda: running or start())
        wait_for(lambda: state in other.states(kind))
        named_s = time.monotonic() - began
        time.sleep(OUTAGE_S - named_s)
        process.start() if state == "down" else process.signal(signal.SIGCONT)
        stream = coming.result()
    time.sleep(3)  # a thawed gateway first sends on what it had got, and then recovers
    stream.wait_for_events(20).leave()
    gaps = [b - a for a, b in pairwise([began, *(t for t in stream.times if t > began)])]
    losses = {loss["cause"]: loss["lost_ms"] for loss in other.look_up(stream.request_id)["losses"]}
    return named_s, 1e3 * sum(gap for gap in gaps if gap > 0.1), losses


def false_alarms(model: Path, minutes: float) -> None:
    with started() as processes:
        api = Api(processes.stack("memory", ("-m", model)))
        end, requests = time.monotonic() + 60 * minutes, 0
        while time.monotonic() < end:
            rate(api.url, Cell(1, tokens=256))
            requests += 1
        stalls = api.get("/stalls")["stalls"]
        lost_s = sum(stall["lost_ms"] for stall in stalls) / 1e3
        causes = dict(Counter(stall["cause"] for stall in stalls))
        print(
            f"{requests} undisturbed requests: {len(stalls)} stalls {causes}, {lost_s:.1f} s lost"
        )


def failover(model: Path) -> None:
    with started() as processes:
        fleet, gaps = Fleet(processes, model), []
        for _ in range(5):
            fleet.add_engine()
            stream = fleet.api.stream(C, **faults.CHAT).wait_for_events(10)
            fleet.busy_engine().kill()
            stream.wait_for_events(5).leave()
            gaps.append(max(b - a for a, b in pairwise(stream.times)))
        print("A killed engine's stream pauses for, in s:", *(f"{gap:.2f}" for gap in gaps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--quiet-minutes", type=float, default=5)
    args = parser.parse_args()
    model = args.peers / MODEL.format("Q8_0")
    attribution(model)
    outages()
    failover(model)
    false_alarms(model, args.quiet_minutes)


if __name__ == "__main__":
    main()
