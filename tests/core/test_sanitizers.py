import subprocess

import pytest

from tests.support.cache import cmake_build


@pytest.mark.parametrize(
    "sanitizer", ["thread", pytest.param("address,undefined", marks=pytest.mark.full)]
)
def test_the_core_is_clean_under(sanitizer, tmp_path):
    build = cmake_build(sanitizer.partition(",")[0], "threads", BELLPULL_SANITIZE=sanitizer)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", "-R", build / "threads", tmp_path / "weights"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stderr, result.stdout, result.returncode) == ("", "74 tokens agree\n", 0)
