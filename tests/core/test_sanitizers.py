import subprocess

import pytest

from tests.support.processes import ROOT, tool


@pytest.mark.parametrize(
    "sanitizer", ["thread", pytest.param("address,undefined", marks=pytest.mark.full)]
)
def test_the_core_is_clean_under(sanitizer, tmp_path):
    build = ROOT / "build" / sanitizer.partition(",")[0]
    configure = ["-S", ROOT, "-B", build, "-G", "Ninja", f"-DBELLPULL_SANITIZE={sanitizer}"]
    subprocess.run([tool("cmake"), *configure], check=True)
    subprocess.run([tool("cmake"), "--build", build], check=True)
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    command = ["setarch", "-R", build / "threads", tmp_path / "weights"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stderr, result.stdout, result.returncode) == ("", "148 tokens agree\n", 0)
