import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from testing.processes import BELLPULL, Processes


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("parrot")) as processes:
        yield processes.parrot().ready()


@pytest.fixture
def run():
    def bellpull(*arguments, stdin=b""):
        env = {name: value for name, value in os.environ.items() if "BELLPULL" not in name}
        done = subprocess.run(
            [*BELLPULL, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            env=env,
            check=False,
        )
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return bellpull


@pytest.fixture
def foreign():
    """Another make of server: it answers every POST with its `events`, and keeps the `bodies`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.answer(json.dumps({"data": [{"id": name} for name in server.models]}))

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.answer("".join(f": hi\r\ndata:{json.dumps(e)}\r\n\r\n" for e in server.events))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.events, server.bodies = ["other"], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
