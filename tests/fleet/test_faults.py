"""Real processes, the real model and a cluster of three NATS servers, with things killed."""

import re
import signal
import subprocess
from functools import partial

import pytest

from testing.api import Api, C, H, text_of, together, user
from testing.fleet import Fleet
from testing.processes import Processes, is_healthy, wait_for

STORY = {"messages": user("Tell a story."), "temperature": 0.9, "seed": 3, "repeat_penalty": 1.1}
STORY |= {"frequency_penalty": 0.2, "max_tokens": 120, "ignore_eos": True, "n": 2}


@pytest.fixture(scope="module")
def expected(smol_gguf, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("undisturbed")) as started:
        reply = Api(started.stack("memory", ("-m", smol_gguf))).ask(H, **STORY)
    return [choice["message"]["content"] for choice in reply["choices"]]


@pytest.fixture
def fleet(processes, smol_gguf):
    return Fleet(processes, smol_gguf)


def story(api):
    return api.stream(H, **STORY, stream_options={"include_usage": True})


def assert_whole(stream, expected):
    events = stream.finish()
    assert [text_of(events, index) for index in range(2)] == expected
    assert events[-1]["usage"]["completion_tokens"] == 240


def test_a_killed_engines_streams_go_on_with_the_same_text(fleet, expected):
    fleet.add_engine("--layer-split", 10)
    stream = story(fleet.api).wait_for_events(20)
    fleet.busy_engine().kill()
    assert_whole(stream, expected)
    assert fleet.api.metric("bellpull_recoveries_total") >= 2
    assert {("engine_down", None), ("recovery", None)} <= set(fleet.api.lost_ms(stream.trace_id))


def test_a_change_of_fingerprint_is_reported(fleet):
    stream = fleet.api.stream(H, **STORY | {"max_tokens": 60}).wait_for_events(10)
    fleet.engines[0].signal(signal.SIGSTOP)
    fleet.add_engine("--kernels", "portable")
    assert re.fullmatch(r".*\+.*-portable-.*", stream.finish()[-1]["system_fingerprint"])
    assert "other arithmetic" in fleet.gateway.log


@pytest.mark.parametrize("victims", ["one broker", "all brokers", "allocator"])
def test_running_and_queued_requests_survive_a_restart(fleet, expected, victims):
    streams = [story(fleet.api) for _ in range(3)]  # one more than there are slots for
    streams[0].wait_for_events(10)
    chosen = {"one broker": [fleet.broker_of(fleet.engines[0])], "all brokers": fleet.brokers}
    for process in (restarted := chosen.get(victims, [fleet.allocator])):
        process.kill()
    for process in restarted:
        process.start()
    for stream in streams:
        assert_whole(stream, expected)


def test_a_dead_gateways_slots_are_freed(fleet):
    doomed = fleet.add_gateway()
    stream = Api(doomed.url).stream(C, prompt="a", ignore_eos=True, n=4).wait_for_events(8)
    doomed.kill()
    wait_for(lambda: not fleet.api.busy_slots(), "free slots")
    assert fleet.api.metric("bellpull_generated_tokens_total") < 4 * 2000
    assert stream.end()
    assert not stream.is_complete


def test_a_frozen_gateway_holds_up_nobody_and_then_catches_up(fleet, expected):
    frozen = fleet.add_gateway()
    streams = [story(Api(frozen.url)) for _ in range(2)]  # every slot
    streams[1].wait_for_events(10)
    frozen.signal(signal.SIGSTOP)
    assert_whole(story(fleet.api), expected)
    frozen.signal(signal.SIGCONT)
    for stream in streams:
        assert_whole(stream, expected)


@pytest.mark.parametrize("then_kill", [False, True])
def test_sigterm_drains_an_engine(fleet, expected, then_kill):
    fleet.add_engine()
    stream = story(fleet.api).wait_for_events(10)
    leaving = fleet.busy_engine()
    leaving.signal(signal.SIGTERM)
    stream.wait_for_events(5)
    later = story(fleet.api).wait_for_events(2)
    assert len({slot["engine"] for slot in fleet.api.busy_slots()}) == 2
    if then_kill:
        leaving.kill()
    assert_whole(stream, expected)
    assert_whole(later, expected)
    assert leaving.popen.wait(60) == (-signal.SIGKILL if then_kill else 0)
    assert (fleet.api.metric("bellpull_recoveries_total") > 0) == then_kill


def test_sigterm_drains_a_gateway(fleet, expected):
    stream = story(fleet.api).wait_for_events(10)
    fleet.gateway.signal(signal.SIGTERM)
    wait_for(lambda: not is_healthy(fleet.api.url), "it to stop listening")
    assert_whole(stream, expected)
    assert fleet.gateway.popen.wait(60) == 0


def test_a_drain_that_runs_out_ends_streams_with_an_error(processes, smol_gguf):
    server = processes.bellpull("serve", "-m", smol_gguf, "--drain", 0.2)
    stream = Api(server.ready()).stream(C, prompt="a", ignore_eos=True).wait_for_events(3)
    server.signal(signal.SIGTERM)
    assert "shut down" in stream.end()[-1]["error"]["message"]
    assert server.popen.wait(60) == 0


def test_with_no_engine_left_there_is_an_explicit_error(fleet):
    api = Api(fleet.add_gateway("--engine-wait", 1).url)
    stream = api.stream(C, prompt="a", ignore_eos=True).wait_for_events(3)
    fleet.engines[0].kill()
    assert stream.end()[-1]["error"]["code"] == "unavailable"
    response = api.post(C, prompt="a")
    assert (response.status_code, "no engine" in response.text) == (503, True)
    assert not is_healthy(api.url)


def test_two_models_are_listed_and_routed(fleet, tiny):
    fleet.add_engine("--alias", "tiny.> *", model=tiny)
    wait_for(lambda: len(fleet.api.get("/v1/models")["data"]) == 2, "both models")
    ask = partial(fleet.api.ask, C, prompt="one, two,", max_tokens=1)
    replies = together([partial(ask, model=name) for name in ("smol", "tiny.> *")])
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == [4, 9]
    assert fleet.api.post(C, prompt="a").status_code == 400


def test_nats_with_a_password_and_mutual_tls(processes, tiny, tmp_path):
    cert, key, login = tmp_path / "cert.pem", tmp_path / "key.pem", tmp_path / "login"
    names = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names]
    subprocess.run([*make, "-out", cert, "-keyout", key], check=True, capture_output=True)
    broker = processes.nats(
        f'authorization {{ user: me, password: "p@ss/word" }}\n'
        f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    )
    host = broker.address.removeprefix("nats://")
    tls = ("--nats-ca", cert, "--nats-cert", cert, "--nats-key", key)
    wrong = processes.bellpull("allocator", "--nats", f"tls://me:guess@{host}", *tls)
    untrusting = processes.bellpull("allocator", "--nats", f"tls://me:guess@{host}")
    wrong.says("Authorization Violation")
    untrusting.says("certificate verify failed")
    assert "guess" not in wrong.log + untrusting.log

    login.write_text("\ufeffme:p@ss/word\r\n")
    processes.bellpull("engine", "-m", tiny, "--nats", f"tls://{host}", "--nats-login", login, *tls)
    on_nats = ("--nats", f"tls://me:p%40ss%2Fword@{host}", *tls)
    processes.bellpull("allocator", *on_nats)
    api = Api(processes.bellpull("gateway", *on_nats).ready())
    assert api.ask(C, prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
