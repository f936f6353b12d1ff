"""Every failed request leaves one line, and no line has a prompt or a key."""

import logging
import re

import pytest

from testing.api import Api, C, H, user
from testing.processes import wait_for
from tests.support.stack import stack

SECRET, KEY = "zq7secret", "hunter2"
LINE = re.compile(
    r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} WARNING .* failed: status=(\d+) key='(\w+)' "
    r"cause=(.+) request=(\S+) trace=([0-9a-f]{32})$",
    re.MULTILINE,
)
FAILURES = [
    (C, {"prompt": SECRET, "temperature": SECRET}, 400, "in temperature"),
    (C, {"prompt": SECRET * 2000}, 400, "shorten it"),
    (C, {"prompt": "a", "regex": f"({SECRET}"}, 400, "invalid_grammar in regex"),
    (C, {"prompt": "a", "documents": [SECRET]}, 400, "unsupported_parameter in documents"),
    (C, {"prompt": "a", "use_beam_search": True}, 400, "in use_beam_search"),
    (H, {"messages": user([{"type": SECRET}])}, 400, "in messages"),
    (H, {"messages": user(SECRET)}, 400, "chat template failed"),
    ("/v1/messages/count_tokens", {"messages": SECRET}, 400, "in messages"),
    ("/detokenize", {"tokens": [SECRET]}, 400, "in tokens"),
    (f"/{SECRET}?key={KEY}", {}, 404, "no such route"),
]


def test_each_failure_has_one_line_with_the_ids_that_its_client_got(processes, tiny, tmp_path):
    (keys := tmp_path / "keys").write_text(f"{KEY} name=ann")
    (template := tmp_path / "template").write_text("{{ raise_exception(messages[0].content) }}")
    flags = ("--api-key-file", keys, "--chat-template-file", template, "--log-level", "debug")
    server = processes.bellpull("serve", "-m", tiny, *flags)
    api = Api(server.ready(), KEY)
    answers = [(api.post(path, **body), "ann", *expected) for path, body, *expected in FAILURES]
    answers += [
        (api.http.post(C, content=f'{{"{SECRET}'), "ann", 400, "not valid JSON"),
        (Api(api.url, KEY + SECRET).post(C), "none", 401, "missing or wrong"),
        (api.http.get("/", headers={"origin": SECRET}), "none", 403, "origin_not_allowed"),
    ]
    api.text(SECRET, max_tokens=1)
    stream = api.stream(C, prompt=SECRET, ignore_eos=True, n=64, logprobs=0)
    stream.leave()
    wait_for(lambda: stream.trace_id in server.log, "the line of the stream that was left")
    lines = {request: rest for *rest, request, _ in LINE.findall(server.log)}
    assert len(lines) == server.log.count("failed: status") == len(answers) + 1
    for response, name, status, cause in answers:
        request, trace = response.headers["x-request-id"], response.headers["x-trace-id"]
        assert response.status_code == status
        assert lines[request][:2] == [str(status), name]
        assert cause in lines[request][2]
        assert server.log.count(request) == server.log.count(f"{request} trace={trace}") == 1
    assert list(lines.values())[-1][0] == "499"
    assert SECRET not in server.log
    assert KEY not in server.log


@pytest.mark.parametrize("path", [C, "/tokenize"])
async def test_a_crash_is_logged_without_what_it_quotes(tiny, path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "bellpull")
    async with stack(tiny) as client:
        monkeypatch.setattr(
            "bellpull.gateway.text.tokenizer.encode_in_chunks", lambda _, text: int(text)
        )
        response = await client.post(path, json={"prompt": SECRET})
    assert response.status_code == 500
    assert f"a ValueError was raised' request={response.headers['x-request-id']}" in caplog.text
    assert "in chunks" in caplog.text
    assert SECRET not in caplog.text
