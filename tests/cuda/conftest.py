"""The back end runs under the host shim, or with BELLPULL_TEST_GPU=1 on this machine's GPUs."""

import ctypes
import os
import zlib

import pytest

from bellpull.engine.loading import devices
from tests.cuda.builds import build_for_host


class Counts(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in (
            *("launches", "graphs", "replays", "waits", "peer_copies", "pinned_bytes"),
            *("copies", "kernels"),
        )
    )


class Shim:
    """See tests/cuda/shim/machine.cpp for its settings."""

    def __init__(self, path, monkeypatch):
        self._library, self._monkeypatch = ctypes.CDLL(path), monkeypatch
        self.env = {devices.LIBRARY_VARIABLE: str(path)}
        monkeypatch.setenv(devices.LIBRARY_VARIABLE, str(path))

    def configure(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"SHIM_{name.upper()}", str(value))
        self._library.shim_configure()

    def counts(self):
        counts = Counts()
        self._library.shim_counts(ctypes.byref(counts))
        return counts


@pytest.fixture(scope="session")
def shim_path():
    return build_for_host("shim") / "libshim.so"


@pytest.fixture
def shim(shim_path, monkeypatch, request):
    """Each test has its own order of threads, the same in every run."""
    made = Shim(shim_path, monkeypatch)
    made.configure(seed=zlib.crc32(request.node.name.encode()))
    return made


@pytest.fixture
def gpu_env(request):
    """For a server that is to find the same GPUs."""
    if os.environ.get("BELLPULL_TEST_GPU"):
        return {
            name: value for name, value in os.environ.items() if name == devices.LIBRARY_VARIABLE
        }
    return request.getfixturevalue("shim").env


@pytest.fixture
def gpu(gpu_env):
    return devices.find_gpus()[0]


@pytest.fixture
def two_gpus(gpu_env):
    """As --device takes them. Without a second GPU of the first one's kind, it is named twice."""
    gpus = devices.find_gpus()
    return f"cuda:0,{[gpu for gpu in gpus if gpu.numerics == gpus[0].numerics][-1].name}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu_env" in item.fixturenames:
            item.add_marker("gpu")
