"""The expert cache over HTTP: its counts, its reports and its limits."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from bellpull.engine.loading import machine
from bellpull.engine.loading.loader import load
from bellpull.engine.loading.plan import plan_loading
from bellpull.engine.loading.settings import EngineSettings
from bellpull.errors import SetupError
from testing.api import Api, C, together
from testing.faults import stopped_thread
from testing.jaeger import Jaeger
from testing.processes import BELLPULL, Processes, wait_for
from tests.support.models import GRANITE_MOE, write_tiny

COUNTS = ("moe_cache_hits", "moe_cache_misses", "moe_cache_uploaded_bytes")
PER_ROW = 4 * 3  # layers, and experts used
SAMPLED = {"temperature": 1, "ignore_eos": True}


@pytest.fixture(scope="module", params=["memory", "nats"])
def api(request, tiny_moe, tmp_path_factory):
    engine = ("-m", tiny_moe, "--moe-cache-mib", 3, "--layer-split", 2, "--kv-tokens", 1024)
    with Processes(tmp_path_factory.mktemp("experts")) as processes:
        yield Api(processes.stack(request.param, engine))


def totals(api):
    return [api.metric(f"bellpull_{name}_total") for name in COUNTS]


def lookups(reply):
    return reply["timings"]["moe_cache_hits"] + reply["timings"]["moe_cache_misses"]


def wrong_drafts(reply):
    return reply["timings"].get("draft_n", 0) - reply["timings"].get("draft_n_accepted", 0)


def test_a_request_has_its_own_lookups_and_a_shared_prompt_counts_once(api):
    bodies = [
        {"prompt": [n + 2] * (10 + n), "max_tokens": 20 + n, "n": n % 3 + 1} for n in range(6)
    ]
    replies = together([partial(api.ask, C, **body, **SAMPLED) for body in bodies])
    rows = [len(body["prompt"]) + body["n"] * (body["max_tokens"] - 1) for body in bodies]
    for reply, count in zip(replies, rows, strict=True):
        assert lookups(reply) == PER_ROW * (count + wrong_drafts(reply))


def test_the_rows_of_drafts_count_for_their_request(api):
    """One token repeats until its penalty outweighs its bias, and then another does."""
    loops = {"logit_bias": {"30": 100, "31": 40}, "frequency_penalty": 2, "temperature": 0}
    before = sum(totals(api)[:2])
    reply = api.ask(C, prompt=[30] * 12, max_tokens=80, ignore_eos=True, **loops)
    assert reply["timings"]["draft_n_accepted"] > 0
    assert lookups(reply) == PER_ROW * (12 + 79 + wrong_drafts(reply))
    assert sum(totals(api)[:2]) - before == lookups(reply)


def test_the_totals_grow_by_the_sum_of_the_timings(api):
    """With preemptions and stop strings, whose extra rows belong to their requests too."""
    before, preemptions = totals(api), api.metric("bellpull_preemptions_total")
    bodies = [{"prompt": [n + 50] * 100, "max_tokens": 300, "seed": n} for n in range(6)]
    bodies += [
        {"prompt": [n], "max_tokens": 300, "seed": n, "stop": list("aeiou"), "n": 2}
        for n in range(6)
    ]
    replies = together([partial(api.ask, C, **body, **SAMPLED) for body in bodies])
    grown = [after - earlier for after, earlier in zip(totals(api), before, strict=True)]
    assert grown == [sum(reply["timings"][name] for reply in replies) for name in COUNTS]
    assert min(grown) > 0
    assert api.metric("bellpull_preemptions_total") > preemptions
    assert {choice["finish_reason"] for reply in replies[6:] for choice in reply["choices"]} == {
        "stop"
    }


def test_the_totals_advance_during_a_request_and_count_a_cancelled_one(api):
    def counted():
        return sum(totals(api)[:2])

    before = counted()
    stream = api.stream(C, prompt=[9], n=2, **SAMPLED).wait_for_events(2)
    assert counted() > before
    stream.leave()
    wait_for(lambda: counted() == PER_ROW * api.metric("bellpull_window_rows_sum"), "equal counts")


def test_the_text_is_the_same_with_every_expert_held(api, processes, tiny_moe):
    server = processes.bellpull("serve", "-m", tiny_moe)
    asked = {"prompt": "Once", "seed": 4, "max_tokens": 60, "logprobs": 1, **SAMPLED}
    whole = Api(server.ready()).ask(C, **asked)
    assert whole["choices"] == api.ask(C, **asked)["choices"]
    assert whole["timings"]["moe_cache_misses"] == 0
    assert server.says(r"generated at [\d.]+/s, expert hit rate 100.0%")


def test_other_sizes_are_tried_on_the_routing_so_far(api):
    reply = api.ask(C, prompt=[77], max_tokens=600, seed=1, **SAMPLED)
    (engine,) = api.get("/experts")["experts"]
    rates = {size["experts"]: size["hit_rate"] for size in engine["sizes"]}
    assert (engine["experts"], engine["held"], rates[40]) == (40, 16, 1)
    assert list(rates.values()) == sorted(rates.values())
    assert rates[16] == pytest.approx(reply["timings"]["moe_cache_hits"] / lookups(reply), abs=0.03)
    table = subprocess.check_output([*BELLPULL, "experts", api.url], text=True)
    assert ["3", "16", f"{rates[16]:.0%}", "now"] in [line.split() for line in table.splitlines()]


def test_waiting_for_the_loader_shows_in_stalls_and_traces(processes, tmp_path):
    """A stopped loader stands in for a slow disk. Each expert's first miss waits for it, and
    there are more experts than the warm-up uses."""
    model = write_tiny(tmp_path / "model", **GRANITE_MOE | {"num_local_experts": 200})
    jaeger = Jaeger(processes)
    server = processes.bellpull("serve", "-m", model, "--moe-cache-mib", 6, env=jaeger.env)
    api = Api(server.ready())
    with ThreadPoolExecutor(1) as client:
        with stopped_thread(server, "expert loader"):
            asked = client.submit(api.post, C, prompt="a", max_tokens=15, seed=1, **SAMPLED)
            wait_for(lambda: api.metric("bellpull_sequences"), "the request")
            time.sleep(0.5)
        trace_id = asked.result().headers["x-trace-id"]
    lost = wait_for(lambda: api.lost_ms(trace_id), "a stall")
    assert max(lost, key=lost.get) == ("expert_misses", 0)
    assert "stage 0's loader" in str(jaeger.trace(trace_id, "expert_load"))


@pytest.mark.parametrize(("mib", "split", "least"), [(0, None, 1), (1, "1,2,3", 2)])
def test_a_cache_too_small_for_one_expert_is_refused_with_the_minimum(tmp_path, mib, split, least):
    model = write_tiny(tmp_path, **GRANITE_MOE | {"intermediate_size": 128})
    with pytest.raises(SetupError, match=f"0.38 MiB; use at least {least}$"):
        load(EngineSettings(str(model), moe_cache_mib=mib, layer_split=split), lambda share: None)


def test_a_model_that_does_not_fit_gets_a_cache_without_a_flag(tiny_moe, monkeypatch):
    def planned(free_mib):
        monkeypatch.setattr(machine, "free_memory", lambda: free_mib << 20)
        return plan_loading(EngineSettings(str(tiny_moe), device="cpu")).capacity

    roomy, tight, hopeless = planned(100), planned(7), planned(1)
    assert (roomy.experts.slots, roomy.is_fallback) == (40, False)
    others = roomy.costs[0].weights - 40 * roomy.experts.slot_bytes
    assert tight.experts.slots == int(0.6 * ((7 << 20) - others) / tight.experts.slot_bytes)
    assert (tight.problem, tight.is_fallback) == (None, True)
    assert "only 1 MiB are free; use --quantize" in hopeless.problem


def test_a_dense_model_reports_no_experts(processes, tiny):
    server = processes.bellpull("serve", "-m", tiny, "--moe-cache-mib", 5)
    api = Api(server.ready())
    assert "moe_cache_hits" not in api.ask(C, prompt="a", max_tokens=1)["timings"]
    assert api.get("/experts") == {"experts": []}
    assert "has no experts" in server.log


def test_the_file_that_was_opened_is_the_one_that_is_read(processes, tiny_moe, tmp_path):
    other = write_tiny(tmp_path / "other", seed=1, **GRANITE_MOE) / "model.safetensors"
    weights = shutil.copytree(tiny_moe, tmp_path / "served") / "model.safetensors"
    (second_name := tmp_path / "old").hardlink_to(weights)
    flags = ("-m", weights.parent, "--moe-cache-mib", 3, "--kv-tokens", 1024)
    server = processes.bellpull("serve", *flags)
    ask = partial(Api(server.ready()).post, C, prompt=[5, 6], max_tokens=40, seed=1, **SAMPLED)
    before = ask().json()
    shutil.copyfile(other, tmp_path / "new").replace(weights)
    after = ask().json()
    assert (after["choices"], after["timings"]["moe_cache_misses"] > 0) == (before["choices"], True)
    shutil.copyfile(other, second_name)  # which writes into the open file
    assert ask().status_code == 503
    assert server.says("error: the engine failed: .* was written to while in use")
