"""Compiles the CUDA back end for the tests. Later runs compile only what has changed."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "build/tools/bin"


def nvcc():
    found = shutil.which("nvcc", path=f"{os.environ['PATH']}:/usr/local/cuda/bin:{TOOLS}")
    assert found, "nvcc is missing; scripts/test fetches it"
    return found


def build(name, target, *options):
    folder = ROOT / "build" / name
    settings = ("-DCMAKE_BUILD_TYPE=Release", "-DBELLPULL_WERROR=ON", "-DBELLPULL_SHIM=ON")
    for command in (
        ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *settings, *options],
        ["cmake", "--build", folder, "--target", target, "-j", str(os.cpu_count())],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder


def build_shim():
    return build("shim", "shim", "-DBELLPULL_CUDA=OFF") / "tests/cuda/shim/libshim.so"
