"""Vectors across stages, engines and failures."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from testing.api import Api, send_raw
from testing.jaeger import Jaeger, tags
from testing.processes import Processes, wait_for
from tests.stages.test_processes import start_split
from tests.support.texts import TEXTS, vectors_in

EMBED, POOLED = "/v1/embeddings", "bellpull_pooled_texts_total"
MANY = 60  # times the texts


@pytest.fixture(scope="module")
def alone(minilm, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("alone")) as processes:
        api = Api(processes.bellpull("serve", "-m", minilm, "-t", 2).ready())
        return vectors_in(api.ask(EMBED, input=TEXTS))


def test_stages_and_small_windows_change_no_bit(processes, minilm, alone):
    server, _ = start_split(processes, minilm, "cpu,remote", "--window-tokens", 16)
    assert np.array_equal(vectors_in(Api(server.ready()).ask(EMBED, input=TEXTS)), alone)


def test_a_request_uses_every_engine_and_outlasts_one(processes, minilm, alone):
    on_nats = ("--nats", processes.nats().address, "-m", minilm)
    other = processes.bellpull("engine", *on_nats)
    api = Api(processes.bellpull("serve", *on_nats).ready())
    wait_for(lambda: len(api.samples(POOLED)) == 2, "both engines")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(api.ask, EMBED, input=TEXTS * MANY)
        wait_for(lambda: all(sample.value for sample in api.samples(POOLED)), "work on both")
        other.kill()
        assert np.array_equal(vectors_in(reply.result()), np.tile(alone, (MANY, 1)))
    assert api.metric("bellpull_recoveries_total") > 0


def test_a_short_request_passes_a_long_one_and_one_that_is_left_ends(processes, minilm):
    api = Api(processes.bellpull("serve", "-m", minilm).ready())
    with send_raw(api, EMBED, input=TEXTS * 2000):
        wait_for(lambda: api.metric(POOLED), "the first vectors")
        api.ask(EMBED, input="a")
        assert api.busy_slots()
    wait_for(lambda: not api.busy_slots(), "its slots")
    assert api.metric(POOLED) < len(TEXTS) * 1000


def test_a_trace_has_the_packs_and_no_text(processes, minilm):
    jaeger = Jaeger(processes)
    api = Api(processes.stack("nats", ("-m", minilm), env=jaeger.env))
    trace_id = api.post(EMBED, input=TEXTS).headers["x-trace-id"]
    trace = jaeger.trace(trace_id, f"POST {EMBED}", "queue", "prefill", "window", "stage")
    (root,) = (tags(span) for span in trace["spans"] if not span["references"])
    assert (root["gen_ai.operation.name"], root["bellpull.texts"]) == ("embeddings", "8")
    assert "Berlin" not in str(trace)
