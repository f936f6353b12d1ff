"""Real stages behind a real NATS, against the same model in one process."""

import re
import signal
from functools import partial

import pytest

from testing.api import Api, C, H, text_of, together, user
from testing.jaeger import Jaeger, tags
from testing.processes import BELLPULL, Processes, is_healthy, wait_for
from tests.support.draft_layers import add_draft_layer
from tests.support.families import TOKENS, write_family

STORY = {"prompt": "Once", "seed": 1, "temperature": 1, "max_tokens": 120, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "rank": {"enum": [1, 2]}},
    "required": ["city", "rank"],
    "additionalProperties": False,
}
CLOCK_AHEAD_S = 7


def start_split(processes, model, devices, *flags, spares=0):
    """The engine starts first, and has to wait for its stages."""
    on_nats = ("--nats", processes.nats().address, "-m", model)
    server = processes.bellpull("serve", *on_nats, "--device", devices, *flags)
    server.says("waiting for .*remote stage")
    count = devices.count("remote") + spares
    return server, [processes.bellpull("stage", *on_nats) for _ in range(count)]


def reply(api, **body):
    """All that must be the same."""
    answer = api.ask(C, **{"logprobs": 1, **body})
    return answer["choices"], answer["system_fingerprint"]


@pytest.mark.parametrize(
    ("name", "devices", "flags"),
    [
        ("gemma4", "cpu,remote", ()),
        ("qwen3_5_moe", "remote,cpu,remote", ("--moe-cache-mib", 1)),
        ("qwen4", "cpu,remote", ()),
        ("glm4", "remote,cpu", ("--layer-split", 1, "--moe-cache-mib", 1)),
        ("gpt_oss", "remote,remote,cpu", ("--cache-type", "q8_0")),
    ],
)
def test_hits_preemptions_and_forks_give_the_same_bits(processes, tmp_path, name, devices, flags):
    model = write_family(tmp_path / "model", name)
    if name == "qwen4":
        add_draft_layer(model, name)
    server, _ = start_split(processes, model, devices, "--kv-tokens", 384, "--batch", 5, *flags)
    alone = Api(processes.bellpull("serve", "-m", model, *flags).ready())
    split = Api(server.ready())
    bodies = [STORY | {"prompt": [*TOKENS[:70], n], "n": 1 + n % 2} for n in range(10, 14)]
    found = together([partial(reply, split, **body) for body in bodies])
    assert found == [reply(alone, **body) for body in bodies]
    assert split.metric("bellpull_preemptions_total") > 0
    again = split.ask(C, **bodies[0] | {"max_tokens": 1}), split.ask(C, **bodies[0])
    assert again[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= 48
    assert again[1]["choices"][0]["text"] == found[0][0][0]["text"]
    if "--moe-cache-mib" in flags:
        (experts,) = split.get("/experts")["experts"]
        rows = split.metric("bellpull_window_rows_sum")
        # Each has so many layers with experts, times so many used.
        assert experts["hits"] + experts["misses"] == rows * {"glm4": 3 * 3}.get(name, 4 * 2)
    if name == "qwen4":
        assert "-mtp" in again[1]["system_fingerprint"]


@pytest.fixture(scope="module")
def alone(smol_gguf, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("alone")) as processes:
        yield Api(processes.bellpull("serve", "-m", smol_gguf, "--draft-max", 0).ready())


def test_drafts_and_grammars_work_across_stages(processes, smol_gguf, alone):
    server, (stage,) = start_split(processes, smol_gguf, "cpu,remote")
    split = Api(server.ready())
    copying = {"prompt": "one two three four five. " * 6, "max_tokens": 40}
    assert reply(split, **copying) == reply(alone, **copying)
    assert split.metric("bellpull_accepted_tokens_total") > 0
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    chats = [
        {"messages": user("Name a city."), "response_format": form, "seed": seed, "temperature": 1}
        for seed in range(3)
    ]
    found = together([partial(split.chat, **chat) for chat in chats])
    assert found == [alone.chat(**chat) for chat in chats]
    first = int(server.says(r"stage 1: layers (\d+) to 29 on stage-")[1])
    assert stage.says(f"holds layers {first} to 29")


def test_a_stream_outlasts_a_kill_a_freeze_and_a_cut(processes, shallow):
    broker = processes.nats()
    link = processes.slow_link(broker, "--delay-ms", 2)
    direct, relayed = (("--nats", url, "-m", shallow) for url in (broker.address, link.url))
    killed = processes.bellpull("stage", *direct)
    server = processes.bellpull("serve", *direct, "--device", "cpu,remote", "--draft-max", 0)
    api = Api(server.ready())
    cut_off = processes.bellpull("stage", *relayed)
    cut_off.says("offers")
    stream = api.stream(C, **STORY | {"max_tokens": 8000, "logprobs": 0}).wait_for_events(3)
    killed.kill()
    server.says("serves again")
    stream.wait_for_events(3)
    link.signal(signal.SIGSTOP)
    frozen = processes.bellpull("stage", *direct)
    server.says(r"(?s)(serves again.*){2}")
    stream.wait_for_events(3)
    frozen.signal(signal.SIGSTOP)
    assert wait_for(lambda: "has lost a stage" in api.http.get("/health").text)
    link.signal(signal.SIGCONT)
    server.says(r"(?s)(serves again.*){3}")
    stream.wait_for_events(3).leave()
    count = sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in stream.events)
    assert text_of(stream.events) == api.text(**STORY | {"max_tokens": count})
    assert len(re.findall("lost stage-.*: it does not answer", server.log)) == 3
    assert cut_off.log.count("holds layers") == 1


