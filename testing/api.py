"""A thin HTTP client that shows the bytes as they are; the SDK would hide faults."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from prometheus_client.parser import text_string_to_metric_families

from testing.processes import PLAIN_HTTP, wait_for

C, H = "/v1/completions", "/v1/chat/completions"


def pears(count):
    return " pear" * count


def user(text):
    return [{"role": "user", "content": text}]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def together(calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def text_of(events, index=0):
    choices = [c for event in events for c in event.get("choices", []) if c["index"] == index]
    return "".join(c["text"] if "text" in c else c["delta"].get("content", "") for c in choices)


def send_raw(api, path=C, **body):
    """A request whose reply nobody reads."""
    request = api.http.build_request("POST", path, json=body)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection = socket.create_connection((request.url.host, request.url.port))
    connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.content)
    return connection


class Api:
    def __init__(self, url, key=None):
        self.url = url
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, timeout=240, headers=headers, **PLAIN_HTTP)

    def post(self, path, **body):
        return self.http.post(path, json={"temperature": 0, **body})

    def ask(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def text(self, prompt, **body):
        return self.ask(C, prompt=prompt, **body)["choices"][0]["text"]

    def chat(self, messages, **body):
        return self.ask(H, messages=messages, **body)["choices"][0]["message"]["content"]

    def stream(self, path, **body):
        return Stream(self, path, {"temperature": 0, "stream": True, **body})

    def events(self, path, **body):
        return self.stream(path, **body).finish()

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def busy_slots(self):
        return [slot for slot in self.get("/slots") if slot["is_processing"]]

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"there is no metric {name}"
        return samples

    def metric(self, name, **labels):
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())

    def look_up(self, name):
        """The one request with this id or trace id, once it has ended."""

        def look():
            found = self.get(f"/requests?id={name}")["requests"]
            return found and found[0]["state"] == "ended" and found

        (request,) = wait_for(look, f"the end of {name}")
        return request

    def states(self, kind):
        return [s["state"] for s in self.get("/services")["services"] if s["kind"] == kind]

    def lost_ms(self, trace_id):
        """By (cause, stage), over all of a request's stalls."""
        lost = {}
        for stall in self.get("/stalls")["stalls"]:
            for loss in stall["losses"] if stall["trace_id"] == trace_id else []:
                key = (loss["cause"], loss["stage"])
                lost[key] = lost.get(key, 0) + loss["lost_ms"]
        return lost


class Stream:
    """Read on a thread of its own, so that a test can act in the middle of it."""

    def __init__(self, api, path, body):
        self.events, self.times, self.is_complete = [], [], False
        self._leave = False
        self._response = api.http.send(api.http.build_request("POST", path, json=body), stream=True)
        assert self._response.status_code == 200, self._response.read()
        self.trace_id = self._response.headers["x-trace-id"]
        self.request_id = self._response.headers["x-request-id"]
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        try:
            for line in self._response.iter_lines():
                if line == "data: [DONE]":
                    self.is_complete = True
                elif line.startswith("data: "):
                    self.times.append(time.monotonic())
                    self.events.append(strict_json(line[6:]))
                if self._leave:
                    break
        except httpx.TransportError:
            pass  # `finish` fails on it
        finally:
            self._response.close()

    def wait_for_events(self, count):
        wanted = len(self.events) + count
        wait_for(lambda: len(self.events) >= wanted or not self._thread.is_alive(), "events", 180)
        assert self._thread.is_alive(), "the stream ended too soon for this test"
        return self

    def end(self):
        self._thread.join(240)
        assert not self._thread.is_alive()
        return self.events

    def finish(self):
        self.end()
        assert self.is_complete, self.events[-1:]
        return self.events

    def leave(self):
        self._leave = True
        self.end()
