"""Recurrent layers take wrong drafts back, and a model's own draft layer guesses as it should."""

import numpy as np
import pytest

from bellpull import _core
from bellpull.engine.loading.plan import plan_and_download
from bellpull.engine.loading.settings import EngineSettings
from bellpull_schemas.window import Span
from testing.core import Core, add_span, new_window
from tests.support.draft_layers import Reference, add_draft_layer
from tests.support.drafting import assert_wrong_drafts_leave_no_trace, drafted
from tests.support.families import TOKENS, write_family


@pytest.mark.parametrize("kernels", _core.instruction_sets())
@pytest.mark.parametrize("name", ["qwen3_5", "qwen4"])
def test_wrong_drafts_leave_no_trace(family, name, kernels):
    assert_wrong_drafts_leave_no_trace(Core(family(name), kernels, cuts=[1]), 60)


def test_more_drafts_than_a_state_keeps_are_refused(family):
    window = add_span(new_window(), TOKENS[:9], 0, [0], state=0)
    window.spans = [Span(0, 0, 9, drafts=8)]
    assert "too many drafts" in Core(family("qwen3_5")).run(window)[0].error.message


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "qwen4"])
def test_a_draft_layer_agrees_with_the_reference_and_changes_no_logit(family, tmp_path, name):
    folder = write_family(tmp_path / "model", name)
    expected = Reference(folder, add_draft_layer(folder, name))
    core = Core(folder)
    found = drafted(core, TOKENS[:70])
    assert [drafts for _, drafts in found] == [expected.drafts(known, 3) for known, _ in found]
    assert np.array_equal(core.logits(TOKENS), Core(family(name)).logits(TOKENS))
    slots = 4 if core.experts else None
    assert drafted(Core(folder, cuts=[2], expert_slots=slots), TOKENS[:70]) == found


def test_a_draft_layer_that_does_not_fit_is_left_out(tmp_path, caplog):
    folder = write_family(tmp_path / "model", "qwen3_5")
    add_draft_layer(folder, "qwen3_5_moe")
    assert plan_and_download(EngineSettings(str(folder))).model.weights.model.draft is None
    assert "the draft layer of model is left out" in caplog.text
