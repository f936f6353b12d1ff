"""The peers' kernels, built for AVX2: python -m benchmarks.avx2 PEERS

A peer keeps all its kernels in ggml's shared libraries, so only those are built again.
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil

OPTIONS = ("CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=OFF", "LLAMA_CURL=OFF", "LLAMA_OPENSSL=OFF")
LIBRARIES_ONLY = ("LLAMA_BUILD_SERVER=OFF", "LLAMA_BUILD_TOOLS=OFF", "LLAMA_BUILD_TESTS=OFF")
SETS = tuple(f"GGML_{name}=ON" for name in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C"))


def _folder(peers: Path, build: str) -> Path:
    return peers.resolve() / "peers" / f"{build}-avx2"


def build_kernels(peers: Path, build: str) -> dict[str, str]:
    """Returns the environment in which the peer's server loads them."""
    folder = _folder(peers, build)
    if not (folder / "build.ninja").exists():
        options = (f"-D{option}" for option in (*OPTIONS, *LIBRARIES_ONLY, *SETS))
        command = ["cmake", "-S", str(peers / "src" / build), "-B", str(folder), "-G", "Ninja"]
        subprocess.run([*command, *options], check=True, stdout=sys.stderr)
    subprocess.run(["ninja", "-C", folder, "ggml"], check=True, stdout=subprocess.DEVNULL)
    places = {str(library.parent) for library in folder.rglob("libggml*.so")}
    return {"LD_LIBRARY_PATH": os.pathsep.join(places)}


def check_loaded(peers: Path, build: str, pid: int) -> None:
    loaded = [Path(m.path) for m in psutil.Process(pid).memory_maps() if "libggml" in m.path]
    if not loaded or not all(path.is_relative_to(_folder(peers, build)) for path in loaded):
        raise RuntimeError(f"{build} did not load its AVX2 kernels; build it with shared libraries")


if __name__ == "__main__":
    for name in ("llama", "ik"):
        build_kernels(Path(sys.argv[1]), name)
