"""The wheel, and pip's other ways in."""

import subprocess
import venv
import zipfile

import httpx
import pytest
from packaging.utils import parse_wheel_filename
from scikit_build_core.build import build_wheel

from testing.api import Api, H, user
from testing.processes import ROOT


def test_a_wheel_has_the_sources_and_pages_and_nothing_that_was_built_here(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    name = build_wheel(str(tmp_path), {"wheel.cmake": "false", "wheel.platlib": "true"})
    packed = {path for path in zipfile.ZipFile(tmp_path / name).namelist() if "-info/" not in path}
    sources = {
        str(path.relative_to(package.parent))
        for package in (ROOT / "services/bellpull", ROOT / "schemas/bellpull_schemas")
        for path in package.rglob("*.*")
        if path.suffix not in (".pyc", ".pyi", ".so")
    }
    assert packed == sources


@pytest.fixture(scope="module")
def wheel():
    subprocess.run([ROOT / "scripts/wheel"], check=True)
    (path,) = (ROOT / "dist").glob("bellpull-*.whl")
    return path


@pytest.mark.full
def test_the_wheel_is_for_every_python_and_every_x86_processor(wheel):
    for tag in parse_wheel_filename(wheel.name)[3]:
        assert (tag.interpreter, tag.abi, tag.platform[:10]) == ("cp311", "abi3", "manylinux_")
    core = zipfile.ZipFile(wheel).read("bellpull/_core.abi3.so")
    assert all(name in core for name in (b"avx512bw", b"avx2", b"portable"))
    assert b"build/tools" not in core, "it would load libraries from there"


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "folder", "git"])
def test_an_installed_command_works_outside_the_checkout(
    request, processes, tiny, tmp_path, source
):
    if source == "wheel":
        target = ["--only-binary=:all:", request.getfixturevalue("wheel")]
    else:
        target = [ROOT if source == "folder" else f"git+{ROOT.as_uri()}"]
    venv.create(tmp_path / "venv", with_pip=True)
    scripts = tmp_path / "venv/bin"
    subprocess.run([scripts / "pip", "install", "-q", *target], check=True)
    command = (scripts / "bellpull", "serve", "-m", tiny, "--port", 0)
    server = processes.start(*command, env={"PYTHONPATH": "", "PATH": ""}, cwd=tmp_path)
    assert Api(server.ready()).ask(H, messages=user("a"), max_tokens=1)["model"] == tiny.name
    assert httpx.get(server.url).is_success
