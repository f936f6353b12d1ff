"""How much of an injected delay gets the right cause, and an undisturbed server's false alarms.

python -m benchmarks.stalls PEERS [--quiet-minutes 5]
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import MODEL, Cell, rate, row, started
from testing import faults
from testing.api import Api, C
from testing.fleet import Fleet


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
    failover(model)
    false_alarms(model, args.quiet_minutes)


if __name__ == "__main__":
    main()
