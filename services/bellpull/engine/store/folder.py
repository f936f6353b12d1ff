"""The store of --cache-dir: a file for each entry. Several engines may share the folder."""

import asyncio
import errno
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from bellpull.engine.store.base import Parts, StoreError
from bellpull.engine.store.format import HEADER_BYTES, VERSION, header_of, is_whole
from bellpull.errors import SetupError

FOLDER = f"pages-v{VERSION}"
# Holds the entries' total size. Whoever changes that locks it, and counts again if it is damaged.
LEDGER = "size"
UNFINISHED = "unfinished"
KEPT_SHARE = 0.9  # of the limit, after an eviction; listing the folder for each page would be slow
READ_THREADS = 2
BLOCK_BYTES = 4096
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")

T = TypeVar("T")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _on_disk(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


class FolderStore:
    def __init__(self, root: Path, size: int) -> None:
        self.size = size
        self._folder = root.expanduser().absolute() / FOLDER
        self._readers = ThreadPoolExecutor(READ_THREADS)
        self._finder = ThreadPoolExecutor(1)  # so that a look never waits behind others' reads
        self._writer = ThreadPoolExecutor(1)
        try:
            with self._ledger(fcntl.LOCK_NB) as ledger:  # the engine that has it may be frozen
                self._evict(ledger, self.size)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EAGAIN):  # these may pass
                raise SetupError(f"cannot use --cache-dir: {error}") from None

    async def find(self, keys: list[bytes]) -> list[bool]:
        return await self._run(self._finder, lambda: [self._path(key).exists() for key in keys])

    async def keep(self, keys: list[bytes]) -> list[bool]:
        return await self._run(self._writer, lambda: [self._touch(key) for key in keys])

    async def read(self, keys: list[bytes], sizes: list[int]) -> list[Parts | None]:
        reads = (self._run(self._readers, self._read, key, sizes) for key in keys)
        return await asyncio.gather(*reads)

    async def write(self, entries: dict[bytes, Parts]) -> float:
        def timed() -> float:
            began = time.thread_time()
            self._write_all(entries)
            return time.thread_time() - began

        return await self._run(self._writer, timed)

    async def close(self) -> None:
        for threads in (self._readers, self._finder, self._writer):
            threads.shutdown(wait=False, cancel_futures=True)

    async def _run(self, on: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(on, work, *arguments)
        except OSError as error:
            raise StoreError(f"--cache-dir {self._folder.parent}: {error.strerror}") from None

    def _path(self, key: bytes) -> Path:
        return self._folder / key.hex()

    def _touch(self, key: bytes) -> bool:
        try:
            os.utime(self._path(key))
        except FileNotFoundError:
            return False
        return True

    def _read(self, key: bytes, sizes: list[int]) -> Parts | None:
        with suppress(OSError), self._path(key).open("rb", buffering=0) as file:
            header, parts = file.read(HEADER_BYTES), [file.read(size) for size in sizes]
            if is_whole(key, header, parts, sizes):
                return parts
            self._path(key).unlink()  # so that it is written again
        return None

    @contextmanager
    def _ledger(self, locking: int = 0) -> Iterator[BinaryIO]:
        """Makes the folder each time, since deleting it is the way to empty the store."""
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        status = self._folder.lstat()
        if self._folder.is_symlink() or status.st_uid != os.geteuid():
            cause = f"{FOLDER} is a link, or another user's; give a folder of your own"
            raise PermissionError(errno.EACCES, cause, str(self._folder))
        if status.st_mode & 0o077:
            self._folder.chmod(0o700)
        with open(self._folder / LEDGER, "r+b", buffering=0, opener=_private) as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX | locking)
            yield ledger

    def _write_all(self, entries: dict[bytes, Parts]) -> None:
        with self._ledger() as ledger:
            for key, parts in entries.items():
                if (size := _on_disk(HEADER_BYTES + sum(map(len, parts)))) > self.size:
                    continue
                held = self._held(ledger)
                if held is None or held + size > self.size:
                    held = self._evict(ledger, min(int(KEPT_SHARE * self.size), self.size - size))
                try:
                    _note(ledger, held + size)  # first, so that a kill leaves it too high, not low
                    self._write(key, parts)
                except OSError:
                    # On a full disk, newer conversations still take the place of older ones.
                    self._evict(ledger, int(KEPT_SHARE * held))
                    raise

    def _write(self, key: bytes, parts: Parts) -> None:
        """Nothing is synced: after a power cut, the checksum finds what did not reach the disk."""
        with open(self._folder / UNFINISHED, "wb", opener=_private) as file:
            file.writelines([header_of(key, parts), *parts])
        (self._folder / UNFINISHED).replace(self._path(key))

    def _held(self, ledger: BinaryIO) -> int | None:
        text = os.pread(ledger.fileno(), 32, 0)
        return int(text) if re.fullmatch(rb"\d{20}", text) else None

    def _evict(self, ledger: BinaryIO, most: int) -> int:
        """Removes the least recently used entries, and returns the size of the rest."""
        (self._folder / UNFINISHED).unlink(missing_ok=True)
        entries = []
        with os.scandir(self._folder) as listing:
            for file in (file for file in listing if _ENTRY_NAME.fullmatch(file.name)):
                with suppress(FileNotFoundError):
                    entries.append(
                        (file.stat().st_mtime_ns, _on_disk(file.stat().st_size), file.path)
                    )
        held = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if held > most:
                Path(path).unlink(missing_ok=True)
                held -= size
        _note(ledger, held)
        ledger.truncate(20)
        return held


def _note(ledger: BinaryIO, held: int) -> None:
    os.pwrite(ledger.fileno(), b"%020d" % held, 0)
