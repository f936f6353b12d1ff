"""Runs the compose file's services as processes, with its commands and its environment.

Each container becomes a loopback address of its own, and each mount a folder. A DNS server gives
the addresses of a service's running containers, as Docker's does.
"""

import contextlib
import csv
import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

from dnslib import QTYPE, RCODE, RR, A
from dnslib.server import DNSLogger, DNSServer

from testing.api import Api
from testing.jaeger import OTHER_PORTS
from testing.processes import ROOT, Processes, free_port, is_healthy, tool, wait_for

PROGRAMS = {
    "nats": "nats-server",
    "jaegertracing/all-in-one": "jaeger-all-in-one",
    "haproxy": "haproxy",
}
REPLICATED = ("gateway", "allocator", "engine", "engine-split", "stage")
DOCKER_DNS = "127.0.0.11:53"


def read_config(**variables):
    """As docker-compose itself resolves it, with every profile."""
    options = ["--env-file", os.devnull, "--profile", "*"]
    command = [tool("docker-compose"), *options, "config", "--format", "json"]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def image_environment():
    """Bellpull's variables in the image, with its files at their places in the checkout."""
    last_stage = (ROOT / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    variables = re.findall(r"(BELLPULL_\w+)=(\S+)", last_stage)
    return {name: value.replace("/opt/bellpull", f"{ROOT}/deploy") for name, value in variables}


class Container:
    def __init__(self, name, service, address):
        self.name, self.service, self.address = name, service, address
        self.process = None
        self.was_healthy = False

    @property
    def is_running(self):
        return self.process is not None and self.process.popen.poll() is None


class Deployment:
    def __init__(self, processes, **variables):
        self.variables = variables  # what the operator's shell holds now
        self._processes, self._folder = processes, processes.folder
        self._services = read_config(**variables)["services"]
        network, hosts = (
            f"127.{random.randrange(1, 250)}.{random.randrange(250)}",
            itertools.count(2),
        )
        self._addresses = (f"{network}.{host}" for host in hosts)
        # Other services find these by name, so their addresses are known before they start.
        self.first_address = {name: next(self._addresses) for name in self._services}
        self.containers = []
        self.most_running = Counter()
        self._stats = f"{self.first_address['proxy']}:9999"
        self.api = Api(f"http://{self.first_address['proxy']}:8080", "k1")
        self._dns = DNSServer(self, "127.0.0.1", 0, logger=DNSLogger(logf=lambda line: None))
        self._dns.start_thread()

    def close(self):
        self._dns.stop()

    def resolve(self, request, handler):
        reply = request.reply()
        running = [c for c in self.of(str(request.q.qname).rstrip(".")) if c.is_running]
        if not running:
            reply.header.rcode = RCODE.NXDOMAIN
        for container in running if request.q.qtype == QTYPE.A else []:
            reply.add_answer(RR(request.q.qname, rdata=A(container.address), ttl=600))
        return reply

    def of(self, name):
        return [container for container in self.containers if container.name == name]

    def unstarted(self, name):
        return Container(name, self._services[name], self.first_address[name])

    def _localised(self, text, container):
        # The checkout stays where it is, even under /tmp.
        paths = {str(ROOT): ROOT, "/tmp": self._folder / container.address}
        for volume in container.service.get("volumes", []):
            source = Path(volume["source"])
            paths[volume["target"]] = source if volume["type"] == "bind" else self._folder / source
        for path in paths.values():
            path.mkdir(exist_ok=True)
        mounted = "|".join(map(re.escape, paths))
        text = re.sub(rf"(^|[= ])({mounted})\b", lambda m: f"{m[1]}{paths[m[2]]}", text)
        text = re.sub(r"(?<=://)[a-z]+(?=:\d)", lambda m: self.first_address[m[0]], text)
        return text.replace("0.0.0.0", container.address).replace("$$", "$")

    def _start(self, container):
        service = container.service
        words = [*(service.get("entrypoint") or []), *(service.get("command") or [])]
        words = [self._localised(word, container) for word in words]
        program = PROGRAMS.get(service["image"].partition(":")[0])
        start = self._processes.start
        if service.get("entrypoint"):
            words[0] = sys.executable if words[0] == "python" else words[0]
        elif program:
            words.insert(0, tool(program))
        else:
            start = self._processes.bellpull
        if container.name == "jaeger":  # outside a container, its other ports must not be opened
            unset = [flag for flag in OTHER_PORTS if f"--{flag}=" not in str(words)]
            words += [f"--{flag}=127.0.0.1:{free_port()}" for flag in unset]
        if container.name == "proxy":  # its addresses are in its file
            config, dns = Path(words[-1]), "{}:{}".format(*self._dns.server.server_address)
            text = config.read_text().replace("0.0.0.0", container.address)
            text = text.replace("global\n", f"global\n    stats socket {self._stats}\n", 1)
            config.write_text(text.replace(DOCKER_DNS, dns))
        variables = image_environment() | service.get("environment", {})
        env = {key: self._localised(value, container) for key, value in variables.items() if value}
        container.process = start(*words, env=env)

    def scale(self, name, count):
        """Adds containers with the variables as they are now, and leaves the others alone."""
        service = read_config(**self.variables)["services"][name]
        for _ in range(count - len(self.of(name))):
            address = next(self._addresses) if name in REPLICATED else self.first_address[name]
            self._start(container := Container(name, service, address))
            self.containers.append(container)
        if name in REPLICATED:
            self.most_running[name] = max(self.most_running[name], count)

    def up(self, **counts):
        """Those that are counted or need no profile, each after those that it depends on."""
        names = [
            name for name, s in self._services.items() if "profiles" not in s or name in counts
        ]
        for name in names:
            self._up(name, counts)
        for name in set(names) - {"prepare"}:
            self.wait_until_healthy(name)

    def _up(self, name, counts):
        if self.of(name):
            return
        for needed, how in self._services[name].get("depends_on", {}).items():
            self._up(needed, counts)
            if how["condition"] == "service_healthy":
                self.wait_until_healthy(needed)
            elif how["condition"] == "service_completed_successfully":
                assert self.of(needed)[0].process.popen.wait(60) == 0
        self.scale(name, counts.get(name, 1))

    def restart_the_dead(self):
        for container in self.containers:
            if container.name in REPLICATED and not container.is_running:
                container.process.start()
        self.wait_until_serving()

    def wait_until_serving(self):
        containers = self.of("engine") + self.of("engine-split")
        engines = {c.process.says(r"(engine-\w+) is ready")[1] for c in containers}
        for gateway in self.of("gateway"):
            api = Api(gateway.process.ready(), "k1")
            wait_for(lambda a=api: {s["engine"] for s in a.get("/slots")} == engines, "engines")
            wait_for(lambda a=api: is_healthy(a.url), "health")
        self.wait_for_gateways(len(self.of("gateway")))

    def stop(self, containers):
        for container in containers:
            container.process.signal(signal.SIGTERM)
        for container in containers:
            container.process.popen.wait(300)

    def passes_check(self, container):
        _, *words = container.service["healthcheck"]["test"]
        words = [self._localised(word, container) for word in words]
        passes = subprocess.run(words, capture_output=True).returncode == 0
        container.was_healthy |= passes
        return passes

    def wait_until_healthy(self, name):
        for container in self.of(name):
            wait_for(lambda c=container: self.passes_check(c), f"{name} to be healthy")

    def wait_for_gateways(self, count, backend="ready"):
        """Until the proxy has that many in a rotation."""

        def look():
            with socket.create_connection(self._stats.split(":")) as proxy:
                proxy.sendall(b"show stat\n")
                rows = [row for row in csv.DictReader(proxy.makefile()) if row["type"] == "1"]
            return next(int(row["act"]) for row in rows if row["# pxname"] == backend) == count

        wait_for(look, f"{count} gateways in the rotation")


@contextlib.contextmanager
def deployed(folder, model, **counts):
    """The fleet under its defaults, with two keys and a model from the host."""
    variables = {
        "BELLPULL_MODEL_FOLDER": str(model.parent),
        "BELLPULL_MODEL": f"/host/{model.name}",
        "BELLPULL_API_KEY": "k1,k2",
        "OTEL_TRACES_EXPORTER": "zipkin",  # see testing/jaeger.py
    }
    with (
        Processes(folder) as processes,
        contextlib.closing(Deployment(processes, **variables)) as deployment,
    ):
        deployment.up(**counts)
        deployment.wait_until_serving()
        yield deployment