def test_a_stage_with_other_weights_is_refused_by_name(processes, tiny, tiny_moe):
    on_nats = ("--nats", processes.nats().address)
    server = processes.bellpull("serve", *on_nats, "-m", tiny, "--device", "cpu,remote")
    strangers = [
        processes.bellpull("stage", *on_nats, *flags)
        for flags in (("-m", tiny_moe), ("-m", tiny, "--quantize", "q8_0"))
    ]
    for stranger, model in zip(strangers, (tiny_moe, tiny), strict=True):
        name = stranger.says(r"(stage-\w+) offers")[1]
        reason = f"it has other weights, '{model.name}' .*'{tiny.name}' .* no --quantize"
        assert server.says(f"not using {name} on .*: {reason}")
        assert stranger.says(f"does not take {name}: {reason}")
    wait_for(lambda: "waits for a remote stage" in Api(server.url).http.get("/health").text)
    # One file of settings may serve for both.
    processes.bellpull("stage", *on_nats, "-m", tiny, "--device", "cpu,remote")
    assert is_healthy(server.ready())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve --device cpu,remote", "give --nats URL"),
        ("stage", "needs --nats URL"),
        ("engine --nats NATS --device cpu,remote --layer-split 1,2", "names 2 devices"),
        ("engine --nats NATS --device cpu,remote --layer-split 9", "has 4 layers"),
    ],
)
def test_what_no_stage_could_mend_is_refused_without_waiting(processes, tiny, command, cause):
    words = command.replace("NATS", processes.nats().address).split()
    process = processes.bellpull(*words, "-m", tiny)
    assert process.popen.wait(60) == 1
    assert cause in process.log


def test_traces_and_stalls_are_right_though_a_stages_clock_is_ahead(processes, shallow):
    jaeger, broker = Jaeger(processes), processes.nats()
    link = processes.slow_link(broker, "--delay-ms", 40)
    ahead = ("unshare", "--map-root-user", "--time", f"--monotonic={CLOCK_AHEAD_S}", "--kill-child")
    stage = processes.start(*ahead, *BELLPULL, "stage", "--nats", link.url, "-m", shallow, "-t", 1)
    flags = ("--nats", broker.address, "-m", shallow, "--device", "cpu,remote")
    api = Api(processes.bellpull("serve", *flags, env=jaeger.env).ready())
    response = api.post(H, messages=user("Hello"), max_tokens=8, ignore_eos=True)
    trace_id, stage_id = response.headers["x-trace-id"], stage.says(r"(stage-\w+) offers")[1]

    def first_window():
        trace = jaeger.trace(trace_id, "decode", "link")
        spans = sorted(trace["spans"], key=lambda span: (span["startTime"], span["duration"]))
        window = next(span for span in spans if span["operationName"] == "window")
        inner = [s for s in spans if any(r["spanID"] == window["spanID"] for r in s["references"])]
        return len(inner) == 8 and (trace, window, inner)

    trace, window, inner = wait_for(first_window, "both services' spans")
    services = {key: process["serviceName"] for key, process in trace["processes"].items()}
    assert sorted((services[span["processID"]], span["operationName"]) for span in inner) == [
        *(("bellpull-engine", name) for name in ("doorbell", "doorbell", "link", "stage")),
        *(("bellpull-stage", name) for name in ("doorbell", "handoff", "link", "stage")),
    ]
    # Jaeger cuts a start and a duration to whole microseconds, each on its own.
    assert inner[-1]["startTime"] <= window["startTime"] + window["duration"] + 1
    there, back = (span for span in inner if span["operationName"] == "link")
    assert tags(there)["bellpull.stage.id"] == stage_id
    # With the clocks taken for equal, one way would have all of the 80 ms and the other none.
    assert min(there["duration"], back["duration"]) > 20_000

    def slow_links():
        stalls = [s for s in api.get("/stalls")["stalls"] if s["trace_id"] == trace_id]
        return {
            loss["link"] for s in stalls for loss in s["losses"] if loss["cause"] == "slow_link"
        }

    ends = (f"stage 0 ({api.get('/slots')[0]['engine']})", f"stage 1 ({stage_id})")
    assert wait_for(slow_links) == {" to ".join(ends), " to ".join(reversed(ends))}
