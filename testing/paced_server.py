"""Serves a paced model: python -m testing.paced_server --stages 2 --batch 4 --window-ms 10

Each stage sleeps for `window-ms + row-ms x rows`. With --nats only the engine runs.
"""

import argparse
import asyncio
import os

from bellpull import _testing
from bellpull.allocator.policy import SlotPolicy
from bellpull.cli.main import run_services
from bellpull.cli.options import AllocatorFlags, CommonFlags, GatewayFlags
from bellpull.cli.run import ServiceHost
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.host.source import ModelSource
from testing.paced_model import paced_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--window-ms", type=float, default=10)
    parser.add_argument("--row-ms", type=float, default=1)
    parser.add_argument("--kv-tokens", type=int)
    parser.add_argument("--slot-policy", type=SlotPolicy, default=SlotPolicy.SPREAD)
    parser.add_argument("--regroup", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--nats", action="append")
    args = parser.parse_args()

    pace = _testing.Pace()
    config = SchedulerConfig(args.batch, args.stages, args.stages, regroup=args.regroup)
    # A test may ask for windows that never end, and the warm-up has to.
    pace.set(int(min(args.window_ms, 100) * 1e6), int(args.row_ms * 1e6))
    model = paced_model(config, [pace] * args.stages, kv_tokens=args.kv_tokens)
    pace.set(int(args.window_ms * 1e6), int(args.row_ms * 1e6))

    def add(process: ServiceHost) -> None:
        process.add_host([ModelSource(model.name, lambda *_: asyncio.sleep(0, model))])
        if not args.nats:
            process.add_allocator(AllocatorFlags(args.slot_policy))
            process.add_gateway(GatewayFlags(port=0), is_alone=True)

    run_services(CommonFlags(nats=args.nats, log_level="warning"), add)
    os._exit(0)  # as the `bellpull` command does


if __name__ == "__main__":
    main()
