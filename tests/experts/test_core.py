"""Experts in the core, on tiny seeded models."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import astuple

from bellpull import _core
from bellpull.engine.loading.devices import choose_cpu
from bellpull.engine.loading.experts import Experts
from bellpull.engine.loading.stages import lay_out
from bellpull_schemas.messages import Lookups
from testing.core import Core, add_span, new_window, relative_error
from testing.processes import ROOT
from tests.support.models import GRANITE_MOE, reference, reference_logits, write_tiny

TOKENS = np.random.default_rng(1).integers(0, 300, 90).tolist()
LAYERS, EXPERTS, USED = 4, 10, 3
EXPERT_BYTES = 3 * 64 * 256 * 4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_experts_per_tok": 1},
        {"num_local_experts": 3},
        {"num_local_experts": 40, "tie_word_embeddings": True},
    ],
    ids=["usual", "one used", "all used", "more than a tile"],
)
def test_logits_agree_with_transformers(tmp_path, changes):
    folder = write_tiny(tmp_path, **GRANITE_MOE | changes)
    expected = reference_logits(reference(folder), TOKENS)
    for kernels in _core.instruction_sets():
        found = Core(folder, kernels).logits(TOKENS)
        # Rounding may tip a near tie between two experts, so the odd row is let off.
        errors = [relative_error(*rows) for rows in zip(found, expected, strict=True)]
        assert np.quantile(errors, 0.95) < 0.003


@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_logits_have_the_same_bits_at_every_cache_size(tiny_moe, quantize):
    expected = Core(tiny_moe, threads=1, quantize=quantize).logits(TOKENS)
    chunks = [40, 1, 1, 1, 7, 1, 1, 38]
    for slots, cuts in [
        (1, []),
        (2, []),
        (3, []),
        (4, []),
        (13, []),
        (39, []),
        (2, [1]),
        (31, [1, 3]),
    ]:
        core = Core(tiny_moe, threads=3, cuts=cuts, quantize=quantize, expert_slots=slots)
        assert np.array_equal(core.logits(TOKENS, chunks), expected), (slots, cuts)


def run_spans(core, *spans):
    window = new_window()
    for number, tokens in enumerate(spans):
        add_span(window, tokens, 0, list(range(10 * number, 10 * number + 10)))
    (finished,) = core.run(window)
    return finished


def chosen_by_transformers(folder, tokens):
    """For each layer, the set of experts."""
    model, chosen = reference(folder), []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_pre_hook(
            lambda router, inputs: chosen.append(
                {*(inputs[0] @ router.weight.T).topk(USED).indices.ravel().tolist()}
            )
        )
    with torch.no_grad():
        model(torch.tensor([tokens]))
    return chosen


def test_lookups_belong_to_their_rows_and_a_load_is_charged_once(tiny_moe):
    first, second = [5], [7]
    theirs = [chosen_by_transformers(tiny_moe, tokens) for tokens in (first, second)]
    core = Core(tiny_moe, expert_slots=LAYERS * EXPERTS - 1)
    cold = run_spans(core, first, second)
    only_second = sum(len(b - a) for a, b in zip(*theirs, strict=True))
    assert cold.lookups[0] == Lookups(0, LAYERS * USED, sum(map(len, theirs[0])) * EXPERT_BYTES)
    assert cold.lookups[1] == Lookups(0, LAYERS * USED, only_second * EXPERT_BYTES)
    loaded = sum(fetch.experts for fetch in cold.timings[0].fetches)
    assert loaded == sum(map(len, theirs[0])) + only_second
    warm = run_spans(core, second, first)
    assert (warm.lookups[0], warm.timings[0].fetches) == (Lookups(LAYERS * USED, 0, 0), ())


def test_a_cache_that_holds_everything_never_misses(tiny_moe):
    assert run_spans(Core(tiny_moe), TOKENS).lookups[0] == Lookups(90 * LAYERS * USED, 0, 0)


def test_a_replay_gives_the_real_caches_hit_rate(tiny_moe):
    core = Core(tiny_moe, expert_slots=15)
    windows = [run_spans(core, [token], [token // 2]) for token in TOKENS]
    hits, misses, _ = astuple(sum((own for w in windows for own in w.lookups), Lookups()))
    trace = np.frombuffer(b"".join(w.expert_demand for w in windows), np.int16).reshape(
        -1, LAYERS, EXPERTS
    )
    assert 0.1 < _core.replay(trace.copy(), 15, USED, 0)[0] == hits / (hits + misses)


def test_only_layers_with_experts_share_the_cache():
    stages = lay_out([2, 4], 8, 1, {0}, [choose_cpu()])
    experts = Experts([3, 4, 6, 7], EXPERTS, USED, 1 << 20, stages)
    experts.limit_to(2)
    assert [experts.stage_slots(slots) for slots in (2, 22)] == [[0, 1, 1], [0, 6, 16]]
    # Every layer's rows always take its first expert, so a slot serves one layer.
    window = np.zeros((4, EXPERTS), np.int16)
    window[:, 0] = 1
    rates = {size.experts: size.hit_rate for size in experts.what_if([window.tobytes()] * 40)}
    assert (0.25 <= rates[2] <= 0.5, rates[8], rates[40]) == (True, 1, 1)


def test_a_long_prompt_leaves_what_decoding_relies_on():
    rng = np.random.default_rng(0)
    favourites = np.zeros((24, 32), np.int16)
    for layer in favourites:
        layer[rng.choice(32, 8, replace=False)] = 1
    prompt = np.full((24, 32), -1, np.int16)
    trace = np.array([favourites] * 20 + [prompt] * 30 + [favourites])
    assert _core.replay(trace, 192, 8, len(trace) - 1) == (1, 0)
    assert _core.replay(trace, 125, 8, len(trace) - 1) == (125 / 192, 0)


def test_only_an_expert_that_keeps_being_used_takes_anothers_slot():
    def windows(*experts):
        return np.eye(32, dtype=np.int16)[list(experts), None]

    settled = [0, 1] * 50
    assert _core.replay(windows(*settled, *range(2, 32), 0, 1), 2, 8, 100) == (2 / 32, 0)
    hit_rate, admissions = _core.replay(windows(*settled, *[1, 2] * 200), 2, 8, 100)
    assert (hit_rate > 0.9, round(400 * admissions)) == (True, 1)


def test_a_miss_that_is_not_admitted_is_charged_no_bytes(tiny_moe):
    core = Core(tiny_moe, expert_slots=2)
    assert run_spans(core, TOKENS).lookups[0] == Lookups(0, 90 * LAYERS * USED, 0)
    assert run_spans(core, [5]).lookups[0] == Lookups(0, LAYERS * USED, 2 * EXPERT_BYTES)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_model_file_that_is_cut_short_is_an_error_and_no_crash(tiny_moe, tmp_path, is_warm):
    """The loader's thread meets the missing pages first, or once it is warm, the matmul's do."""
    folder = shutil.copytree(tiny_moe, tmp_path / "model")
    core = Core(folder, expert_slots=2)
    for _ in range(12 * is_warm):
        assert not run_spans(core, [1]).error
    (folder / "model.safetensors").write_bytes(b"")
    for _ in range(2):
        assert "model.safetensors was written to" in run_spans(core, [1]).error.message


def test_a_bus_error_outside_the_models_files_still_ends_the_process(tiny_moe, tmp_path):
    script = f"""
import mmap, pathlib, resource
from testing.core import Core
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
core = Core(pathlib.Path({str(tiny_moe)!r}), expert_slots=2)
with open({str(tmp_path / "other")!r}, "w+b") as file:
    file.truncate(4096)
    mapped = mmap.mmap(file.fileno(), 4096)
    file.truncate(0)
    mapped[0]
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == -signal.SIGBUS
