"""A TCP relay that delays and throttles both directions, for kernels that have no netem.

python -m testing.slow_link PORT [--host ADDRESS] [--delay-ms 5] [--mbit 100] [--later]

It leads to PORT on loopback. With --later it is slow only from SIGUSR1 on. SIGSTOP cuts it off.
"""

import argparse
import asyncio
import contextlib
import math
import signal
import time
from concurrent.futures import ThreadPoolExecutor


class Link:
    def __init__(self, given):
        self._given = given
        self.is_slow = not given.later
        # The event loop's timers are up to a millisecond late.
        self._sleepers = ThreadPoolExecutor(16)

    async def relay(self, client_reader, client_writer):
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self._given.port)
        except ConnectionError:
            client_writer.close()
            return
        await asyncio.gather(self._carry(client_reader, writer), self._carry(reader, client_writer))

    async def _carry(self, reader, writer):
        queue, free_at = asyncio.Queue(), 0.0
        delivering = asyncio.create_task(self._deliver(queue, writer))
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 14):
                due = now = time.monotonic()
                if self.is_slow:
                    free_at = max(now, free_at) + len(data) * 8 / (self._given.mbit * 1e6)
                    due = free_at + self._given.delay_ms / 1e3
                queue.put_nowait((due, data))
        queue.put_nowait(None)
        await delivering
        writer.close()

    async def _deliver(self, queue, writer):
        loop = asyncio.get_running_loop()
        while item := await queue.get():
            if (wait_s := item[0] - time.monotonic()) > 0:
                await loop.run_in_executor(self._sleepers, time.sleep, wait_s)
            if not writer.is_closing():
                writer.write(item[1])


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--delay-ms", type=float, default=0)
    parser.add_argument("--mbit", type=float, default=math.inf)
    parser.add_argument("--later", action="store_true")
    given = parser.parse_args()
    link = Link(given)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, setattr, link, "is_slow", True)
    server = await asyncio.start_server(link.relay, given.host, 0)
    print(f"Listening on nats://{given.host}:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
