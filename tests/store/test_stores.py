"""The folder on a real file system, and the bucket in a real JetStream."""

import asyncio
import errno
import fcntl
import os
import random
import stat
import subprocess
import sys

import pytest

from bellpull.bus.nats import NatsBus
from bellpull.engine.store.base import StoreError
from bellpull.engine.store.bucket import BucketStore
from bellpull.engine.store.folder import FolderStore
from bellpull.engine.store.format import key_of
from bellpull.errors import SetupError
from bellpull_schemas.pages import extend_chain
from bellpull_schemas.window import Pool

MIB = 1 << 20
SIZE = 100_000


def key(number):
    return number.to_bytes(16, "big")


def contents(number, size=SIZE):
    return random.Random(number).randbytes(size)


async def fill(store, numbers):
    for number in numbers:
        await store.write({key(number): [contents(number)]})


def files(folder):
    return sorted(path for path in (folder / "pages-v1").iterdir() if len(path.name) == 32)


@pytest.fixture
async def open_bucket(processes, tmp_path):
    opened = []

    async def open_one(size=4 * MIB, broker=None, name="team"):
        config = f'jetstream {{ store_dir: "{tmp_path}" }}\nmax_payload: 32768'
        open_one.broker = broker or getattr(open_one, "broker", None) or processes.nats(config)
        connection = NatsBus([open_one.broker.address])
        opened.append(BucketStore(connection, name, size))
        while not connection.is_connected:
            await asyncio.sleep(0.01)
        opened[-1].js = connection.client.jetstream()
        return opened[-1]

    yield open_one
    for store in opened:
        await store.close()


@pytest.fixture(params=["folder", "bucket"])
def open_store(request, tmp_path, open_bucket):
    async def open_folder(size=4 * MIB):
        return FolderStore(tmp_path / "pages", size)

    return open_folder if request.param == "folder" else open_bucket


async def test_what_one_wrote_another_reads_in_other_parts(open_store):
    whole = contents(1)
    await (await open_store()).write({key(1): [whole[:70_000], b"", whole[70_000:]]})
    other = await open_store()
    assert await other.find([key(1), key(2)]) == [True, False]
    assert await other.read([key(2), key(1)], [10, SIZE - 10]) == [None, [whole[:10], whole[10:]]]
    assert await other.read([key(1)], [SIZE - 1]) == [None]


async def test_two_writers_keep_to_the_limit_and_to_what_is_in_use(open_store):
    stores = [await open_store(MIB), await open_store(MIB)]
    await fill(stores[0], [0])
    for number in range(1, 40):
        store = stores[number % 2]
        await fill(store, [number] + [0] * (await store.keep([key(0)]) == [False]))
        found = await store.read([key(n) for n in range(number + 1)], [SIZE])
        assert sum(map(bool, found)) * SIZE <= MIB
        assert (found[0], found[-1]) == ([contents(0)], [contents(number)])
    assert sum(map(bool, found)) >= 7


async def test_version_1_is_read_as_it_was_written(tmp_path):
    """The bytes are spelt out, since stored pages must stay readable."""
    chain = []
    extend_chain(chain, "tenant", range(16))
    name = key_of("0123456789ab-cpu-avx2-f16-k2", Pool.STATES, chain[0])
    assert name.hex() == "6002ee63ae30f76ac4e4562454559c6b"
    header = b"BELLPULL" + bytes.fromhex(
        "01000000 0400000000000000 90f1c01041e6bf7b145081b87c5ed1a9"
    )
    store = FolderStore(tmp_path, MIB)
    (tmp_path / "pages-v1" / name.hex()).write_bytes(header + b"page")
    assert await store.read([name], [1, 3]) == [[b"p", b"age"]]


DAMAGES = {
    "a flipped bit": lambda data, other: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "cut short": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "a later version": lambda data, other: data[:8] + b"\2" + data[9:],
    "another's contents": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
async def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, damage):
    store = FolderStore(tmp_path, MIB)
    await fill(store, [1, 2])
    first, second = files(tmp_path)
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    assert await store.read([key(1), key(2)], [SIZE]) == [None, [contents(2)]]
    assert await store.keep([key(1), key(2)]) == [False, True]


@pytest.mark.parametrize("piece", ["0", "head"])
async def test_a_damaged_message_is_a_miss_and_is_written_again(open_bucket, piece):
    store = await open_bucket()
    await fill(store, [1])
    await store.js.publish(f"bellpull-pages.v1.team.{key(1).hex()}.{piece}", b"\xff" * 40)
    assert (await store.read([key(1)], [SIZE]), await store.keep([key(1)])) == ([None], [False])
    await fill(store, [1])
    assert await store.read([key(1)], [SIZE]) == [[contents(1)]]


