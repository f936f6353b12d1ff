"""A memory limit for the servers that a benchmark starts. It needs the right to make a cgroup."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from bellpull.errors import SetupError


def _own_group() -> tuple[Path, str]:
    """This process's memory cgroup, and the name of a limit's file in its version."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    groups = {controllers: path.lstrip("/") for _, controllers, path in lines}
    if "memory" in groups:
        return Path("/sys/fs/cgroup/memory", groups["memory"]), "memory.limit_in_bytes"
    return Path("/sys/fs/cgroup", groups[""]), "memory.max"


@contextlib.contextmanager
def memory_limit(mib: int) -> Iterator[tuple[str, ...]]:
    """Gives the words that put a command under the limit, which counts its page cache too."""
    parent, limit = _own_group()
    group = parent / f"bellpull-benchmark-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / limit).write_text(str(mib << 20))
        except OSError as error:
            raise SetupError(f"cannot limit memory under {parent}; run as root: {error}") from None
        yield ("sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs"))
