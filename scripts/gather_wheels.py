"""Downloads the wheels that scripts/test-gpu needs on a machine with no network.

`pip download` alone would also fetch torch and its gigabytes of CUDA libraries, so this follows the
dependencies itself, and stops at what that machine has.
"""

import argparse
import platform
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterator
from pathlib import Path

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

WHEELS = Path("build/wheels")
ALWAYS_THERE = ("torch", "transformers")
GLIBC_MINORS = range(17, 35)  # up to Ubuntu 22.04 and RHEL 9


def download(wanted: list[Requirement], python: str) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--quiet", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python}", f"--dest={WHEELS}"]
    command += [f"--platform={tag}_{platform.machine()}" for tag in tags]
    subprocess.run([*command, "-c", "constraints.txt", *(w.name for w in wanted)], check=True)


def applicable(lines: list[str], python: str, extras: set[str]) -> Iterator[Requirement]:
    versions = {"python_version": python, "python_full_version": f"{python}.0"}
    for requirement in map(Requirement, lines):
        marker = requirement.marker
        if not marker or any(marker.evaluate(versions | {"extra": e}) for e in {"", *extras}):
            yield requirement


def needs_of(requirement: Requirement, python: str) -> Iterator[Requirement]:
    name = canonicalize_name(requirement.name)
    (wheel,) = (path for path in WHEELS.iterdir() if parse_wheel_filename(path.name)[0] == name)
    (info,) = (p for p in zipfile.Path(wheel).iterdir() if p.name.endswith(".dist-info"))
    lines = parse_email((info / "METADATA").read_bytes())[0].get("requires_dist", [])
    return applicable(lines, python, requirement.extras)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/test-gpu gather", description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's version of Python")
    parser.add_argument("--has", type=Path, help="a file of its `pip list --format=freeze`")
    options = parser.parse_args()
    listed = [
        line.partition("==") for line in (options.has.read_text().split() if options.has else ())
    ]
    has = {canonicalize_name(name): version for name, _, version in listed}
    seen = set(ALWAYS_THERE)

    def is_lacking(requirement: Requirement) -> bool:
        version = has.get(canonicalize_name(requirement.name))
        return version is None or bool(requirement.extras) or version not in requirement.specifier

    project = tomllib.loads(Path("pyproject.toml").read_text())
    lines = project["build-system"]["requires"] + project["project"]["dependencies"]
    lines += project["project"]["optional-dependencies"]["gpu-tests"]
    shutil.rmtree(WHEELS, ignore_errors=True)
    wanted = list(applicable(lines, options.python, set()))
    while wanted := [w for w in wanted if w.name not in seen and is_lacking(w)]:
        download(wanted, options.python)
        seen.update(w.name for w in wanted if not w.extras)
        wanted = [need for w in wanted for need in needs_of(w, options.python)]
    size = sum(path.stat().st_size for path in WHEELS.iterdir())
    print(f"Copy this checkout, with {WHEELS} ({size / 2**20:.0f} MiB), to the GPU's machine.")


if __name__ == "__main__":
    main()
