"""What leaves a process as bytes, a hand-off or a page, gives the same bits where it arrives."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from bellpull.engine.loading.costs import stage_bytes
from bellpull_schemas.window import Export, Import, Pool, Window
from testing.core import Core, add_output, add_span, floats_of, new_window
from tests.support.families import FAMILIES, TOKENS

PROMPT, STORED = TOKENS[:56], 48


def whole_prompt():
    window = add_span(new_window(keep_logits=True), PROMPT, 0, range(4), range(4), 0)
    for row in range(len(PROMPT)):
        add_output(window, row, row + 1)
    return window


def check_handoff(folder, **options):
    window = whole_prompt()
    for stage in range(3):
        sent = msgspec.msgpack.decode(msgspec.msgpack.encode(window), type=Window)
        (result,) = Core(folder, cuts=[1, 2], part=slice(stage, stage + 1), **options).run(sent)
        window = replace(window, handoffs=result.handoffs)
    assert np.array_equal(floats_of([result]), Core(folder, **options).logits(PROMPT))


def check_transfer(folder, cache_type="f16", **options):
    """From one stage into two, and into other entries of the pools."""
    source = Core(folder, cache_type=cache_type, **options)
    target = Core(folder, cuts=[1], cache_type=cache_type, **options)
    model, on_gpu = source.model, options.get("device") == "cuda"
    source.logits(PROMPT[:STORED], pages=[0, 1, 2], state=0)
    pools = [Pool.PAGES, *[Pool.SLIDING_PAGES] * bool(model.sliding_window)]
    exports = [Export(pool, page) for pool in pools for page in range(3)]
    exports += [Export(Pool.STATES, 0)] * model.is_recurrent
    (result,) = source.run(new_window(exports=exports))
    imports = []
    for export, (whole,) in zip(exports, result.exported, strict=True):
        cut = stage_bytes(0, model.layers[:1], cache_type, on_gpu).entry_bytes(export.pool)
        assert len(whole) == stage_bytes(0, model.layers, cache_type, on_gpu).entry_bytes(
            export.pool
        )
        imports.append(Import(export.pool, export.entry + 5, [whole[:cut], whole[cut:]]))
    assert target.run(new_window(imports=imports))[0].error is None
    found = target.logits(PROMPT, pages=[5, 6, 7, 8], start=STORED, state=5)
    assert np.array_equal(found, source.logits(PROMPT)[STORED:])


@pytest.mark.parametrize("name", FAMILIES)
def test_three_processes_have_the_logits_of_one(family, name):
    check_handoff(family(name))


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize("name", FAMILIES)
def test_exported_entries_go_on_under_another_split(family, name, cache_type):
    check_transfer(family(name), cache_type)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"handoffs": []}, "hand-off is missing"),
        ({"handoffs": [bytes(4 * 128 * 55)]}, "does not fit its window"),
        ({"handoffs": [bytes(4 * 128 * 56 + 1)]}, "not whole floats"),
        ({"imports": [Import(Pool.PAGES, 0, [b"short"])]}, "another size"),
        ({"imports": [Import(Pool.PAGES, 0, [])]}, "another size"),
        ({"imports": [Import(Pool.PAGES, 512, [b""])]}, "outside its pool"),
        ({"exports": [Export(Pool.PAGES, -1)]}, "outside its pool"),
        ({"exports": [Export(Pool.STATES, 0)]}, "outside its pool"),
    ],
)
def test_bytes_that_do_not_fit_fail_their_window(family, change, cause):
    last = Core(family("llama3"), cuts=[1], part=slice(1, 2))
    good = replace(whole_prompt(), handoffs=[bytes(4 * 128 * 56)])
    fine, failed = last.run(good, replace(good, **change))
    assert fine.error is None
    assert cause in failed.error.message
