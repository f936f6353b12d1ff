"""Another system is told at once what is supported. Its name is simulated."""

import os
import subprocess
import sys

import pytest

from testing.processes import ROOT


def assert_refused(done):
    assert done.returncode != 0
    assert all(words in done.stdout for words in ("runs on Linux", "Docker", "WSL"))


def run(*command, **env):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, **streams)


@pytest.mark.parametrize("system", ["Darwin", "MINGW64_NT-10.0"])
@pytest.mark.parametrize("script", ["serve", "test", "lint", "wheel"])
def test_by_the_scripts(tmp_path, script, system):
    (tmp_path / "uname").write_text(f"#!/bin/sh\necho {system}\n")
    (tmp_path / "uname").chmod(0o755)
    assert_refused(run(ROOT / "scripts" / script, "--help", PATH=f"{tmp_path}:/usr/bin:/bin"))


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_by_pip_before_it_compiles_anything(platform, tmp_path):
    program = f"""
import sys, scikit_build_core.build as backend, scikit_build_core.build.wheel
sys.platform = {platform!r}
backend.get_requires_for_build_wheel()
backend.prepare_metadata_for_build_wheel({str(tmp_path)!r})
"""
    assert_refused(run(sys.executable, "-c", program))
