"""Bellpull for 64-bit Arm, to run under qemu-user: conda-forge's Python, PyPI's wheels, and the
core from Debian's cross compiler."""

import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

import nanobind
from filelock import FileLock

from testing.processes import ROOT, tool

FOLDER = ROOT / "build" / "arm"
PYTHON, WHEELS, CORE, PROJECT = (FOLDER / name for name in ("python", "wheels", "core", "project"))
VERSION = "{}.{}".format(*sys.version_info)
SYSTEM = "/usr/aarch64-linux-gnu"  # the C library that comes with the cross compiler
NOT_FOR_ARM = shutil.ignore_patterns("*.so")


def run(*command):
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True)


def fetch_python():
    if not (PYTHON / "bin" / "python").exists():
        packages = ["--platform=linux-aarch64", f"python={VERSION}", "libstdcxx"]
        run(sys.executable, "scripts/conda_install.py", PYTHON, *packages)


def fetch_wheels():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [
        *project["dependencies"],
        "filelock",
        "hypothesis",
        "pytest",
        "pytest-asyncio",
        "pytest-timeout",
    ]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 35)]
    options = ["--quiet", "--constraint=constraints.txt", "--only-binary=:all:", *platforms]
    shutil.rmtree(WHEELS, ignore_errors=True)
    run(sys.executable, "-m", "pip", "install", "--target", WHEELS, *options, *wanted)


def build_project():
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": tool("aarch64-linux-gnu-g++"),
        "CMAKE_BUILD_TYPE": "Release",
        "BELLPULL_WERROR": "ON",
        "BELLPULL_CUDA": "OFF",
        "BELLPULL_TESTING": "ON",
        "CMAKE_CROSSCOMPILING_EMULATOR": f"{tool('qemu-aarch64')};-L;{SYSTEM}",
        "Python_EXECUTABLE": PYTHON / "bin" / "python",
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    run(tool("cmake"), "-B", CORE, "-G", "Ninja", *(f"-D{k}={v}" for k, v in settings.items()))
    run(tool("cmake"), "--build", CORE, "-j", 2)
    shutil.rmtree(PROJECT, ignore_errors=True)
    for package in ("services/bellpull", "schemas/bellpull_schemas"):
        shutil.copytree(ROOT / package, PROJECT / (ROOT / package).name, ignore=NOT_FOR_ARM)
    run(tool("cmake"), "--install", CORE, "--prefix", PROJECT)
    (PROJECT / "bellpull.dist-info").mkdir()  # where the server reads its version
    (PROJECT / "bellpull.dist-info/METADATA").write_text(
        distribution("bellpull").read_text("METADATA")
    )


def install(run_id):
    """Once in a run, or a second worker would replace the files under the first one's tests."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    stamp = FOLDER / "installed"
    with FileLock(FOLDER / "lock"):
        if not stamp.exists() or stamp.read_text() != run_id:
            fetch_python()
            fetch_wheels()
            build_project()
            stamp.write_text(run_id)


def python_on(cpu):
    """The command that starts that Python on an emulated processor."""
    # The host may have set a kind of processor for NumPy's BLAS.
    variables = ["-E", f"PYTHONPATH={PROJECT}:{WHEELS}:{ROOT}", "-U", "OPENBLAS_CORETYPE"]
    return [tool("qemu-aarch64"), "-cpu", cpu, "-L", SYSTEM, *variables, PYTHON / "bin" / "python"]
