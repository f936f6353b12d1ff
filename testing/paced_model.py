"""A model of paced stages, which sleep instead of computing.

With it the real scheduler, stage threads, allocator and gateway can be measured and tested at
depths and speeds that the machine at hand does not have.
"""

import json

from bellpull import _core, _testing
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.executor.local import LocalExecutor
from bellpull.engine.kv_cache.pages import pages_for
from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.loaded_model import LoadedModel
from bellpull.engine.loading.weights.checkpoint import Vocabulary
from bellpull_schemas.cards import ModelCard

WORDS = 1000
CONTEXT = 8192


def paced_card() -> ModelCard:
    """Token n is " wn". Any other word is token 0."""
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    vocabulary = {f"▁w{n}": n for n in range(WORDS)}
    tokenizer = {
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "▁w0"},
    }
    template = "{% for message in messages %} {{ message.content }}{% endfor %}"
    return make_card(Vocabulary(json.dumps(tokenizer), template, "", "", frozenset()), WORDS)


def paced_model(
    config: SchedulerConfig,
    paces: list[_testing.Pace],
    name: str = "paced",
    kv_tokens: int | None = None,
    vocabulary: int = WORDS,
) -> LoadedModel:
    stages = [_testing.paced_stage(pace, vocabulary) for pace in paces]
    executor = LocalExecutor(_core.Pipeline(stages))
    return LoadedModel(
        name=name,
        card=paced_card(),
        fingerprint="paced",
        eos_tokens=frozenset(),
        context=CONTEXT,
        pools=PoolSizes(pages_for(kv_tokens or config.slots * CONTEXT)),
        config=config,
        executor=executor,
        warm_up=executor.warm_up(vocabulary),
    )
