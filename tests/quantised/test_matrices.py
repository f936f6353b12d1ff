"""Single matrices of FP8, AWQ, GPTQ and compressed-tensors folders."""

import re

import numpy as np
import pytest
import torch

from bellpull.engine.loading.weights.folder import read_folder
from bellpull.engine.loading.weights.packed_formats import tensors_of
from bellpull.engine.loading.weights.quantisation import check_quantisation
from bellpull.errors import SetupError
from testing.core import relative_error
from tests.core.test_matrices import Matrix
from tests.support.quantised import awq, compressed, fp8, gptq, stored_as, write_folder

NAME = "m.weight"
PACK, FLOAT, INT = "pack-quantized", "float-quantized", "int-quantized"
# The error that rounding to a type may add, as a share of the weights' spread.
ROUNDING = {"Q8_0": 0.007, "Q6_K": 0.022, "Q4_0": 0.11}
# By name: the scheme, the type that it is held as, and whether that keeps every weight.
SCHEMES = {
    "fp8 blocks": (fp8([128, 128]), "Q8_0", False),
    "fp8 powers of two": (fp8([1, 32], torch.float8_e8m0fnu), "Q8_0", False),
    "fp8 tensor": (fp8(None, torch.bfloat16), "Q8_0", False),
    "fp8 of AutoFP8": (fp8(None, suffix="_scale"), "Q8_0", False),
    "awq": (awq(128), "Q5_0", True),
    "awq 32": (awq(32), "Q5_0", True),
    "gptq": (gptq(4, 128), "Q4_0", True),
    "gptq rows": (gptq(4, -1, desc_act=True), "Q4_0", True),
    "gptq short last group": (gptq(4, 192, sym=False), "Q5_0", True),
    "gptq v2": (gptq(4, 64, sym=False, checkpoint_format="gptq_v2"), "Q5_0", True),
    "gptq 16": (gptq(4, 16), "Q6_K", False),
    "gptq desc_act": (gptq(4, 32, sym=False, desc_act=True), "Q6_K", False),
    "gptq8": (gptq(8, 128), "Q8_0", True),
    "gptq8 asymmetric": (gptq(8, 32, sym=False), "Q8_0", False),
    "gptq8 desc_act": (gptq(8, 128, desc_act=True), "Q8_0", False),
    "w4a16": (compressed(PACK, num_bits=4, group_size=128), "Q4_0", True),
    "w4a16 zeros": (compressed(PACK, num_bits=4, group_size=32, symmetric=False), "Q5_0", True),
    "w8a16": (compressed(PACK, num_bits=8, strategy="channel"), "Q8_0", True),
    "w8a16 zeros": (compressed(PACK, num_bits=8, group_size=64, symmetric=False), "Q8_0", False),
    "w8a8": (compressed(INT, num_bits=8, strategy="channel"), "Q8_0", True),
    "w8a8 zeros": (compressed(INT, strategy="channel", symmetric=False), "Q8_0", False),
    "compressed fp8 rows": (compressed(FLOAT, type="float", strategy="channel"), "Q8_0", False),
    "compressed fp8 tensor": (compressed(FLOAT, type="float", strategy="tensor"), "Q8_0", False),
    "compressed fp8 blocks": (
        compressed(FLOAT, type="float", strategy="block", block_structure=[128, 128]),
        *("Q8_0", False),
    ),
}


def random_weights(*shape):
    """Their size varies from place to place, so that a scale from the wrong place shows."""
    torch.manual_seed(0)
    sizes = torch.rand(*shape[:-1], 1) + torch.linspace(0.5, 1.5, shape[-1])
    return 0.05 * sizes * torch.randn(shape)


def read(folder, stored, config):
    return tensors_of(read_folder(write_folder(folder, stored, {"quantization_config": config})))


def packed(folder, scheme, *shape):
    stored, weights = stored_as(NAME, scheme, random_weights(*shape))
    tensors = read(folder, stored, scheme.config)
    assert [*tensors] == [NAME]
    return tensors[NAME], weights.numpy()


def assert_holds(tensor, expected, is_exact=False):
    assert tensor.shape == expected.shape
    assert np.array_equal(tensor.floats(), expected.ravel())
    error = relative_error(Matrix(tensor).weights(), expected)
    assert error == 0 if is_exact else error < ROUNDING[tensor.type]


