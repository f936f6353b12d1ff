"""`bellpull inspect`, and the sizes that the manual gives."""

import json
import re
import subprocess

import gguf
import pytest

from bellpull import _core
from bellpull.engine.loading.weights.pre_tokenizers import PRE_TOKENIZERS
from testing.blocks import ALL_TYPES
from testing.processes import BELLPULL, ROOT
from tests.support.models import convert

MANUAL = (ROOT / "docs/formats.md").read_text()
TUNED = ["Q4_K", "Q5_K", "Q6_K", "Q3_K", "Q5_0", "IQ4_XS", "IQ4_NL", "IQ3_S", "MXFP4"]


def inspect(*arguments):
    command = [*BELLPULL, "inspect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_json_gives_the_types_and_each_stages_memory(tiny, tmp_path):
    path, _ = convert(tiny, tmp_path / "mixed.gguf", ["Q8_0", "Q4_K", "F16"])
    result = inspect(path, "--json", "--device", "cpu", "--layer-split", "1", "--kv-tokens", "4096")
    found = json.loads(result.stdout)
    assert (result.returncode, found["family"], found["fits"]) == (0, "llama", True)
    matrices = [t for t in gguf.GGUFReader(path).tensors if len(t.shape) == 2]
    assert len(found["types"]) == 3
    for kind in found["types"]:
        own = [tensor for tensor in matrices if tensor.tensor_type.name == kind["type"]]
        assert kind["matrices"] == len(own)
        assert kind["file_bytes"] == sum(tensor.n_bytes for tensor in own)
    assert [stage["device"] for stage in found["stages"]] == ["cpu", "cpu"]
    per_layer = 2 * 2 * (32 + 1) * 2  # keys and values, heads, head size and a scale, bytes
    assert [(s["kv_bytes_per_token"], s["cache_bytes"]) for s in found["stages"]] == [
        (layers * per_layer, layers * per_layer * 4096) for layers in (1, 3)
    ]
    held = sum(stage["weight_bytes"] for stage in found["stages"])
    assert held == sum(kind["memory_bytes"] for kind in found["types"])


def test_the_table_says_why_a_model_does_not_fit(tiny_moe):
    result = inspect("-m", tiny_moe, "--quantize", "q8_0", "--kv-tokens", 10**12)
    assert result.returncode == 1
    for text in ("granitemoe in safetensors", "40 of 40 experts", "F32 as Q8_0"):
        assert text in result.stdout
    assert "It does not fit: --kv-tokens 1000000000000 needs" in result.stdout


@pytest.mark.parametrize(("arguments", "cause"), [([], "name a model"), (["no.gguf"], "not exist")])
def test_a_missing_model_gets_one_line(arguments, cause):
    result = inspect(*arguments)
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*{cause}.*\n", result.stderr)


def bits(kind):
    """For each weight of a large matrix: in the file, and in memory."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return 8 * block_bytes / size, 8 * _core.held_bytes(_core.TensorType[kind], 32, 4096) / (
        32 * 4096
    )


def test_the_manual_has_every_types_size_and_every_pre_tokenizer():
    assert sorted(_core.TensorType.__members__) == sorted(ALL_TYPES)
    for kind in ALL_TYPES:
        stored, held = bits(kind)
        assert f"| {kind} | {stored:.2f} | {held:.2f} | {held / stored:.2f} |" in MANUAL
    tokenizers = (ROOT / "docs/tokenizers.md").read_text()
    assert [name for name in PRE_TOKENIZERS if f"`{name}`" not in tokenizers] == []


@pytest.mark.parametrize("kind", TUNED)
def test_a_common_type_stays_near_its_size_in_the_file(kind):
    stored, held = bits(kind)
    assert held <= 1.35 * stored
