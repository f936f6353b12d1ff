"""GGUF files as they are published, where today's converter writes them otherwise."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from testing.core import Core, relative_error
from tests.support.families import TOKENS, TOLERANCE, YARN, write_family
from tests.support.models import finish, reference, reference_logits

ROPE = YARN | {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
ROPE |= {"original_max_position_embeddings": 512}


def write_older_deepseek(folder, path, experts):
    """With the expansion in one matrix, and no keys for groups of experts or for YaRN's betas."""
    writer = gguf.GGUFWriter(path, "deepseek2")
    keys = {
        **{"block_count": 2, "context_length": 2048, "embedding_length": 128},
        **{"feed_forward_length": 192, "attention.head_count": 4, "attention.key_length": 48},
        **{"attention.value_length": 48, "attention.layer_norm_rms_epsilon": 1e-5},
        **{"attention.q_lora_rank": 96, "attention.kv_lora_rank": 64, "rope.dimension_count": 16},
        **{"expert_count": experts, "expert_used_count": 3, "expert_feed_forward_length": 32},
        **{"expert_shared_count": 2, "expert_weights_scale": 1.5, "expert_weights_norm": True},
        **{"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0},
        **{"rope.scaling.original_context_length": 512, "rope.scaling.yarn_log_multiplier": 0.1},
    }
    for key, value in keys.items():
        writer.add_key_value(f"deepseek2.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, 2)
    weights = load_file(folder / "model.safetensors")
    for part in ("gate", "up", "down"):
        name = f"model.layers.1.mlp.experts.{{}}{part}_proj.weight"
        weights[name.format("")] = np.stack(
            [weights.pop(name.format(f"{n}.")) for n in range(experts)]
        )
    for name, values in weights.items():
        own = names.get_name(name.replace("_bias", ".bias"), try_suffixes=(".weight", ".bias"))
        writer.add_tensor(own, values)
    finish(writer)
    return path


@pytest.mark.parametrize(
    ("experts", "published"),
    [
        (256, {"n_group": 8, "topk_group": 4, "rope_parameters": ROPE}),
        (384, {"n_group": 1, "topk_group": 1, "rope_parameters": ROPE | {"beta_fast": 1.0}}),
    ],
    ids=["DeepSeek V3", "Kimi K2"],
)
def test_what_an_older_deepseek_file_lacks_is_as_published(tmp_path, experts, published):
    sizes = {"num_hidden_layers": 2, "n_routed_experts": experts, "moe_intermediate_size": 32}
    folder = write_family(tmp_path / "model", "deepseek", **sizes, **published)
    found = Core(write_older_deepseek(folder, tmp_path / "a.gguf", experts)).logits(TOKENS)
    errors = list(map(relative_error, found, reference_logits(reference(folder), TOKENS)))
    assert np.quantile(errors, 0.9) < TOLERANCE  # among so many experts, a few choices are ties
