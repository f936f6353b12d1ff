"""`bellpull stalls` and its routes, on a server whose two keys have each had a stall."""

import json

import pytest
from typer.testing import CliRunner

from bellpull.cli.main import app
from bellpull.cli.stalls import parse_seconds, print_stalls, split_words
from bellpull.errors import SetupError
from bellpull.gateway.observability.advice import ADVICE
from bellpull.telemetry.stalls import Cause
from testing.api import Api, C
from testing.processes import Processes, wait_for

REQUEST, TRACE = "cmpl-5b0e7c41d2a98f3366c1e0ab", "0c5f1e9a7b3d48c2a6e4d0917f82b3c5"
CLEAR = "\x1b[2J"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Ann's stream is held up by Bob's prompt, and Bob's next request waits for his one slot."""
    folder = tmp_path_factory.mktemp("command")
    (keys := folder / "keys").write_text("a name=ann\nb name=bob sequences=1\n")
    with Processes(folder) as started:
        on_nats = ("--nats", started.nats().address)
        started.paced(*on_nats, "--window-ms", 10)
        started.bellpull("allocator", *on_nats)
        flags = ("--api-key-file", keys, "--admin-key", "root", "--jaeger-url", ":16686")
        started.url = started.bellpull("gateway", *on_nats, *flags).ready()
        ann, bob = Api(started.url, "a"), Api(started.url, "b")
        started.slowed = ann.stream(C, prompt="w1", max_tokens=8000).wait_for_events(5)
        long = bob.stream(C, prompt=[7] * 600, max_tokens=1)
        started.queued = bob.post(C, prompt="w1", max_tokens=1).headers
        long.finish()
        started.slowed.wait_for_events(5).leave()
        started.calm = ann.post(C, prompt="w1", max_tokens=0).headers
        wait_for(lambda: not ann.look_up(started.slowed.request_id)["not_known"], "its account")
        yield started


def stalls(server, *words, key="root", code=0):
    result = CliRunner().invoke(app, ["stalls", server.url, *words, "--api-key", key])
    assert result.exit_code == code, result.exception
    return result.stdout


def test_an_id_gives_the_request_with_its_causes_and_what_to_change(server):
    printed = stalls(server, server.slowed.request_id)
    assert printed == stalls(server, "x-trace-id:", server.slowed.trace_id.upper())
    facts = dict(line.split(maxsplit=1) for line in printed.partition("\n\n")[0].splitlines())
    assert (facts["Key"], facts["Model"], facts["Status"][:3]) == ("ann", "paced", "499")
    assert facts["Trace"] == f"http://127.0.0.1:16686/trace/{server.slowed.trace_id}"
    assert ", slot 0, " in facts["Ran"]
    assert all(phase in facts["Time"] for phase in ("queue", "prompt", "decoding"))
    (row,) = (line for line in printed.splitlines() if "--window-tokens" in line)
    assert "another_prompt" in row


def test_no_stall_and_not_known_are_told_apart(server):
    assert "It had no stall." in stalls(server, server.calm["x-request-id"])
    printed = stalls(server, REQUEST, code=1)
    assert f"{REQUEST} is not known. The log has the requests since 20" in printed
    assert "no stall" not in printed


def test_another_keys_request_is_not_known_and_it_is_said_why_it_may_not_be(server):
    for name in (server.slowed.request_id, server.slowed.trace_id):
        assert "only to an admin key" in stalls(server, name, key="b", code=1)
    assert "ann" not in Api(server.url, "b").http.get("/stalls").text
    assert "pid" not in Api(server.url, "b").http.get("/services").text


@pytest.mark.parametrize(
    ("key", "path", "status"), [("a", C, 400), ("wrong", C, 401), ("a", "/x", 404)]
)
def test_a_refused_request_is_found_without_its_text(server, key, path, status):
    refused = Api(server.url, key).post(path, prompt="w1", temperature="secret")
    found = Api(server.url, "root").look_up(refused.headers["x-request-id"])
    assert (found["status"], found["trace_id"]) == (status, refused.headers["x-trace-id"])
    assert found["error"]
    assert "secret" not in str(found)


