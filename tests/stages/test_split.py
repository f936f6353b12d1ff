"""Where a model is cut, and how a prompt is cut for its stages."""

from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bellpull.engine.config import SchedulerConfig
from bellpull.engine.loading.capacity import fit_on, stage_needs
from bellpull.engine.loading.devices import MIB, Remote, choose_cpu, matrix_key
from bellpull.engine.loading.plan import plan_loading
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.split import balanced_cuts
from bellpull.engine.scheduler.chunks import pipelined_rows
from bellpull.errors import SetupError
from bellpull_schemas.stages import Hardware, StageOffer


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=8),
    st.lists(st.tuples(st.sampled_from([1, 1.5, 10]), st.integers(1, 8)), min_size=1, max_size=4),
)
def test_no_other_split_that_fits_has_a_quicker_slowest_stage(work, stages):
    slowness, most_layers = zip(*stages, strict=True)

    def longest(cuts):
        spans = list(pairwise([0, *cuts, len(work)]))
        if all(b - a <= most for (a, b), most in zip(spans, most_layers, strict=True)):
            return max(sum(work[a:b]) * k for (a, b), k in zip(spans, slowness, strict=True))
        return None

    times = list(filter(None, map(longest, combinations(range(1, len(work)), len(stages) - 1))))
    cuts = balanced_cuts(work, slowness, len(work) - 1, lambda n, a, b: b - a <= most_layers[n])
    assert (None if cuts is None else longest(cuts)) == min(times, default=None)


@pytest.fixture
def fitted(smol_gguf):
    """SmolLM2-135M has 30 layers of 3.6 MiB, and a head that is worth 8 of them."""
    settings = EngineSettings(str(smol_gguf), device="remote,remote", ctx_size=1024)
    weights, cpu = plan_loading(settings).model.weights, choose_cpu()
    sizes = {matrix_key(m.tensor, "Q8_0"): weights.held_bytes(cpu, m) for m in weights.matrices}

    def offer(name, mib):
        hardware = Hardware("", "", mib * MIB, 1.0, False, sizes)
        return StageOffer(name, "", "", "", "", 0, hardware)

    def fit(free_mib=(4000, 4000), sample_s=(1, 1), **flags):
        devices = [Remote(cpu, offer=offer(f"stage-{n}", mib)) for n, mib in enumerate(free_mib)]
        return fit_on(devices, replace(settings, **flags), weights, [], list(sample_s))

    fit.needs = lambda capacity, index: stage_needs(
        settings, weights, capacity, index, offer("", 0)
    )
    return fit


def cut(capacity):
    assert capacity.problem is None
    return capacity.stages[1].first


def test_the_split_follows_speed_but_not_noise(fitted):
    assert [cut(fitted(sample_s=s)) for s in ((1, 1), (1, 1.2), (3, 1), (1, 3))] == [19, 19, 9, 29]


def test_the_quicker_stage_gets_what_its_memory_holds(fitted):
    capacity = fitted(free_mib=(80, 4000), sample_s=(1, 10))
    assert cut(capacity) == 11  # the embedding's 29 MiB, and 4.3 for a layer and its 1,024 tokens
    assert capacity.kv_tokens >= 1024
    assert 75 * MIB < fitted.needs(capacity, 0) <= 80 * MIB


def test_layer_split_decides_alone_and_a_stage_without_room_is_named(fitted):
    assert cut(fitted(sample_s=(1, 10), layer_split="3")) == 3
    assert "free on stage-1" in fitted(free_mib=(4000, 80), layer_split="3").problem
    assert "the weights need" in fitted(free_mib=(60, 60)).problem


def test_a_window_that_no_message_could_hold_is_refused(fitted, monkeypatch):
    monkeypatch.setattr("bellpull.engine.loading.capacity.MOST_MESSAGE_BYTES", 4 * 576 * 10)
    with pytest.raises(SetupError, match="use --batch 20 at most"):
        fitted(batch=21)


@pytest.mark.parametrize("rows", [1000, 4000, 30_000])
@pytest.mark.parametrize("stages", [2, 4])
def test_a_prompts_chunks_are_near_the_quickest(rows, stages):
    def steps(chunk):
        return (-(-rows // chunk) + stages - 1) * (20 + chunk)

    chosen = pipelined_rows(SchedulerConfig(4, 1, stages, overhead_rows=20), rows)
    assert steps(chosen) <= 1.08 * min(map(steps, range(16, 4096)))
