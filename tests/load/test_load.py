"""Many requests at once, too little memory, and clients that leave."""

from functools import partial

import pytest

from testing.api import Api, C, H, pears, send_raw, text_of, together, user
from testing.processes import Processes, wait_for

ENDLESS = {"prompt": "Once", "ignore_eos": True, "max_tokens": 4000}


@pytest.fixture(scope="module")
def api(bus, smol_gguf, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("load")) as started:
        yield Api(started.stack(bus, ("-m", smol_gguf, "--batch", 4)))


@pytest.fixture(scope="module")
def small_pool(bus, shallow, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("pool")) as started:
        yield Api(started.stack(bus, ("-m", shallow, "--kv-tokens", 512)))


def wait_until_idle(api):
    wait_for(lambda: not api.busy_slots() and api.metric("bellpull_sequences") == 0, "free slots")
    assert api.metric("bellpull_kv_tokens", state="used") == 0


def test_same_seed_same_text_and_logprobs_alone_and_together(api):
    def ask(seed):
        body = {"temperature": 0.9, "top_p": 0.95, "repeat_penalty": 1.1, "logprobs": 1}
        return api.ask(
            C, prompt=f"Story {seed}:" + pears(9 * seed), seed=seed, max_tokens=24, **body
        )["choices"]

    assert together([partial(ask, seed) for seed in range(8)]) == [ask(seed) for seed in range(8)]


def test_full_pool_preempts_and_every_request_finishes_with_its_solo_text(small_pool):
    def ask(seed):
        prompt = [1000 + seed, *range(2000, 2099)]
        reply = small_pool.ask(
            C, prompt=prompt, max_tokens=200, ignore_eos=True, seed=seed, temperature=1
        )
        assert reply["usage"]["completion_tokens"] == 200
        return reply["choices"]

    crowded = together([partial(ask, seed) for seed in range(4)])
    assert small_pool.metric("bellpull_preemptions_total") > 0
    assert crowded == [ask(seed) for seed in range(4)]


def test_a_prompt_that_never_fits_is_refused_and_the_next_is_served(small_pool):
    response = small_pool.post(C, prompt=pears(700))
    assert response.status_code == 400
    assert all(part in response.text for part in ("700", "512", "--kv-tokens"))
    assert small_pool.text(pears(5), max_tokens=1)


def test_a_reply_ends_at_the_pools_size(small_pool):
    reply = small_pool.ask(C, prompt=pears(100), max_tokens=64000, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (512, "length")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("state", ["prefill", "decode"])
def test_a_client_that_leaves_frees_its_slot_and_pages(api, state, stream):
    prompt = f"{stream} " + pears(7000) if state == "prefill" else "Once"
    before = api.metric("bellpull_window_rows_sum")
    with send_raw(api, **{**ENDLESS, "prompt": prompt}, stream=stream):
        wait_for(lambda: [slot["state"] for slot in api.busy_slots()] == [state], state)
    wait_until_idle(api)
    assert api.metric("bellpull_window_rows_sum") - before < 2000


def test_a_full_queue_gives_429_and_queued_clients_may_leave(processes, bus, smol_gguf):
    api = Api(processes.stack(bus, ("-m", smol_gguf, "--batch", 1), allocator=("--max-queue", 8)))
    running = api.stream(C, **ENDLESS).wait_for_events(4)
    # The pool has no room for these beside the running one, so they get no turn.
    long = {**ENDLESS, "prompt": [5] * 4200}
    for stream in (True, False):
        waiting = [send_raw(api, **long, stream=stream) for _ in range(8)]
        wait_for(lambda: api.metric("bellpull_sequences") == 9, "a full queue")
        refused = api.post(C, prompt="a", stream=stream)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert "--max-queue" in refused.json()["error"]["message"]
        for connection in waiting:
            connection.close()
        wait_for(lambda: api.metric("bellpull_sequences") == 1, "an empty queue")
    running.wait_for_events(8).leave()
    wait_until_idle(api)
    assert api.metric("bellpull_queue_seconds_count") == 1


def test_a_chat_gets_a_token_from_every_window_of_a_long_prompt(api):
    chat = api.stream(H, messages=user("Tell a story."), ignore_eos=True).wait_for_events(3)

    def counts():
        up_to = {s.labels["le"]: s.value for s in api.samples("bellpull_window_rows_bucket")}
        return up_to["+Inf"] - up_to["128.0"], len(chat.events)

    large_before, events_before = counts()
    api.text("Long:" + pears(1000), max_tokens=1)
    large_after, events_after = counts()
    chat.leave()
    assert large_after == large_before
    assert events_after - events_before >= 1000 // 64 - 2
    lost = wait_for(lambda: api.lost_ms(chat.trace_id), "a stall")
    assert ("another_prompt", None) in lost


def test_cancelling_inside_a_pipeline_leaves_the_survivors_unchanged(
    bus, processes, small_pool, shallow
):
    engine = ("-m", shallow, "--layer-split", "auto", "--batch", 4, "--kv-tokens", 512)
    split = Api(processes.stack(bus, engine))
    bodies = [
        {
            "prompt": f"Story {n}:" + pears(20),
            "seed": n,
            "temperature": 1,
            "max_tokens": 70,
            "ignore_eos": True,
        }
        for n in range(6)
    ]
    leavers = [split.stream(C, **bodies[n] | {"max_tokens": None}) for n in (0, 2)]
    survivors = {n: split.stream(C, **bodies[n]) for n in (1, 3)}
    wait_for(lambda: all(stream.events for stream in (*leavers, *survivors.values())))
    for stream in leavers:
        stream.leave()
    survivors |= {n: split.stream(C, **bodies[n]) for n in (4, 5)}
    for n, stream in survivors.items():
        assert text_of(stream.finish()) == small_pool.text(**bodies[n])  # which has no split
    wait_until_idle(split)
    assert split.ask(C, **bodies[5] | {"max_tokens": 1})["timings"]["cache_n"] == 16