async def test_the_folder_is_private_whatever_the_umask_and_touches_nothing_else(tmp_path):
    (tmp_path / "pages-v1").mkdir(0o777)
    (notes := tmp_path / "pages-v1/notes.txt").write_bytes(bytes(MIB))
    before = os.umask(0)
    try:
        await fill(FolderStore(tmp_path, MIB), range(20))
    finally:
        os.umask(before)
    paths = [tmp_path / "pages-v1", *files(tmp_path)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert notes.exists()


def test_a_folder_that_others_could_have_laid_out_is_refused(tmp_path):
    (tmp_path / "pages-v1").symlink_to(tmp_path)
    with pytest.raises(SetupError, match="is a link, or another user's"):
        FolderStore(tmp_path, MIB)
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot use --cache-dir"):
        FolderStore(tmp_path / "file", MIB)


async def test_a_deleted_folder_a_damaged_count_and_a_lower_limit_are_taken_in(tmp_path):
    store = FolderStore(tmp_path / "pages", MIB)
    subprocess.run(["rm", "-r", tmp_path / "pages"], check=True)
    for number in range(20):
        await fill(store, [number])
        (tmp_path / "pages/pages-v1/size").write_text("nonsense " * number)
    assert 8 <= len(files(tmp_path / "pages")) <= 10
    FolderStore(tmp_path / "pages", 3 * SIZE)
    assert [path.name for path in files(tmp_path / "pages")] == [key(18).hex(), key(19).hex()]


async def test_an_engine_starts_and_reads_while_a_frozen_one_holds_the_lock(tmp_path):
    await fill(FolderStore(tmp_path, MIB), [1])
    with (tmp_path / "pages-v1/size").open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert await FolderStore(tmp_path, MIB).read([key(1)], [SIZE]) == [[contents(1)]]


FULL_DISK = """
import asyncio, sys, pathlib
from bellpull.engine.store.base import StoreError
from bellpull.engine.store.folder import FolderStore

async def main():
    store = FolderStore(pathlib.Path(sys.argv[1]), 1 << 30)
    for number in range(30):
        key, parts = bytes([number]) * 16, [bytes([number]) * 100_000]
        try:
            await store.write({key: parts})
        except StoreError as error:
            print(error)
            parts = None
        assert await store.read([key], [100_000]) == [parts]
        print(number, "stored" if parts else "dropped")

asyncio.run(main())
"""


def test_a_full_disk_drops_writes_and_still_takes_newer_pages(tmp_path):
    mounted = f'mount -t tmpfs -o size=1m none {tmp_path} && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "-"]
    said = subprocess.check_output([*command, sys.executable, "-c", FULL_DISK, tmp_path], text=True)
    assert os.strerror(errno.ENOSPC) in said
    assert "stored" in said.rpartition("27 ")[2]


WRITER = """
import asyncio, sys, pathlib, random, itertools
from bellpull.engine.store.folder import FolderStore

async def main():
    store = FolderStore(pathlib.Path(sys.argv[1]), 1 << 24)
    entries = {n.to_bytes(16, "big"): [random.Random(n).randbytes(1 << 20)] for n in range(30)}
    await store.write(entries)
    print("writing", flush=True)
    while True:
        await store.write(entries)

asyncio.run(main())
"""


async def test_a_kill_during_a_write_leaves_whole_entries_within_the_limit(processes, tmp_path):
    for _ in range(3):
        writer = processes.start(sys.executable, "-c", WRITER, tmp_path)
        writer.says("writing")
        writer.kill()
        assert sum(path.stat().st_size for path in (tmp_path / "pages-v1").iterdir()) <= 16 * MIB
        numbers = [int(path.name, 16) for path in files(tmp_path)]
        found = await FolderStore(tmp_path, 16 * MIB).read([key(n) for n in numbers], [MIB])
        assert numbers
        assert found == [[contents(n, MIB)] for n in numbers]


async def test_a_bucket_that_is_deleted_comes_back(open_bucket):
    store = await open_bucket()
    await fill(store, [1])
    await store.js.delete_stream("bellpull-pages-v1-team")
    with pytest.raises(StoreError):
        await fill(store, [1])
    await fill(store, [2])
    assert await store.find([key(1), key(2)]) == [False, True]


async def test_a_bucket_that_cannot_be_had_names_the_fix(open_bucket, processes):
    with pytest.raises(StoreError, match="against --cache-bucket-mib"):
        await (await open_bucket(1 << 60)).find([key(1)])
    with pytest.raises(StoreError, match="start nats-server with -js"):
        await (await open_bucket(broker=processes.nats())).find([key(1)])
    with pytest.raises(SetupError, match="letters, digits"):
        await open_bucket(name="a.>")
