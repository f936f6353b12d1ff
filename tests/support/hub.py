"""A Hugging Face hub on loopback, which counts the bytes that it sends of each file."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/repo"


class Hub(ThreadingHTTPServer):
    """It has one repository, whose `files` are bytes by path."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {}
        self.sent = Counter()
        self.honours_ranges = True
        self.is_gated = False
        self.env = {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_folder(self, folder):
        self.files |= {path.name: path.read_bytes() for path in folder.iterdir()}

    @property
    def commit(self):
        return _hash(repr([(name, _hash(data)) for name, data in self.files.items()]).encode())

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _hash(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a reader of headers hangs up early
                self.wfile.write(body)

    def send_file(self, name):
        hub, status = self.server, 200
        data = hub.files[name]
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{_hash(data)}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and hub.honours_ranges:
            first, last = int(asked[1]), min(int(asked[2]), len(data) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            status, data = 206, data[first : last + 1]
        if self.command == "GET":
            hub.sent[name] += len(data)
        self.answer(status, data, headers)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        file = re.fullmatch(rf"/{REPO}/resolve/\w+/(.+)", path)
        if path.startswith(f"/api/models/{REPO}/tree/"):
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
                for name, data in hub.files.items()
            ]
            self.answer(200, json.dumps(listed).encode())
        elif path.startswith(f"/api/models/{REPO}"):
            siblings = [{"rfilename": name} for name in hub.files]
            info = {"id": REPO, "sha": hub.commit, "siblings": siblings}
            self.answer(200, json.dumps(info).encode())
        elif hub.is_gated:
            self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        elif file and file[1] in hub.files:
            self.send_file(file[1])
        else:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET  # noqa: N815