def test_stalls_are_filtered_and_summed(server):
    def listed(*flags):
        return json.loads(stalls(server, "--json", "--limit", "9999", *flags))

    every = listed()
    assert {stall["key"] for stall in every} == {"ann", "bob"}
    assert listed("--key", "ann") == [stall for stall in every if stall["key"] == "ann"]
    queued = listed("--cause", " No_Free_Slot")
    assert server.queued["x-request-id"] in [stall["request"] for stall in queued]
    assert {stall["key"] for stall in queued} == {"bob"}
    assert listed("--model", "paced", "--since", "1h") == every
    assert listed("--engine", "engine-0") == listed("--model", "x") == listed("--since", "0") == []
    sums = {}
    for loss in (loss for stall in every for loss in stall["losses"]):
        sums[loss["cause"]] = sums.get(loss["cause"], 0) + loss["lost_ms"]
    by_cause = listed("--by-cause", "--limit", "1")
    assert {total["cause"]: total["lost_ms"] for total in by_cause} == pytest.approx(sums, abs=1)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/stalls?cause=slow", "give one of"),
        ("/stalls?limit=-1", "whole number"),
        ("/stalls?seconds=1e99", "whole number"),
        ("/requests", "has no id in it"),
        (f"/requests?id={TRACE[:7]}", "32 digits"),
    ],
)
def test_a_bad_question_is_told_what_to_give(server, path, said):
    refused = Api(server.url, "root").http.get(path)
    assert (refused.status_code, said in refused.text) == (400, True)


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ([], (None, None)),
        (["gpu-box"], ("gpu-box", None)),
        ([f"http://{TRACE}-1.elb.example"], (f"http://{TRACE}-1.elb.example", None)),
        ([f"{TRACE}.example:80", REQUEST], (f"{TRACE}.example:80", REQUEST)),
        ([REQUEST], (None, REQUEST)),
        ([TRACE, "gpu-box:8080"], ("gpu-box:8080", TRACE)),
        (["gpu-box", REQUEST], ("gpu-box", REQUEST)),
        (
            ["https://llm.example/v1", f"http://jaeger/trace/{TRACE}"],
            ("https://llm.example/v1", TRACE),
        ),
        (["x-request-id:", REQUEST], (None, REQUEST)),
        (["2026-12-30T09:14:07+0000", "failed:", f"request={REQUEST}"], (None, REQUEST)),
    ],
)
def test_the_server_and_the_id_come_in_either_order(words, found):
    assert split_words(words) == found


@pytest.mark.parametrize("words", [[REQUEST[:-1]], [TRACE[:16]], ["gpu-box", "0c5f1e9"]])
def test_a_part_of_an_id_is_not_taken_for_a_server(words):
    with pytest.raises(SetupError, match="no whole id"):
        split_words(words)


def test_a_time_back_is_read_as_people_type_it():
    typed = ("90", "90s", " 1.5 min", "1,5m", "10 Minutes", "2h", "7d")
    assert [parse_seconds(text) for text in typed] == [90, 90, 90, 90, 600, 7200, 86400]
    with pytest.raises(SetupError, match="such as 90s"):
        parse_seconds("yesterday")


@pytest.mark.parametrize("columns", ["40", "200"])
def test_the_table_hides_no_cause_cuts_nothing_and_obeys_no_control(capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    shares = [("starved_cpu", 1, 945), ("another_prompt", None, 50), ("bus", None, 5)]
    losses = [{"cause": cause, "stage": stage, "lost_ms": ms} for cause, stage, ms in shares]
    stall = {"started": "2026-01-01T12:00:00", "lost_ms": 1000, "ongoing": True, "losses": losses}
    stall |= {"engine": "engine-1", "key": CLEAR, "request": REQUEST, "trace_id": TRACE}
    print_stalls({"stalls": [stall], "by_cause": [], "known_since": "2026-01-01", "not_known": []})
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:4]]
    assert rows == [
        rf"2026-01-01 12:00:00 1000 ms starved_cpu, stage 1 (94%) engine-1 \x1b[2J {REQUEST}",
        f"ongoing another_prompt (5%) {TRACE}",
        "bus (<1%)",
    ]


def test_every_cause_has_advice():
    assert set(ADVICE) == set(Cause)
