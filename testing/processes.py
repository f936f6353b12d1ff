"""Real processes for tests and benchmarks. All listen on loopback, and all end with their owner."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

from testing.forked import Forked

ROOT = Path(__file__).parents[1]
BELLPULL = [sys.executable, "-m", "bellpull"]
# Reading the system's certificates costs each new client 30 ms.
PLAIN_HTTP = {"verify": False}


def wait_for(look, what="it", timeout_s=60.0):
    """The first true result. The limit only ends a hang; it is no measure of speed."""
    deadline = time.monotonic() + timeout_s
    while not (result := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.02)
    return result


def free_port():
    """A port that stays free until its server starts.

    A closed connection is left on it. For a minute the kernel then gives the port to nobody who
    asks for any port, while a server that names it, with SO_REUSEADDR, gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
        return address[1]


def is_healthy(url):
    try:
        return httpx.get(f"{url}/health", **PLAIN_HTTP).status_code == 200
    except httpx.TransportError:
        return False


def tool(name):
    folders = [Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin", "/usr/local/cuda/bin"]
    folders += ROOT.glob("build/tools/*/bin")
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"{name} is missing; scripts/test installs it"
    return found


class Process:
    def __init__(self, command, log_path, env=None, cwd=None):
        self.command, self._log_path = [str(word) for word in command], log_path
        clean = {k: v for k, v in os.environ.items() if not k.startswith(("BELLPULL_", "OTEL_"))}
        self._env, self._cwd = {**clean, "PYTHONPATH": str(ROOT), **(env or {})}, cwd
        self.start()

    def start(self):
        with self._log_path.open("wb") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._cwd,
            )

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def says(self, pattern):
        def look():
            has_ended = self.popen.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not has_ended, f"{self.command} ended:\n{self.log}"
            return match

        return wait_for(look, f"{pattern!r} from {self.command}", 180)

    @property
    def url(self):
        return self.says(r"Listening on (\S+)\n")[1]

    def ready(self):
        self.says("Bellpull is serving")
        return self.url

    def signal(self, number):
        self.popen.send_signal(number)

    def freeze(self, seconds):
        self.signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.signal(signal.SIGCONT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class ForkedBellpull(Process):
    def start(self):
        self._log_path.write_bytes(b"")
        self.popen = Forked(self.command[len(BELLPULL) :], self._log_path, self._env)


class Processes:
    # For tests that share the cores: `bellpull` is forked, and has one thread by default.
    is_thrifty = False

    def __init__(self, folder):
        self.folder = Path(folder)
        self._all = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            process.kill()
        crashed = [
            p.log
            for p in self._all
            if "Traceback" in p.log and "Exception while exporting" not in p.log
        ]
        assert not crashed, crashed[0]

    def start(self, *command, env=None, cwd=None, kind=Process):
        self._all.append(kind(command, self.folder / f"{len(self._all)}.log", env, cwd))
        return self._all[-1]

    def bellpull(self, *arguments, env=None):
        env = {"BELLPULL_PORT": "0", **(env or {})}
        if not self.is_thrifty:
            return self.start(*BELLPULL, *arguments, env=env)
        env.setdefault("BELLPULL_THREADS", "1")
        return self.start(*BELLPULL, *arguments, env=env, kind=ForkedBellpull)

    def paced(self, *arguments, env=None):
        return self.start(sys.executable, "-m", "testing.paced_server", *arguments, env=env)

    def parrot(self, *arguments):
        return self.start(sys.executable, "-m", "tests.support.parrot", *arguments)

    def slow_link(self, broker, *arguments):
        """Its `url` leads to the broker."""
        port = broker.address.rpartition(":")[2]
        return self.start(sys.executable, "-m", "testing.slow_link", port, *arguments)

    def nats(self, config=""):
        port = free_port()
        path = self.folder / f"nats-{port}.conf"
        path.write_text(f"listen: 127.0.0.1:{port}\n{config}\n")
        process = self.start(tool("nats-server"), "-c", path)
        process.says("Server is ready")
        process.address = f"nats://127.0.0.1:{port}"
        return process

    def nats_cluster(self, size=3):
        ports = [free_port() for _ in range(size)]
        routes = ", ".join(f"nats://127.0.0.1:{port}" for port in ports)
        return [
            self.nats(f"cluster {{ name: test, listen: 127.0.0.1:{port}, routes: [{routes}] }}")
            for port in ports
        ]

    def stack(self, bus, engine, gateway=(), allocator=(), nats_config="", env=None):
        """All three services, as one process ("memory") or as three ("nats"). Returns the URL."""
        if bus == "memory":
            return self.bellpull("serve", *engine, *gateway, *allocator, env=env).ready()
        on_nats = ("--nats", self.nats(nats_config).address)
        self.bellpull("engine", *on_nats, *engine, env=env)
        self.bellpull("allocator", *on_nats, *allocator, env=env)
        return self.bellpull("gateway", *on_nats, *gateway, env=env).ready()
