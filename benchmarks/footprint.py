"""Start-up time and resident memory: python -m benchmarks.footprint PEERS"""

import sys
import time
from pathlib import Path

from benchmarks.harness import MODEL, Cell, rate, resident_mib, row, spread, started
from testing.api import Api

KV_MIB_PER_TOKEN = 2 * 32 * 5 * (64 + 1) * 2 / 2**20  # layers, KV heads, head size and a scale


def main() -> None:
    row("", "Start-up, s", "File, MiB", "KV, MiB", "Resident, MiB")
    for kind in ("Q8_0", "Q4_K_M", "BF16"):
        model, seconds = Path(sys.argv[1]) / MODEL.format(kind), []
        for turn in range(5):
            with started() as processes:
                began = time.perf_counter()
                server = processes.bellpull("serve", "-m", model)
                api = Api(server.ready())
                seconds.append(time.perf_counter() - began)
                if turn == 0:
                    for cell in (Cell(1, 1000, 1), Cell(8, tokens=32)):
                        rate(api.url, cell)
                    resident = resident_mib(server)
                    kv = api.metric("bellpull_kv_tokens", state="cached") * KV_MIB_PER_TOKEN
        size = model.stat().st_size / 2**20
        row(kind, spread(seconds, 2), *map(round, (size, kv, resident)))


if __name__ == "__main__":
    main()
