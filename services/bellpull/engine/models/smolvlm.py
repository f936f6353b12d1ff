"""SmolVLM and Idefics3: Llama, behind the tower in vision/siglip.py."""

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.engine.models import llama
from bellpull.engine.models import transformer as t
from bellpull.engine.models.graph import ModelGraph
from bellpull.engine.models.reader import CheckpointReader, Size


class Config(t.Config, kw_only=True):
    num_attention_heads: Size = 32


def describe(checkpoint: Checkpoint) -> ModelGraph:
    reader = CheckpointReader(checkpoint)
    if reader.pooling:
        raise reader.unusable("a model that takes images cannot embed; leave --pooling out")
    c = reader.parse(reader.raw, Config)
    return t.decoder(reader, c, llama.layers(c, t.read_heads(reader, c)), takes_images=True)
