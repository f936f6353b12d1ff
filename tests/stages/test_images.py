"""Images on real servers: in one process, and split with a remote stage."""

from functools import partial

import pytest

from testing.api import Api, H, text_of, together, user
from testing.core import log_softmax
from tests.stages.test_processes import start_split
from tests.support.towers import as_parts, expected, picture, tower_folder

SAMPLING = {"seed": 1, "temperature": 1, "max_tokens": 60, "ignore_eos": True, "logprobs": True}


def choices(api, content, **more):
    return api.ask(H, messages=user(as_parts(content)), **SAMPLING | more)["choices"]


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("qwen3_vl", "remote,cpu"),
        ("gemma3", "cpu,remote"),
        pytest.param("qwen4", "cpu,remote", marks=pytest.mark.full),
        pytest.param("gemma4_moe", "remote,remote", marks=pytest.mark.full),
    ],
)
def test_small_chunks_hits_and_preemptions_give_the_same_bits(processes, name, devices):
    folder = tower_folder(name)
    flags = ("--kv-tokens", 400, "--batch", 6, "--window-tokens", 16, "--layer-split", 1)
    server, _ = start_split(processes, folder, devices, *flags)
    alone, split = Api(processes.bellpull("serve", "-m", folder).ready()), Api(server.ready())
    chats = [["Is", picture(90, 70), "like", picture(40, 99, n), "or not?"] for n in range(4)]
    chats.append(["No image. " * 9])
    found = together(
        [partial(choices, split, chat, n=1 + n % 2, max_tokens=150) for n, chat in enumerate(chats)]
    )
    assert found == [
        choices(alone, chat, n=1 + n % 2, max_tokens=150) for n, chat in enumerate(chats)
    ]
    assert split.metric("bellpull_preemptions_total") > 0

    again = alone.ask(H, messages=user(as_parts(chats[1])), **SAMPLING | {"temperature": 0})
    tokens, logits = expected(folder, name, chats[1])
    assert again["usage"]["prompt_tokens"] == len(tokens)
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > len(tokens) / 2
    logprob = again["choices"][0]["logprobs"]["content"][0]["logprob"]
    assert logprob == pytest.approx(log_softmax(logits[-1]).max(), abs=0.01)


@pytest.mark.full
def test_a_reply_to_an_image_larger_than_a_message_outlives_its_engine(processes):
    folder, nats = tower_folder("qwen3_5"), ("--nats", processes.nats("max_payload: 8KB").address)
    processes.bellpull("allocator", *nats)
    first = processes.bellpull("engine", *nats, "-m", folder)
    api = Api(processes.bellpull("gateway", *nats).ready())
    body = SAMPLING | {"messages": user(as_parts([picture(900, 500)])), "max_tokens": 1500}
    whole = api.chat(**body)
    stream = api.stream(H, **body).wait_for_events(2)
    first.kill()
    processes.bellpull("engine", *nats, "-m", folder)
    assert text_of(stream.finish()) == whole
    assert api.metric("bellpull_recoveries_total") > 0


def test_a_tools_image_is_seen_though_the_template_shows_only_its_text(processes):
    api = Api(processes.bellpull("serve", "-m", tower_folder("qwen3_vl")).ready())
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}

    def prompt_tokens(*result):
        messages = [*user("Look."), {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": "1", "content": as_parts(result)})
        return api.ask(H, messages=messages, max_tokens=1)["usage"]["prompt_tokens"]

    assert prompt_tokens("Here:", picture(48, 36)) == prompt_tokens("Here:") + 4 * 3 + 2
