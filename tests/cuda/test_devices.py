"""What needs the shim's knobs and counts: other machines, failing GPUs, and what a window costs."""

import logging
import re
import runpy
import sys

import numpy as np
import pytest

from bellpull import _core
from bellpull.engine.loading import devices
from bellpull.engine.loading.loader import load
from bellpull.engine.loading.plan import plan_loading
from bellpull.engine.loading.settings import EngineSettings
from bellpull.errors import SetupError
from bellpull_schemas.sampling import Sampling
from testing.api import Api, C, text_of
from testing.core import Core, add_output, add_span, new_window
from tests.support.families import TOKENS, write_family
from tests.support.steps import CPU

RESERVED_MIB = devices.RESERVED_BYTES >> 20


def settings_for(model, **settings):
    """With activations that take next to nothing."""
    return EngineSettings(str(model), **{"window_tokens": 8, "batch": 6} | settings)


def placed(model, **settings):
    capacity = plan_loading(settings_for(model, **settings)).capacity
    return [stage.device.name for stage in capacity.stages]


@pytest.mark.parametrize(
    ("text", "split", "names"),
    [
        ("auto", None, ["cuda:0"]),
        ("cuda", "1,2", ["cuda:0"] * 3),
        (" CUDA1, cpu ", None, ["cuda:1", "cpu"]),
        ("cuda:0 cuda:0", "3", ["cuda:0"] * 2),
        ("none", None, ["cpu"]),
    ],
)
def test_devices_as_people_name_them(shim, tiny, text, split, names):
    assert placed(tiny, device=text, layer_split=split) == names


@pytest.mark.parametrize(
    ("text", "split", "error"),
    [
        ("metal", None, "--device is 'metal'; give auto"),
        ("cuda:-1", None, "give auto"),
        (",", None, "give auto"),
        ("cuda:2", None, r"the GPUs are cuda:0 \(Host shim, 2048 MiB\), cuda:1"),
        ("cuda:0,cuda:1", "1,2", "names 2 devices, but --layer-split makes 3 stages"),
        ("cpu," * 5, None, "names 5 devices, but this model has 4 layers"),
    ],
)
def test_devices_that_cannot_be(shim, tiny, text, split, error):
    with pytest.raises(SetupError, match=error):
        placed(tiny, device=text, layer_split=split)


@pytest.mark.parametrize(
    ("gpus", "names", "says"),
    [
        ("1024:80,4096:90", ["cuda:1"], ""),
        ("4096:61,1024:75", ["cuda:1"], "compute capability 6.1, and the least is 7.5"),
        (f"{RESERVED_MIB + 4}:90," * 2, ["cuda:0", "cuda:1"], "not using cuda:0: the weights need"),
        (f"{RESERVED_MIB + 1}:90", ["cpu"], "not using cuda:0: the weights need 4 MiB"),
        ("", ["cpu"], "not using the GPU: CUDA sees no GPU"),
    ],
)
def test_auto_takes_what_fits_and_says_why_not(shim, tiny, caplog, gpus, names, says):
    shim.configure(gpus=gpus)
    assert placed(tiny) == names
    assert says in caplog.text


def test_auto_passes_over_a_split_that_other_flags_rule_out(shim, tiny, caplog):
    shim.configure(gpus=f"{RESERVED_MIB + 4}:90," * 2)
    assert placed(tiny, batch=3) == ["cpu"]
    assert "not using cuda:0,cuda:1: --batch-groups is 2" in caplog.text


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"device": "cuda:1"}, r"need 4 MiB .* only 0 MiB are free on cuda:1; use --quantize"),
        ({"device": "cuda:0,cuda:1"}, "are free on cuda:1; .*--layer-split"),
        ({"device": "cuda", "kv_tokens": 10**6}, r"on cuda:0 .*; use \d+ at most"),
        ({"device": "cuda", "window_tokens": 10**5}, "only 0 MiB are free on cuda:0"),
    ],
)
def test_too_little_memory_is_found_before_anything_is_loaded(shim, tiny, settings, error):
    shim.configure(gpus=f"1024:90,{RESERVED_MIB + 1}:90")
    with pytest.raises(SetupError, match=error):
        load(settings_for(tiny, **settings), lambda _: None)
    assert shim.counts().pinned_bytes == 0


@pytest.mark.parametrize(
    ("multiprocessors", "spare_mib", "settings", "sizes"),
    [
        (132, 2000, {}, (128, 2048)),
        (108, 2000, {}, (64, 1024)),
        (28, 2000, {}, (16, 256)),
        (132, 2000, {"batch": 5}, (5, 2048)),
        (132, 2000, {"window_tokens": 100}, (128, 100)),
        (132, 2000, {"device": "cuda,cpu"}, (16, 256)),
        (132, 24, {}, (16, 256)),
        (132, 24, {"kv_tokens": 256}, (16, 256)),
    ],
)
def test_slots_and_windows_follow_the_gpu(shim, tiny, multiprocessors, spare_mib, settings, sizes):
    shim.configure(gpus=f"{RESERVED_MIB + spare_mib}:90", multiprocessors=multiprocessors)
    capacity = plan_loading(EngineSettings(str(tiny), **{"device": "cuda"} | settings)).capacity
    assert not capacity.problem
    assert (capacity.config.slots, capacity.config.window_tokens) == sizes


def test_a_larger_window_never_costs_a_model_its_resident_experts(shim, tiny_moe):
    def planned(spare_mib, multiprocessors):
        shim.configure(gpus=f"{RESERVED_MIB + spare_mib}:90", multiprocessors=multiprocessors)
        return plan_loading(EngineSettings(str(tiny_moe), device="cuda", cpu_moe=True)).capacity

    for spare_mib in range(16, 120, 4):
        assert planned(spare_mib, 132).expert_slots == planned(spare_mib, 4).expert_slots


