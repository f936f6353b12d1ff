"""A `docker` command for scripts/rollout, which acts on a Deployment's processes.

It knows only the calls that the script makes, and a container's id is its address.
"""

import functools
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from testing.processes import ROOT, tool

STATE = "{{.State.Status}} {{.RestartCount}} {{.State.Health.Status}}"


@functools.cache
def _check_flags(*words):
    """The real Compose must know them."""
    subprocess.run([tool("docker-compose"), *words, "--help"], check=True, capture_output=True)


def _answer(deployment, words):
    by_id = {container.address: container for container in deployment.containers}
    if words[0] == "compose":
        _check_flags(*words[1:])
    match words:
        case ["compose", "build", "prepare"]:
            return []
        case ["compose", "ps", "--all", "--quiet", name]:
            return [container.address for container in deployment.of(name)]
        case ["compose", "up", "--detach", "--no-deps", "--no-recreate", "--scale", scale, name]:
            deployment.scale(name, int(scale.removeprefix(f"{name}=")))
            return []
        case ["inspect", "--format", template, id_] if template == STATE:
            if not (container := by_id[id_]).is_running:
                return ["restarting 1 unhealthy"]
            is_healthy = container.was_healthy or deployment.passes_check(container)
            return [f"running 0 {'healthy' if is_healthy else 'starting'}"]
        case ["logs", "--tail", count, id_]:
            return by_id[id_].process.log.splitlines()[-int(count) :]
        case ["stop", *ids]:
            deployment.stop([by_id[id_] for id_ in ids])
            return ids
        case ["rm", *ids] if not any(by_id[id_].is_running for id_ in ids):
            deployment.containers = [c for c in deployment.containers if c.address not in ids]
            return ids
    raise AssertionError(f"docker cannot {words}")


def rollout(deployment, folder, *services):
    """Runs the script to its end."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            words = self.rfile.read(int(self.headers["content-length"])).decode().splitlines()
            lines = _answer(deployment, words)
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"{line}\n" for line in lines).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        curl = f"curl -sS --data-binary @- http://127.0.0.1:{server.server_port}"
        (folder / "docker").write_text(f"#!/bin/sh\nprintf '%s\\n' \"$@\" | {curl}\n")
        (folder / "docker").chmod(0o755)
        env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        command = [ROOT / "scripts/rollout", *services]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        server.shutdown()
    return done