@pytest.mark.parametrize("name", SCHEMES)
def test_a_matrix_and_its_views_have_the_references_weights(tmp_path, name):
    scheme, held_as, is_exact = SCHEMES[name]
    tensor, weights = packed(tmp_path, scheme, 200, 512)
    assert tensor.type == held_as
    assert_holds(tensor, weights, is_exact)
    assert_holds(tensor.rows(131, 3), weights[131:134], is_exact)
    assert_holds(tensor.cut(100)[1].every_other(1), weights[101::2], is_exact)
    assert_holds(tensor.rows(67, 96).transposed(), weights[67:163].T)
    assert_holds(
        tensor.rows(5, 64).transposed().every_other(1).rows(9, 99), weights[5:69].T[19:217:2]
    )
    with pytest.raises(SetupError, match="too few rows"):
        tensor.rows(190, 11)


@pytest.mark.parametrize("block", [[128, 128], None])
def test_each_matrix_of_a_stack_has_its_own_scales(tmp_path, block):
    tensor, weights = packed(tmp_path, fp8(block), 3, 192, 160)
    assert np.array_equal(tensor.floats(), weights.ravel())
    assert_holds(tensor.cut(96)[3], weights[1, 96:])
    assert_holds(tensor.cut(192)[2].transposed().every_other(1), weights[2].T[1::2])
    with pytest.raises(SetupError, match="must be one matrix"):
        Matrix(tensor.rows(190, 4))


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_8_bit_float_is_read(tmp_path, kind):
    codes = torch.arange(256, dtype=torch.uint8).view(kind).reshape(8, 32)
    stored = {NAME: codes, f"{NAME}_scale_inv": torch.tensor(2.0)}
    tensor, expected = read(tmp_path, stored, fp8(None).config)[NAME], 2 * codes.float().ravel()
    assert np.array_equal(tensor.floats(), expected.where(expected.isfinite(), np.nan), True)
    with pytest.raises(RuntimeError, match="not a finite number"):
        Matrix(tensor)


def test_the_shards_of_a_table_share_its_scale(tmp_path):
    codes = random_weights(2, 5, 32).to(torch.float8_e4m3fn)
    stored = {f"t.shard_{n}.weight": codes[n].clone() for n in range(2)}
    tensors = read(
        tmp_path, stored | {"t.weight_scale": torch.tensor([3.0])}, fp8([128, 128]).config
    )
    assert tensors.keys() == stored.keys()
    assert_holds(tensors["t.shard_1.weight"], 3 * codes[1].float().numpy())


def test_a_zero_of_0_survives_gptqs_first_format(tmp_path):
    """One is taken from each, so it borrows from the next row's."""
    weights, scheme = random_weights(32, 64), gptq(4, 32, sym=False)
    weights[::3] = weights[::3].abs()
    stored, expected = stored_as(NAME, scheme, weights)
    assert_holds(read(tmp_path, stored, scheme.config)[NAME], expected.numpy(), is_exact=True)


