"""Encoders, pooling and adapters on the GPU."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from testing.core import Core, add_span, relative_error
from tests.support.adapters import with_adapters, write_adapter
from tests.support.encoders import write_qwen3_embedding, write_xlm_roberta
from tests.support.families import TOKENS
from tests.support.models import reference_logits, write_tiny
from tests.support.stack import stack
from tests.support.texts import TEXTS, cosines, scores_in, vectors_in

SHORT, PROMPT = [text[:24] for text in TEXTS[:4]], TOKENS[:12]
ON_GPU = {"device": "cuda", "kv_tokens": 512, "window_tokens": 32}


@pytest.mark.parametrize("write", [write_xlm_roberta, write_qwen3_embedding])
async def test_vectors_agree_and_have_the_same_bits_alone(gpu, tmp_path, write):
    async with stack(write(tmp_path), flags=ON_GPU) as client:
        found = vectors_in(await client.ask("/v1/embeddings", input=SHORT))
        alone = vectors_in(await client.ask("/v1/embeddings", input=SHORT[1]))
    assert cosines(found, SentenceTransformer(str(tmp_path)).encode(SHORT)).min() > 0.9999
    assert np.array_equal(alone[0], found[1])


async def test_scores_agree(gpu, tmp_path):
    async with stack(write_xlm_roberta(tmp_path, "rank"), flags=ON_GPU) as client:
        found = scores_in(await client.ask("/rerank", query="the", documents=SHORT))
    expected = CrossEncoder(str(tmp_path)).predict([("the", text) for text in SHORT])
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.005), ("q8_0", 0.05)])
def test_adapters_agree_with_peft_whatever_their_neighbours_use(gpu, tmp_path, quantize, tolerance):
    model = write_tiny(tmp_path / "model", num_hidden_layers=2)
    odd = {"r": 3, "target_modules": ["k_proj", "up_proj", "lm_head"]}
    folders = [
        write_adapter(model, tmp_path / "usual"),
        write_adapter(model, tmp_path / "odd", 1, **odd),
    ]
    core = Core(model, device="cuda", quantize=quantize, loras=folders)
    picked = core.picked(usual=1, odd=0.5)
    found = core.logits(PROMPT, adapters=picked)
    peft = with_adapters(model, dict(zip(folders, (1, 0.5), strict=True)))
    assert relative_error(found, reference_logits(peft, PROMPT)) < tolerance

    def neighbours(window):
        add_span(window, [7], 0, [100], adapters=core.picked(odd=1))
        add_span(window, [8], 0, [101])

    assert np.array_equal(
        core.logits(PROMPT, [9, 1, 1, 1], beside=neighbours, adapters=picked), found
    )
