"""What holding a real model's quantised weights costs, beside what quantising them cost."""

import shutil

import pytest
from tokenizers import Tokenizer

from testing.core import Core
from tests.support.accuracy import PROSE, compare_logits
from tests.support.cache import downloaded
from tests.support.quantised import awq, fp8, gptq, quantise_folder

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCHEMES = {
    "FP8": fp8([128, 128]),
    "AWQ": awq(64),
    "GPTQ": gptq(4, 64),
    "GPTQ with desc_act": gptq(4, 64, desc_act=True),
}


def logits(folder, tokens):
    return Core(folder).logits(tokens[:-1], [250] * 4)


@pytest.fixture(scope="module")
def original():
    folder = downloaded(MODEL)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROSE).ids[:1001]
    return folder, tokens, logits(folder, tokens)


@pytest.mark.parametrize("name", SCHEMES)
def test_little_is_added_to_the_files_own_error(original, tmp_path, name):
    source, tokens, expected = original
    folder, floats = quantise_folder(source, tmp_path, SCHEMES[name])
    as_floats, as_held = logits(floats, tokens), logits(folder, tokens)
    for large in (folder, floats):
        shutil.rmtree(large)
    print(f"\n{name}: as floats, then as held, from the original; then as held, from floats")
    own = compare_logits(as_floats, expected, tokens)[1]
    total = compare_logits(as_held, expected, tokens)[1]
    added = compare_logits(as_held, as_floats, tokens)[1]
    assert added < 0.002 + 0.05 * own
    assert total < 0.002 + 1.1 * own