def test_compressed_tensors_with_groups_out_of_order(tmp_path):
    """Its older versions wrote these for `actorder: group`."""
    scheme = compressed(PACK, num_bits=4, group_size=32, symmetric=False)
    stored, in_order = stored_as(NAME, scheme, random_weights(40, 96))
    swapped = torch.arange(96).reshape(3, 4, 8).transpose(0, 1).ravel()  # by whole words
    stored["m.weight_packed"] = stored["m.weight_packed"][:, swapped[::8] // 8].contiguous()
    stored["m.weight_g_idx"] = (swapped // 32).int()
    tensor = read(tmp_path, stored, scheme.config)[NAME]
    assert tensor.type == "Q8_0"  # 96 columns are not a block of Q6_K
    assert_holds(tensor, in_order[:, swapped].numpy())


def test_matrices_of_one_folder_may_have_different_settings(tmp_path):
    four, eight = (compressed(PACK, num_bits=bits, strategy="channel") for bits in (4, 8))
    groups = {
        "a": eight.config["config_groups"]["group_0"] | {"targets": ["re:.*down_proj$"]},
        "b": four.config["config_groups"]["group_0"],
    }
    dynamic = {"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 32}, "-:.*gate": {}}}
    for config, usual, other in (
        (four.config | {"config_groups": groups}, four, eight),
        (gptq(4, 64).config | dynamic, gptq(4, 64), gptq(8, 32)),
    ):
        up, up_weights = stored_as("a.up_proj.weight", usual, random_weights(32, 128))
        down, down_weights = stored_as("a.down_proj.weight", other, random_weights(32, 128))
        tensors = read(tmp_path / config["quant_method"], up | down, config)
        assert_holds(tensors["a.up_proj.weight"], up_weights.numpy(), is_exact=True)
        assert_holds(tensors["a.down_proj.weight"], down_weights.numpy(), is_exact=True)


@pytest.mark.parametrize("name", ["fp8 blocks", "w8a16"])
def test_eight_bits_can_be_rounded_to_four(tmp_path, name):
    tensor, weights = packed(tmp_path, SCHEMES[name][0], 64, 256)
    assert (
        0.05 < relative_error(Matrix(tensor, held_as="Q4_0").weights(), weights) < ROUNDING["Q4_0"]
    )


@pytest.mark.parametrize(
    ("scheme", "stated", "changed", "cause"),
    [
        (gptq(4, 32, sym=False), {"sym": True}, {}, "set `sym` to false"),
        (gptq(4, 32, desc_act=True), {"desc_act": False}, {}, "set `desc_act` to true"),
        (gptq(4, 32), {}, {"m.g_idx": torch.full([128], 4).int()}, "g_idx names a group"),
    ],
)
def test_weights_that_contradict_the_config_fail_to_load(tmp_path, scheme, stated, changed, cause):
    stored, _ = stored_as(NAME, scheme, random_weights(32, 128))
    with pytest.raises(ValueError, match=cause):
        Matrix(read(tmp_path, stored | changed, scheme.config | stated)[NAME])


@pytest.mark.parametrize("name", ["fp8 blocks", "awq", "gptq", "w4a16 zeros", "w8a8 zeros"])
def test_a_missing_or_misshapen_part_is_refused_from_the_headers(tmp_path, name):
    scheme = SCHEMES[name][0]
    stored, _ = stored_as(NAME, scheme, random_weights(256, 512))
    for part in (part for part in stored if re.search("weight_scale|scales|zero", part)):
        others = {key: tensor for key, tensor in stored.items() if key != part}
        for wrong in ([], [stored[part].double()], [stored[part].repeat(3, 3)], [stored[part][:0]]):
            with pytest.raises(SetupError, match=r"does not fit config\.json.+; download"):
                read(tmp_path, others | dict.fromkeys([part] * len(wrong), *wrong), scheme.config)


def test_quantised_tensors_without_their_settings_are_refused(tmp_path):
    with pytest.raises(SetupError, match="has no quantization_config; add one"):
        read(tmp_path, stored_as(NAME, awq(32), random_weights(32, 32))[0], None)


W4A16 = SCHEMES["w4a16"][0].config
ROTATED = {"config_groups": {"u": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (awq(128).config | {"version": "gemv"}, "'gemv'"),
        (awq(128).config | {"bits": 8}, "bits"),
        (gptq(4, 128).config | {"bits": 3}, "bits"),
        (gptq(4, 128).config | {"checkpoint_format": "marlin"}, "'marlin'"),
        (gptq(4, 128).config | {"dynamic": {".*": {"bits": 2}}}, "bits"),
        (fp8(None).config | {"expert_dtype": "fp4"}, "'fp4'"),
        (W4A16 | {"format": "nvfp4-pack-quantized"}, "'nvfp4-pack-quantized'"),
        (W4A16 | {"config_groups": {"a": {"weights": {"num_bits": 4, "type": "float"}}}}, "floats"),
        (W4A16 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (W4A16 | {"transform_config": ROTATED}, "transform_config"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
    ],
)
def test_other_kinds_are_refused_from_the_config(config, cause):
    with pytest.raises(SetupError, match=f"{cause}.*; use a GGUF file"):
        check_quantisation("model", {"quantization_config": config})