def test_a_draft_model_has_scratch_space_of_its_own(shim, tiny):
    alone, drafted = (
        plan_loading(settings_for(tiny, device="cuda", model_draft=draft)).capacity.footprint
        for draft in (None, str(tiny))
    )
    assert drafted.scratch["cuda:0"] == 2 * alone.scratch["cuda:0"] > 2 * devices.RESERVED_BYTES


def test_the_plan_knows_what_the_gpu_will_hold(shim, tiny):
    settings = settings_for(tiny, device="cuda", kv_tokens=200_000, cache_type="q8_0")
    capacity, gpu = plan_loading(settings).capacity, devices.find_gpus()[0]
    planned = capacity.costs[0].weights + capacity.costs[0].cache_bytes(capacity.pools)
    before = gpu.free_bytes()
    loaded = load(settings, lambda _: None)
    assert 0 < before - gpu.free_bytes() - planned < 64 << 20  # part of a slab, and activations
    assert loaded.pools.pages * _core.PAGE_TOKENS == 200_000


@pytest.mark.parametrize("cpu_moe", [False, True])
def test_a_gpu_too_small_for_all_experts_gets_a_cache(shim, tiny_moe, caplog, cpu_moe):
    shim.configure(gpus=f"{RESERVED_MIB + 4}:90")
    with caplog.at_level(logging.INFO):
        loaded = load(settings_for(tiny_moe, cpu_moe=cpu_moe), lambda _: None)
    assert 0 < loaded.experts.slots < loaded.experts.count
    assert f"-cuda-sm90+moe-{CPU.kernels}-" in loaded.fingerprint
    assert ("not holding all experts on cuda:0" in caplog.text) != cpu_moe


def decode(core, position, sequences=2):
    window = new_window()
    for row in range(sequences):
        add_span(window, [TOKENS[position + row]], position, [2 * row, 2 * row + 1], state=row)
        add_output(window, row, position + 1, Sampling(seed=row, top_k=9))
    (finished,) = core.run(window)
    assert not finished.error
    return finished


@pytest.mark.parametrize("name", ["mixtral", "qwen3_5", "deepseek"])
def test_decode_windows_of_a_padded_size_are_the_same_graphs_and_one_wait(shim, tmp_path, name):
    core = Core(write_family(tmp_path, name), device="cuda")
    for position in range(5):
        decode(core, position, 8)
    before = shim.counts()
    for position, sequences in enumerate([7, 7, 6, 5], 5):
        decode(core, position, sequences)
    after = shim.counts()
    assert after.waits - before.waits == 4
    assert 4 <= after.replays - before.replays <= 8
    assert (after.launches, after.graphs) == (before.launches, before.graphs)


@pytest.mark.parametrize(("access", "copies"), [(0, 0), (1, 1 + 6), ("lossy", 1)])  # one is a trial
def test_handoffs_are_peer_copies_where_those_work_and_are_stamped(shim, tmp_path, access, copies):
    shim.configure(peer_access=access)
    folder = write_family(tmp_path, "qwen2")
    core = Core(folder, device="cuda:0,cuda:1", cuts=[2])
    found = core.logits(TOKENS[:12], [1, 1, 1, 1, 7, 1])
    assert shim.counts().peer_copies == copies
    assert np.array_equal(found, Core(folder, device="cuda").logits(TOKENS[:12]))
    for s in decode(core, 0).timings:
        assert s.rung <= s.answered <= s.received <= s.finished
        assert 0 < s.cpu < s.finished - s.answered


def test_the_fingerprint_has_each_layers_arithmetic_and_not_the_split(shim):
    shim.configure(gpus="1024:80,1024:80,1024:90")
    first, twin, newer = devices.find_gpus()

    def split(cut, device):
        return devices.numerics([0, cut], [first.numerics, device.numerics])

    assert split(2, twin) == devices.numerics([0], [first.numerics])
    assert len({split(2, twin)} | {split(cut, d) for cut in (1, 2) for d in (newer, CPU)}) == 5


def test_a_cuda_error_ends_the_engine_and_its_stream_moves_on(shim, processes, tmp_path):
    on_nats = ("--nats", processes.nats().address)
    engine = ("engine", *on_nats, "-m", write_family(tmp_path / "m", "qwen2"), "--device", "cuda")
    processes.bellpull("allocator", *on_nats)
    doomed = processes.bellpull(*engine, env=shim.env | {"SHIM_FAULT_AT_REPLAY": "12"})
    api = Api(processes.bellpull("gateway", *on_nats, "--engine-wait", 200).ready())
    body = {"prompt": "ab", "temperature": 1, "seed": 4, "max_tokens": 30, "ignore_eos": True}
    stream = api.stream(C, **body)
    doomed.says("the engine failed: CUDA error: uncorrectable ECC error")
    assert doomed.popen.wait(60) == 1
    processes.bellpull(*engine, env=shim.env)
    assert text_of(stream.finish()) == api.text(**body)
    assert api.metric("bellpull_recoveries_total") >= 1


def test_the_benchmark_runs_at_a_tiny_shape(shim, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu", "--shape", "tiny", "--reference-on", "cpu"])
    runpy.run_module("benchmarks.gpu", run_name="__main__")  # here, where the shim counts
    rows = re.findall(r"^\| (\d+) \|(?: [^|]+ \|)+$", capsys.readouterr().out, re.M)
    assert rows == ["1", "9", "40"]
    assert shim.counts().replays > 0
