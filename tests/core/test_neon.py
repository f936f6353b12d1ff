"""The core cross-compiled for 64-bit Arm, under qemu-user.

Needs Debian's g++-aarch64-linux-gnu and qemu-user.
"""

import subprocess
import sys

import gguf
import nanobind
import numpy as np
import pytest

from bellpull.engine.weights.codebooks import codebook_of
from tests.support.blocks import ALL_TYPES, whole_rows, write_matrix
from tests.support.processes import ROOT, tool

pytestmark = pytest.mark.full
COMPILER = "aarch64-linux-gnu-g++"


@pytest.fixture(scope="module")
def emulated():
    build = ROOT / "build" / "arm"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": tool(COMPILER),
        "CMAKE_BUILD_TYPE": "Release",
        "BELLPULL_WERROR": "ON",
        "BELLPULL_CUDA": "OFF",
        "CMAKE_CROSSCOMPILING_EMULATOR": "env",  # it only runs this machine's Python
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-static", "-DBELLPULL_NEON"]
    sources = [
        "-Iengine_core",
        "tests/core/emulated.cpp",
        build / "libcore.a",
        build / "libcommon.a",
    ]
    for command in (
        [tool("cmake"), "-B", build, "-G", "Ninja", *defines],
        [tool("cmake"), "--build", build, "--target", "core", "-j", "2"],
        [tool(COMPILER), *flags, *sources, "-o", build / "emulated"],
    ):
        subprocess.run(command, cwd=ROOT, check=True)

    def run(cpu, *arguments):
        command = [tool("qemu-aarch64"), "-cpu", cpu, build / "emulated", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout

    return run


@pytest.mark.parametrize(("cpu", "kernels"), [("neoverse-n1", "neon"), ("cortex-a72", "portable")])
def test_the_kernels_follow_the_processor_and_vectors_agree_with_scalars(emulated, cpu, kernels):
    assert emulated(cpu).decode() == f"{kernels}, 0 wrong\n"


@pytest.mark.parametrize("kind", ALL_TYPES)
def test_products_are_right_and_a_row_ignores_its_neighbours(emulated, tmp_path, kind):
    _, weights = write_matrix(tmp_path / "weights", kind, 40, 1280)
    rows = whole_rows(55, 1280)
    rows.tofile(tmp_path / "in")
    if book := codebook_of(kind):
        np.array(book.levels, "i1").tofile(tmp_path / "levels")
        (tmp_path / "grid").write_bytes(book.grid)
    output = emulated("neoverse-n1", tmp_path, gguf.GGMLQuantizationType[kind].value, 40, 1280)
    found, fewer = np.split(np.frombuffer(output, "f4").reshape(-1, 40), [55])
    expected = rows.astype("f8") @ weights.T.astype("f8")
    assert np.abs(found - expected).max() < 2e-5 * expected.std()
    assert np.array_equal(fewer, np.concatenate([found[:count] for count in range(1, 14)]))
