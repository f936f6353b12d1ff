"""Runs the compose file's services as processes, with its commands and its environment.

Each container becomes a loopback address of its own, and each mount a folder. Traefik finds the
gateways through its real Docker provider, which is given a stand-in for Docker's API.
"""

import itertools
import json
import os
import random
import re
import socketserver
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.support.jaeger import OTHER_PORTS
from tests.support.processes import BELLPULL, ROOT, free_port, tool, wait_for

PROGRAMS = {
    "nats": "nats-server",
    "jaegertracing/all-in-one": "jaeger-all-in-one",
    "traefik": "traefik",
}
DOCKER_SOCKET = "/var/run/docker.sock"


def read_config(**variables):
    """As docker-compose itself resolves it, with every profile."""
    command = [
        tool("docker-compose"),
        "--env-file",
        os.devnull,
        "--profile",
        "*",
        "config",
        "--format",
        "json",
    ]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


class DockerApi(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, containers):
        closed = self.closed = threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                route = re.sub(r"^/v[\d.]+|\?.*", "", self.path)
                answers = {f"/containers/{c['Id']}/json": c for c in containers}
                answers["/containers/json"] = [{"Id": c["Id"]} for c in containers]
                self.send_response(200)
                self.send_header("Api-Version", "1.44")
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                if route == "/events":
                    closed.wait()
                elif self.command == "GET":
                    self.wfile.write(json.dumps(answers.get(route, {})).encode())

            do_HEAD = do_GET  # noqa: N815

            def log_message(self, *arguments):
                pass

        super().__init__(str(path), Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class Deployment:
    def __init__(self, processes, config, scale):
        self._processes, self._config = processes, config
        self._folder = processes.folder
        network, hosts = random.randrange(1, 250), itertools.count(2)
        self.addresses = {
            name: [f"127.0.{network}.{next(hosts)}" for _ in range(scale.get(name, 1))]
            for name in config["services"]
        }
        self.running = {}
        containers = [
            self._container(name, a) for name, all_ in self.addresses.items() for a in all_
        ]
        self.docker = DockerApi(self._folder / "docker.sock", containers)

    def _container(self, name, address):
        labels = {
            "com.docker.compose.project": self._config["name"],
            "com.docker.compose.service": name,
        }
        return {
            "Id": address,
            "Name": f"/{name}-{address}",
            "State": {"Status": "running", "Running": True},
            "Config": {"Labels": labels | self._config["services"][name].get("labels", {})},
            "HostConfig": {"NetworkMode": "default"},
            "NetworkSettings": {"Networks": {"default": {"IPAddress": address}}},
        }

    def localised(self, text, name, address):
        paths = {"/tmp": self._folder / address}
        for volume in self._config["services"][name].get("volumes", []):
            is_folder_here = volume["type"] == "bind" and volume["source"] != DOCKER_SOCKET
            source = Path(volume["source"])
            paths[volume["target"]] = source if is_folder_here else self._folder / source.name
        for path in paths.values():
            if path.suffix != ".sock":
                path.mkdir(exist_ok=True)
        mounted = "|".join(map(re.escape, paths))
        text = re.sub(rf"(^|[= ]|unix://)({mounted})\b", lambda m: f"{m[1]}{paths[m[2]]}", text)
        text = re.sub(r"(?<=://)\w+(?=:\d)", lambda m: self.addresses[m[0]][0], text)
        assert DOCKER_SOCKET not in text
        return text.replace("0.0.0.0", address).replace("$$", "$")

    def _start(self, name, address):
        service = self._config["services"][name]
        words = [*(service.get("entrypoint") or []), *(service.get("command") or [])]
        words = [self.localised(word, name, address) for word in words]
        if service.get("entrypoint"):
            words[0] = sys.executable if words[0] == "python" else words[0]
        else:
            program = PROGRAMS.get(service.get("image", "").partition(":")[0])
            words = [*([tool(program)] if program else BELLPULL), *words]
        if name == "jaeger":  # outside a container, its other ports must not be opened to all
            unset = [flag for flag in OTHER_PORTS if flag not in str(words)]
            words += [f"--{flag}=127.0.0.1:{free_port()}" for flag in unset]
        variables = service.get("environment", {}).items()
        env = {key: self.localised(value, name, address) for key, value in variables if value}
        return self._processes.start(*words, env=env)

    def is_healthy(self, name, address):
        _, *words = self._config["services"][name]["healthcheck"]["test"]
        words = [self.localised(word, name, address) for word in words]
        return subprocess.run(words, capture_output=True).returncode == 0

    def up(self, name):
        service = self._config["services"][name]
        for needed, how in service.get("depends_on", {}).items():
            self.up(needed)
            if how["condition"] == "service_healthy":
                self.wait_until_healthy(needed)
            elif how["condition"] == "service_completed_successfully":
                assert self.running[needed][0].popen.wait(60) == 0
        if name not in self.running:
            self.running[name] = [self._start(name, address) for address in self.addresses[name]]

    def wait_until_healthy(self, name):
        for address in self.addresses[name]:
            wait_for(lambda a=address: self.is_healthy(name, a), f"{name} to be healthy")
