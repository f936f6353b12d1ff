from testing.core import Core, relative_error
from tests.support.families import TOKENS
from tests.support.models import reference, reference_logits
from tests.support.published import gguf_with_factors


def test_each_nvfp4_matrix_is_multiplied_by_its_factor(gpu, tiny, tmp_path):
    weights = gguf_with_factors(tiny, path := tmp_path / "model.gguf")
    expected = reference_logits(reference(tiny, weights), TOKENS[:8])
    assert relative_error(Core(path, device="cuda").logits(TOKENS[:8]), expected) < 0.01
