"""Stalls of real processes get the right name. benchmarks/stalls.py measures how much of them."""

import json
import subprocess

import pytest

from testing import faults
from testing.api import Api
from testing.processes import BELLPULL, Processes, wait_for


@pytest.fixture(scope="module")
def stack(smol_gguf, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("stalls")) as started:
        started.broker = started.nats()
        on_nats = ("--nats", started.broker.address)
        started.engine = started.bellpull(
            "engine", *on_nats, "-m", smol_gguf, "--layer-split", "auto", *faults.STEADY
        )
        started.bellpull("allocator", *on_nats)
        started.gateway = started.bellpull("gateway", *on_nats)
        started.api = Api(started.gateway.ready())
        yield started


def assert_blamed(stack, provoked, *blames):
    """A busy machine may add losses of its own, so only a lower bound is safe to assert."""
    trace_id, injected_s = provoked
    least_ms = 500 * min(injected_s, 0.8)
    wait_for(
        lambda: sum(stack.api.lost_ms(trace_id).get(blame, 0) for blame in blames) > least_ms,
        f"one of {blames} in {stack.api.lost_ms(trace_id)}",
        10,
    )


def test_a_stopped_engine(stack):
    """Its stop lands in a stage, or rarely between two."""
    starved = [("starved_cpu", stage) for stage in (0, 1, None)]
    doorbells = [("late_doorbell", stage) for stage in (0, 1, None)]
    assert_blamed(stack, faults.freeze(stack.api, stack.engine), *starved, *doorbells)


def test_a_stopped_broker(stack):
    assert_blamed(stack, faults.freeze(stack.api, stack.broker), ("bus", None))


def test_a_stopped_gateway(stack):
    assert_blamed(stack, faults.freeze(stack.api, stack.gateway), ("starved_cpu", None))


@pytest.mark.parametrize("stage", [0, 1])
def test_a_hog_on_one_stages_core(stack, stage):
    provoked = faults.hog_a_stage(stack.api, stack, stack.engine, stage)
    assert_blamed(stack, provoked, ("starved_cpu", stage))


def test_an_unread_socket(stack):
    assert_blamed(stack, faults.unread_socket(stack.api), ("slow_reader", None))


def test_a_long_prompt_and_the_command_that_lists_it(stack):
    provoked = faults.long_prompt(stack.api, 600)
    assert_blamed(stack, provoked, ("another_prompt", None))
    command = [*BELLPULL, "stalls", stack.api.url, "--limit", "500"]
    listed = json.loads(subprocess.check_output([*command, "--json"]))
    own = [stall for stall in listed if stall["trace_id"] == provoked[0]]
    assert "another_prompt" in {loss["cause"] for stall in own for loss in stall["losses"]}
    assert provoked[0] in subprocess.check_output(command, text=True)


def test_metrics_and_slots_answer_in_the_middle_of_a_window(processes):
    server = processes.paced("--window-ms", 600_000, "--stages", 2, "--batch", 4)
    api = Api(server.ready())
    api.stream("/v1/completions", prompt="w1 w2")
    (slot,) = wait_for(api.busy_slots, "a busy slot")
    assert (slot["prompt_tokens"], slot["generated_tokens"], slot["pages"]) == (2, 0, 1)
    assert api.metric("bellpull_kv_tokens", state="used") == 16


def test_metrics_count_what_happened(processes):
    api = Api(processes.paced("--window-ms", 2, "--stages", 2, "--batch", 4).ready())
    for _ in range(2):
        api.text("w1 " * 39 + "w2", max_tokens=10)
    expected = {
        "bellpull_queue_seconds_count": 2,
        "bellpull_first_token_seconds_count": 2,
        "bellpull_token_gap_seconds_count": 18,
        "bellpull_generated_tokens_total": 20,
        "bellpull_prefix_hit_tokens_total": 32,
        "bellpull_prompt_tokens_total": 48,
        "bellpull_window_rows_count": 20,
        "bellpull_window_rows_sum": 48 + 18,
        "bellpull_doorbell_seconds_count": 20 * 3,
        "bellpull_preemptions_total": 0,
        "bellpull_requests_total": 2,
    }
    assert {name: api.metric(name) for name in expected} == expected
    assert api.metric("bellpull_stage_busy_seconds_total", stage="1") >= 20 * 0.002
    assert 0 <= api.metric("bellpull_stage_busy_ratio", stage="0") <= 1
