"""Each kernel against NumPy, the gguf package or the CPU, at shapes that tiny models lack."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bellpull import _core
from bellpull.engine.loading.devices import choose_cpu, find_gpus
from bellpull.engine.loading.weights.sources import core_source
from bellpull_schemas.window import (
    Embeddings,
)
from testing.blocks import ALL_TYPES, encode, write_matrix, write_tensor
from testing.core import add_span, floats_of, new_window, relative_error
from tests.support.steps import CPU, Steps, linear, normal

# Weights and activations are each rounded to 11 bits, and so are a block's scale and minimum.
ROUNDING = 1e-3
SILU = _core.Gating(_core.Activation.SILU)


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_matmuls_and_embeddings_of_every_type(gpu, tmp_path, kind):
    bias, rows = normal(70), normal(11, 1280)
    matrix, weights = linear(tmp_path / "w", kind, 70, 1280, bias)
    matmul = Steps(gpu, [1280, 70], [_core.Matmul(0, [matrix], [1], False)])
    together = matmul(rows)
    assert relative_error(together - bias, rows @ weights.T) < ROUNDING
    assert np.array_equal(matmul(rows, [8, 3]), together)
    table = core_source(write_matrix(tmp_path / "t", kind, 70, 1280)[0], kind)
    embed = Steps(gpu, [1, 1280], [_core.Embed(table, 3.0, 1, _core.EmbedBy.TOKEN)])
    tokens = [0, 9, 18, 27, 36, 69]
    assert relative_error(embed(normal(6, 1), tokens=tokens), 3 * weights[tokens]) < ROUNDING


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_a_type_takes_little_more_memory_than_its_file(gpu, tmp_path, kind):
    tensor, _ = write_matrix(tmp_path / "w", kind, 32, 512)
    assert gpu.held_bytes(tensor, kind) <= 1.15 * tensor.size


@pytest.mark.parametrize("columns", [32, 96, 288, 1056])
def test_a_row_has_the_same_bits_among_any_number_of_others(gpu, tmp_path, columns):
    gate, gates = linear(tmp_path / "gate", "Q8_0", 300, columns)
    up, ups = linear(tmp_path / "up", "BF16", 300, columns)
    steps = Steps(gpu, [columns, 300], [_core.GatedMatmul(0, gate, up, SILU, 1)])
    rows = normal(43, columns)
    together = steps(rows)
    expected = torch.nn.functional.silu(torch.tensor(rows @ gates.T)).numpy() * (rows @ ups.T)
    assert relative_error(together, expected) < ROUNDING
    assert np.array_equal(steps(rows, [1, 8, 9, 25]), together)


def check_every_matmul_kernel(gpu, folder, outputs, columns, chunks):
    made = [linear(folder / kind, kind, outputs, columns) for kind in ("Q8_0", "Q5_1")]
    steps = [
        _core.Matmul(0, [matrix for matrix, _ in made], [1, 2], False),
        _core.Matmul(0, [made[0][0]], [2], True),
    ]
    matmul, rows = Steps(gpu, [columns, outputs, outputs], steps), normal(sum(chunks), columns)
    together = matmul(rows)
    assert relative_error(together, rows @ (made[0][1] + made[1][1]).T) < ROUNDING
    assert np.array_equal(matmul(rows, chunks), together)


@pytest.mark.parametrize(("outputs", "columns"), [(33, 1312), (600, 160)])
def test_blocks_of_any_size_and_split_slices_change_no_bit(gpu, tmp_path, outputs, columns):
    check_every_matmul_kernel(gpu, tmp_path, outputs, columns, [3, 8, 20, 60, 130])


@pytest.mark.full
def test_nor_do_they_at_a_size_that_fills_a_gpu(gpu, tmp_path):
    check_every_matmul_kernel(gpu, tmp_path, 4100, 1056, [8, 30, 60, 120, 250, 500])


@pytest.mark.parametrize("capability", [75, 86])
def test_nor_do_they_without_warpgroups(shim, tmp_path, capability):
    shim.configure(gpus=f"2048:{capability}")
    check_every_matmul_kernel(find_gpus()[0], tmp_path, 300, 288, [8, 20, 130])


@pytest.mark.parametrize("width", [96, 4352])
def test_a_norm_that_ends_a_split_matmul_changes_no_bit(gpu, tmp_path, width):
    matrix, weights = linear(tmp_path / "w", "Q8_0", width, 1024)
    steps = [_core.Matmul(0, [matrix], [1], False), _core.Norm(1, [2.0] * width, [], 0, 2, False)]
    both, rows = (
        Steps(gpu, [1024, width, width], [*steps, _core.ScaleAdd(1, 1, 1, 2)]),
        normal(9, 1024),
    )
    products = rows @ weights.T
    expected = products + 2 * products / np.sqrt((products**2).mean(axis=1, keepdims=True))
    together = both(rows)
    assert relative_error(together, expected) < ROUNDING
    assert np.array_equal(both(rows, [8, 1]), together)


def test_more_matmuls_than_one_launch_takes(gpu, tmp_path):
    kinds = ["Q8_0", "F16", "Q4_0", "Q5_1", "MXFP4"]
    made = [linear(tmp_path / kind, kind, 40, 64) for kind in kinds]
    steps = [_core.Matmul(0, [matrix for matrix, _ in made], [1, 2, 3, 4, 5], False)]
    steps += [_core.ScaleAdd(register, 1.0, register, 5) for register in (1, 2, 3, 4)]
    rows = normal(3, 64)
    expected = sum(n * rows @ w.T for n, (_, w) in zip((1, 2, 3, 4, 1), made, strict=True))
    assert relative_error(Steps(gpu, [64] + [40] * 5, steps)(rows), expected) < ROUNDING


def test_weights_and_activations_outside_the_range_of_halves(gpu, tmp_path):
    weights = normal(32, 64) * np.logspace(-20, 20, 32, dtype=np.float32)[:, None]
    data = encode(weights, "BF16", None)
    source = core_source(write_tensor(tmp_path / "w", data, "BF16", weights.shape), "BF16")
    steps = Steps(gpu, [64, 32], [_core.Matmul(0, [_core.Linear(source, None)], [1], False)])
    stored = (data.view("<u2").astype("<u4") << 16).view("<f4").astype(np.float64)
    rows = normal(4, 64, seed=1) * 2e5
    spreads = np.abs(stored).max(axis=1)
    assert relative_error(steps(rows) / spreads, rows @ stored.T / spreads) < ROUNDING


def test_a_weight_that_is_no_number_is_refused(gpu, tmp_path):
    weights = np.full((32, 32), np.nan, np.float32)
    source = core_source(write_tensor(tmp_path / "w", weights, "F32", weights.shape), "F32")
    with pytest.raises(RuntimeError, match="not a finite number"):
        Steps(gpu, [32, 32], [_core.Matmul(0, [_core.Linear(source, None)], [1], False)])


@pytest.mark.parametrize(("size", "width"), [(48, 480), (256, 512), (5120, 5120)])
def test_norms(gpu, size, width):
    weight, bias, rows = normal(size, seed=1), normal(size, seed=2), normal(2, width) + 3
    runs = torch.tensor(rows).reshape(2, -1, size)
    rms = torch.nn.functional.rms_norm(runs, [size], torch.tensor(weight), 0.1)
    layer = torch.nn.functional.layer_norm(runs, [size], *map(torch.tensor, (weight, bias)), 0.1)
    steps = [
        _core.Norm(0, weight.tolist(), [], 0.1, 1, False),
        _core.Norm(0, weight.tolist(), bias.tolist(), 0.1, 1, True),
    ]
    expected = (rms + layer).reshape(2, -1).numpy()
    assert relative_error(Steps(gpu, [width, width], steps)(rows), expected) < 1e-5


@pytest.mark.parametrize("activation", _core.Activation)
def test_activations(gpu, activation):
    steps = [
        _core.Slice(0, 0, 5, 10, 1),
        _core.Slice(0, 5, 5, 10, 2),
        _core.Activate(1, 2, _core.Gating(activation, 2.0, 1.7), 2),
    ]
    rows = normal(3, 600) * np.float32([[1], [4], [100]])
    found, expected = (Steps(device, [600, 300, 300], steps)(rows) for device in (gpu, CPU))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


def test_an_encoders_rows_are_folded_and_take_the_place_of_tokens(gpu, tmp_path):
    rows = normal(6, 32)
    assert np.array_equal(Steps(gpu, [32, 96], [_core.Reshape(0, 1)])(rows), rows.reshape(2, 96))
    tensor, table = write_matrix(tmp_path / "table", "F16", 8, 32)
    matrix, weights = linear(tmp_path / "w", "F16", 5, 32)
    entry = [
        _core.Embed(core_source(tensor, "F16"), 1.0, 0, _core.EmbedBy.TOKEN),
        _core.InputEmbeddings(0),
    ]
    steps = Steps(gpu, [32, 5], [_core.Matmul(0, [matrix], [1], False)], entry=entry)
    window = new_window(embeddings=[Embeddings(1, rows[:2].tobytes())])
    found = floats_of(steps.run(add_span(window, [7, 6, 5, 4], 0, [0]))).reshape(4, 5)
    assert relative_error(found, np.vstack([table[7], rows[:2], table[4]]) @ weights.T) < ROUNDING


def attention(device, heads, kv_heads, size, sliding_window=0, causal=True, cache_type="F16"):
    """Its rows hold the queries, the keys and the values. Half of each head turns."""
    queries, keys = heads * size, kv_heads * size
    width = queries + 2 * keys
    frequencies = np.geomspace(1, 1e-4, size // 4).tolist()
    spec = _core.AttentionSpec(heads, size**-0.5, frequencies, 1.2, normal(heads).tolist(), causal)
    steps = [
        _core.Slice(0, 0, queries, width, 1),
        _core.Slice(0, queries, keys, width, 2),
        _core.Slice(0, queries + keys, keys, width, 3),
        _core.Attend(spec, 0, 1, 2, 3, 4),
    ]
    caches = [_core.KvShape(kv_heads, size, sliding_window)]
    return Steps(device, [width, queries, keys, keys, queries], steps, caches, cache_type), width


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ({"heads": 3, "kv_heads": 1, "size": 48}, [255, 1, 1, 260, 3]),
        ({"heads": 2, "kv_heads": 2, "size": 16, "sliding_window": 300}, [500, 55, 1, 1, 243]),
        ({"heads": 3, "kv_heads": 1, "size": 80, "cache_type": "Q8_0"}, [250, 1, 19]),
        ({"heads": 20, "kv_heads": 1, "size": 512}, [17, 1]),
        # These heads have the kernel for prompts, which takes 40 rows or more.
        ({"heads": 3, "kv_heads": 1, "size": 64}, [39, 90, 1, 230, 30, 1]),
        ({"heads": 2, "kv_heads": 2, "size": 128, "sliding_window": 150}, [270, 39, 1, 41]),
        ({"heads": 1, "kv_heads": 1, "size": 256, "cache_type": "Q8_0"}, [100, 39, 1]),
        # So many bundles that a block does all of its segments, and then few enough to split.
        ({"heads": 32, "kv_heads": 32, "size": 16}, [250, 8, 1, 1]),
    ],
)
def test_attention_over_segments_is_the_cpus_and_the_same_in_any_chunks(gpu, shape, chunks):
    steps, width = attention(gpu, **shape)
    rows = normal(sum(chunks), width)
    whole = steps(rows)
    assert relative_error(whole, attention(CPU, **shape)[0](rows)) < 2 * ROUNDING
    assert np.array_equal(steps(rows, chunks), whole)


@pytest.mark.parametrize("size", [64, 128, 512])
def test_attention_fits_the_smallest_shared_memory(shim, size):
    shim.configure(gpus="2048:75")
    (steps, width), (cpu, _) = (attention(d, 1, 1, size) for d in (find_gpus()[0], CPU))
    rows = normal(41, width)
    assert relative_error(steps(rows, [40, 1]), cpu(rows)) < 2 * ROUNDING


def test_attention_that_looks_ahead(gpu):
    (steps, width), (cpu, _) = (attention(d, 2, 2, 64, causal=False) for d in (gpu, CPU))
    rows = normal(270, width)
    assert relative_error(steps(rows), cpu(rows)) < 2 * ROUNDING


@pytest.mark.parametrize(("key_size", "taps", "cycles"), [(16, 2, True), (144, 8, False)])
def test_recurrence(gpu, key_size, taps, cycles):
    channels = 4 * key_size + 4 * 16
    constants = (normal(taps * channels) / taps, -np.abs(normal(4)), normal(4, seed=1))
    spec = _core.GatedDeltaNetSpec(
        2, 4, key_size, 16, taps, cycles, *(c.tolist() for c in constants)
    )
    width = channels + 8
    steps = [
        _core.Slice(0, 0, channels, width, 1),
        _core.Slice(0, channels, 4, width, 2),
        _core.Slice(0, channels + 4, 4, width, 3),
        _core.GatedDeltaNet(spec, 1, 2, 3, 4),
    ]
    own, cpu = (Steps(device, [width, channels, 4, 4, 64], steps) for device in (gpu, CPU))
    rows = normal(110, width)
    whole = own(rows)
    assert relative_error(whole, cpu(rows)) < 1e-4
    assert np.array_equal(own(rows, [1, 2, 32, 33, 41, 1]), whole)


@pytest.mark.parametrize("renormalise", [True, False])
def test_many_experts_with_ties_and_a_favourite(gpu, tmp_path, renormalise):
    experts, used, random = 70, 3, np.random.default_rng(0)
    weights = normal(experts, 3, 32, 32) / 6
    tensor = write_tensor(tmp_path / "w", weights, "F32", (32, 32))
    sources = [core_source(replace(tensor, offset=4 + 4096 * n), "F32") for n in range(3 * experts)]
    linears = [_core.Linear(source, normal(32, seed=n)) for n, source in enumerate(sources)]
    mlps = [linears[3 * n : 3 * n + 3] for n in range(experts)]
    spec = _core.MoESpec(mlps, used, renormalise, normal(experts).tolist(), SILU)
    width = 32 + experts
    steps = [
        _core.Slice(0, 0, 32, width, 1),
        _core.Slice(0, 32, experts, width, 2),
        _core.MoE(spec, 1, 2, 3, False),
    ]
    logits = random.integers(-9, 9, (75, experts)).astype(np.float32)
    logits[:, 40], logits[3, :5] = 9, [np.nan, np.inf, -np.inf, -0.0, 0]
    rows = np.hstack([normal(75, 32), logits])
    widths = [width, 32, experts, 32]
    found = Steps(gpu, widths, steps)(rows)
    assert relative_error(found, Steps(CPU, widths, steps)(rows)) < 2 * ROUNDING
    cached = Steps(gpu, widths, steps, slots=5)(rows, [1, 74])
    assert np.array_equal(cached, Steps(CPU, widths, steps)(rows))


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_a_cached_expert_has_the_bits_that_the_cpu_gives_it(gpu, tmp_path, kind):
    """The first expert gets the only slot, and the CPU computes the second."""
    tensor, _ = write_matrix(tmp_path / "w", kind, 6 * 256, 256)
    linears = [_core.Linear(core_source(part, kind), normal(256)) for part in tensor.cut(256)]
    spec = _core.MoESpec([linears[:3], linears[3:]], 2, True, [], SILU)
    steps = [_core.Slice(0, 0, 2, 256, 1), _core.MoE(spec, 0, 1, 2, False)]
    rows = normal(7 if kind == "Q4_K" else 1, 256)  # 7 are more than a block of rows
    for kernels in _core.instruction_sets():
        cpu = choose_cpu(kernels)
        found = Steps(replace(gpu, host=cpu), [256, 2, 256], steps, slots=1)(rows)
        assert found.tobytes() == Steps(cpu, [256, 2, 256], steps)(rows).tobytes(), kernels
