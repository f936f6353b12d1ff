"""What only shows at size: offsets past 32 bits, 512 experts, and a context past the indexer's."""

import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from testing.core import Core, add_span, new_window, relative_error
from testing.processes import ROOT
from tests.support.cache import downloaded
from tests.support.families import TOLERANCE
from tests.support.models import reference, reference_logits
from tests.support.real_widths import last_logits, write_real_widths

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]


def test_two_layers_of_qwen3_8_at_its_published_widths(tmp_path):
    tokens, count = np.random.default_rng(0).integers(248_320, size=2400).tolist(), 32
    folder = write_real_widths(tmp_path / "model", tokens)
    try:
        expected, core = last_logits(folder, tokens, count), Core(folder, expert_slots=64)
        for start in range(0, len(tokens) - count, 592):
            chunk = tokens[start : start + 592]
            core.run(add_span(new_window(), chunk, start, range(151), (), 0, (), tokens))
        found = core.logits(tokens, [count - 2, 1, 1], start=len(tokens) - count)
    finally:
        shutil.rmtree(folder)  # it takes 13 GB
    # A rounding may tip a row's choice of experts, or of positions.
    assert np.median(list(map(relative_error, found, expected))) < TOLERANCE


def test_smollm3_on_its_real_weights():
    folder = downloaded("HuggingFaceTB/SmolLM3-3B")
    text = (ROOT / "LICENSE").read_text()[1500:]
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:160]
    expected = reference_logits(reference(folder), tokens)
    assert relative_error(Core(folder).logits(tokens), expected) < TOLERANCE
