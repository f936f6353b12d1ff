"""The real build, with nvcc: what can be known of it without a GPU."""

import re
import subprocess
from pathlib import Path

import pytest

from bellpull.engine.loading import devices
from testing.processes import BELLPULL, ROOT, tool
from tests.cuda.builds import SETTINGS
from tests.support.cache import cmake_build

ARCHITECTURES = ("75", "90a")  # between them, they have every form of the kernels
OTHERS = ("80", "120")


@pytest.fixture(scope="module")
def built(request):
    """Warnings are errors here, and ptxas warns of every spill."""
    architectures = ARCHITECTURES + OTHERS * request.config.getoption("--full")
    return cmake_build(
        f"nvcc-{architectures[-1]}",
        "bellpull_cuda",
        **SETTINGS,
        BELLPULL_CUDA="ON",
        CMAKE_CUDA_COMPILER=tool("nvcc"),
        CMAKE_CUDA_ARCHITECTURES=";".join(f"{a}-real" for a in architectures),
        CMAKE_CUDA_FLAGS="--keep",
    )


@pytest.mark.parametrize(
    "architecture", [*ARCHITECTURES, *(pytest.param(a, marks=pytest.mark.full) for a in OTHERS)]
)
def test_matmuls_and_attention_use_tensor_cores_and_nothing_adds_floats_atomically(
    built, architecture
):
    ptx = {p.name.split(".")[0]: p.read_text() for p in built.glob(f"*_{architecture}.ptx")}
    assert set(ptx) == {p.stem for p in (ROOT / "engine_core/backends/cuda").glob("*/*.cu")}
    shape = "m16n8k8" if architecture == "75" else "m16n8k16"
    for name in ("matmul", "attention", "prompt_attention"):
        assert f"mma.sync.aligned.{shape}.row.col.f32.f16.f16.f32" in ptx[name]
    tiled = "wgmma.mma_async" if architecture == "90a" else "ldmatrix"
    assert tiled in ptx["tiled_matmul"]
    for name in ("matmul", "tiled_matmul", "prompt_attention"):
        assert ("cp.async.cg" in ptx[name]) == (architecture != "75")
        assert ".local" not in ptx[name]
    atomics = re.findall(r"\b(?:atom|red)\.\S+", "".join(ptx.values()))
    assert {atomic.rsplit(".", 1)[1] for atomic in atomics} == {"u32"}


def test_hoppers_products_overlap(built, tmp_path):
    """ptxas only remarks on it when it runs them one by one."""
    ptx = built / "tiled_matmul.compute_90a.ptx"
    command = [tool("nvcc"), "-gencode=arch=compute_90a,code=sm_90a", "-cubin", "-Xptxas=-v", ptx]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "registers" in done.stderr
    assert "serialized" not in done.stderr


def test_a_spill_fails_that_build(built, tmp_path):
    commands = (built / "compile_commands.json").read_text()
    flags = re.search(r'"command": "(\S+nvcc .*?) -x cu -c (\S+/matmul.cu)', commands)
    command = re.sub(r'\\?"?--generate-code=\S+|--keep', "", flags[1]).split()
    # Eight blocks leave a thread 32 registers.
    source = Path(flags[2]).read_text().replace("(kThreads, 2)", "(kThreads, 8)")
    (tmp_path / "squeezed.cu").write_text(source)
    done = subprocess.run(
        [*command, "-arch=sm_80", "-cubin", "squeezed.cu"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode != 0
    assert b"spilled" in done.stderr


def test_without_a_gpu_it_serves_on_the_cpu_and_says_why(built, tiny, processes):
    library = built / "engine_core/backends/cuda/libbellpull_cuda.so"
    env = {devices.LIBRARY_VARIABLE: str(library), "CUDA_VISIBLE_DEVICES": ""}
    server = processes.bellpull("serve", "-m", tiny, "--device", "auto", env=env)
    insisting = processes.start(*BELLPULL, "serve", "-m", tiny, "--device", "cuda", env=env)
    server.ready()
    why = "(no NVIDIA driver is installed|CUDA sees no GPU)"
    assert re.search(f"not using the GPU: {why}", server.log)
    insisting.says(f"--device is cuda, but {why}")
    assert insisting.popen.wait(60) == 1
