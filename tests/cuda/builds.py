"""The CUDA back end, compiled for the tests."""

from tests.support.cache import cmake_build

SETTINGS = {"CMAKE_BUILD_TYPE": "Release", "BELLPULL_WERROR": "ON", "BELLPULL_SHIM": "ON"}


def build_for_host(target):
    """The folder with the shim's library and programs."""
    return cmake_build("shim", target, **SETTINGS, BELLPULL_CUDA="OFF") / "tests/cuda/shim"
