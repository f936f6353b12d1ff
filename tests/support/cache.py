"""What is slow to make is made once, for every worker and for later runs."""

import hashlib
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from testing.processes import ROOT, tool

BUILD = ROOT / "build"
CACHE = BUILD / "cache"
# With the file that asks for it, these decide what a folder holds.
RECIPES = (
    "constraints.txt",
    "testing/blocks.py",
    "tests/support/families.py",
    "tests/support/models.py",
)


def cached_folder(name, write):
    """The folder that `write` filled. Tests must copy it before they change it."""
    sources = [*(ROOT / path for path in RECIPES), Path(write.__code__.co_filename)]
    recipe = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder, stamp = CACHE / name, CACHE / f"{name}.recipe"
    with FileLock(CACHE / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != recipe:
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            write(folder)
            stamp.write_text(recipe)
    return folder


def downloaded(repo):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model*.safetensors", "vocab.txt", "*.model"]
    return Path(snapshot_download(repo, allow_patterns=wanted, ignore_patterns="onnx/*"))


def cmake_build(name, target, **settings):
    """The build folder, after compiling what has changed."""
    folder = BUILD / name
    options = [f"-D{key}={value}" for key, value in settings.items()]
    with FileLock(BUILD / f"{name}.lock"):
        for arguments in (
            ["-S", ROOT, "-B", folder, "-G", "Ninja", *options],
            ["--build", folder, "--target", target],
        ):
            done = subprocess.run([tool("cmake"), *arguments], capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    return folder
