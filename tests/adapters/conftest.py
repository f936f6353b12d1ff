import pytest

from tests.support.adapters import write_adapter

KINDS = {
    "wide": {"r": 16},
    "usual": {"target_modules": ["q_proj", "v_proj"]},
    "odd": {
        "r": 3,
        "use_rslora": True,
        "target_modules": ["k_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"down_proj": 37},
        "alpha_pattern": {"1.mlp.up_proj": 2},
        "lora_alpha": 4,
    },
}


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """For the tiny model, by name."""
    root = tmp_path_factory.mktemp("adapters")
    kinds = enumerate(KINDS.items())
    return {name: write_adapter(tiny, root / name, seed, **kind) for seed, (name, kind) in kinds}
