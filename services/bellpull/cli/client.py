"""Talks to a running server, for the commands that are its clients."""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from bellpull.cli.terminal import harmless
from bellpull.errors import SetupError

Json = dict[str, Any]

ANSWER_S = 30.0
# Not every server sends something while it queues a request or reads a long prompt.
STREAM_SILENCE_S = 600.0
MOST_LINE_BYTES = 16 << 20


def _message_in(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    message = error.get("message", error) if isinstance(error, dict) else error
    return harmless(str(message)[:500])


class ApiClient:
    def __init__(self, url: str, key: str | None, silence_s: float = STREAM_SILENCE_S) -> None:
        url = url.strip() if "://" in url else f"http://{url.strip()}"
        if not re.match(r"(?i)https?://[^/]", url):
            raise SetupError(f"{url!r} is not an HTTP address; give one like http://127.0.0.1:8080")
        if key and not (key.isascii() and key.isprintable()):
            raise SetupError("--api-key may hold only printable ASCII; check how it was pasted")
        # People give the server, the SDK's base URL, or the whole address of a route.
        self.base = re.sub(r"(/v1)?(/chat/completions|/completions|/models)?/*$", "", url, count=1)
        self._key, self._silence_s = key, silence_s

    @contextmanager
    def _open(self, path: str, body: Json | None, timeout_s: float) -> Iterator[HTTPResponse]:
        """Turns a failure to connect, or to read and parse the answer, into a SetupError."""
        data = None if body is None else json.dumps(body).encode()
        try:
            request = Request(self.base + path, data, {"Content-Type": "application/json"})
            if self._key:  # a redirect may lead to another host
                request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            with urlopen(request, timeout=timeout_s) as response:
                yield response
        except HTTPError as error:
            raise SetupError(self._refusal(path, error)) from None
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            reason = harmless(str(getattr(error, "reason", error))[:200])
            raise SetupError(
                f"cannot read {self.base}{path}: {reason}; is a server running there?"
            ) from None

    def _refusal(self, path: str, error: HTTPError) -> str:
        with error:
            try:
                reason = _message_in(json.loads(error.read(1 << 16)))
            except (OSError, HTTPException, ValueError):
                reason = "is this the right URL?"
        if error.code == 401:
            reason = "check --api-key" if self._key else "give --api-key"
        return f"{self.base}{path} answered {error.code}: {reason}"

    def listing(self, path: str, name: str) -> list[Json]:
        """The list that GET `path` has under `name`."""
        with self._open(path, None, ANSWER_S) as response:
            return [dict(entry) for entry in json.load(response)[name]]

    def get(self, path: str, query: Json, needed: str) -> Json:
        """What GET `path` gives, if that has the field `needed`."""
        given = urlencode({name: value for name, value in query.items() if value is not None})
        with self._open(f"{path}?{given}", None, ANSWER_S) as response:
            if needed not in (answer := dict(json.load(response))):
                raise SetupError(f"{self.base} is not a Bellpull of this version; use its own")
            return answer

    def only_model(self) -> str:
        models = self.listing("/v1/models", "data")
        names = [str(m.get("id")) for m in models if m.get("task") in (None, "generate")]
        if models and not names:
            raise SetupError(f"{self.base} serves no model that generates text")
        if not names:
            raise SetupError(f"{self.base} serves no model yet; try again when it has loaded one")
        if len(names) > 1:
            choices = harmless(", ".join(names[:20]))
            raise SetupError(f"{self.base} serves several models; give --model, one of {choices}")
        return names[0]

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """The events of a reply. A refusal, an error event and an early end raise SetupError."""
        body = {"stream": True, "stream_options": {"include_usage": True}, **body}
        body = {name: value for name, value in body.items() if value is not None}
        has_finished = False  # some servers send no [DONE]
        with self._open(path, body, self._silence_s) as response:
            while line := response.readline(MOST_LINE_BYTES):
                field, _, data = line.strip().partition(b":")
                if field != b"data" or not data:
                    continue
                if data.strip() == b"[DONE]":
                    return
                event = dict(json.loads(data))
                if event.get("error"):
                    raise SetupError(f"the reply broke off: {_message_in(event)}")
                has_finished |= bool(choice_in(event).get("finish_reason"))
                yield event
        if not has_finished:
            raise SetupError(f"the stream from {self.base}{path} ended before the reply did")


def choice_in(event: Json) -> Json:
    return dict((event.get("choices") or [{}])[0])
