"""The store of --cache-bucket: a JetStream stream, which all engines of a fleet share.

JetStream's object store would refuse new entries once it is full, and sets up a consumer for each
read. A plain stream drops its oldest messages, and gives any subject's latest in one request. An
entry is its contents in pieces, and after them a head, so a write that was cut short has no head.
"""

import asyncio
import re
import struct
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import accumulate, pairwise

from nats.errors import Error as NatsError
from nats.errors import NoRespondersError
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError, ServiceUnavailableError

from bellpull.bus.nats import NatsBus
from bellpull.engine.store.base import Parts, StoreError
from bellpull.engine.store.format import HEADER_BYTES, VERSION, header_of, is_whole
from bellpull.errors import SetupError

PIECE_BYTES = 768 << 10
FIRST_CONNECTION_S = 3.0  # a small model is ready sooner
HEADERS_ROOM = 256  # of the broker's max_payload
PIECES_IN_FLIGHT = 16  # the broker cuts off a client that it has 64 MiB waiting for
# An entry that is used while in this oldest share of a full stream is written again.
AGEING_SHARE = 0.25
MOST_REMEMBERED = 1 << 17
BROKER_TIME = 2  # for a write, as a multiple of ours; the broker may be on the same cores
_PIECES = struct.Struct("<I")  # in a head, after the header


class BucketStore:
    def __init__(self, connection: NatsBus, name: str, size: int) -> None:
        """The connection is its own, so that pages never wait in a queue in front of tokens."""
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise SetupError(
                f"--cache-bucket is {name!r}; give a name of up to 64 letters, digits, - and _"
            )
        self.size = size
        self._connection = connection
        self._name = name
        self._stream = f"bellpull-pages-v{VERSION}-{name}"
        self._prefix = f"bellpull-pages.v{VERSION}.{name}"
        self._is_set_up = False
        # Where in the stream entries are. To be asked, the server would read them from its disk.
        self._serials: dict[bytes, int] = {}
        self._created: object = None  # when the stream was, to which those numbers belong
        self._damaged: set[bytes] = set()
        self._turns = asyncio.Semaphore(PIECES_IN_FLIGHT)
        self._connect_by = time.monotonic() + FIRST_CONNECTION_S
        connection.open()

    async def find(self, keys: list[bytes]) -> list[bool]:
        async with self._jetstream() as js:
            return [head is not None for head in await self._heads(js, keys)]

    async def keep(self, keys: list[bytes]) -> list[bool]:
        async with self._jetstream() as js:
            info = await js.stream_info(self._stream)
            if info.created != self._created:
                self._created, self._serials = info.created, {}
            await self._heads(js, [key for key in keys if key not in self._serials])
        is_filling_up = info.state.bytes > (1 - AGEING_SHARE) * self.size
        ageing = info.state.first_seq + AGEING_SHARE * info.state.messages * is_filling_up
        return [self._serials.get(key, -1) >= ageing for key in keys]

    async def read(self, keys: list[bytes], sizes: list[int]) -> list[Parts | None]:
        async with self._jetstream() as js:
            return await asyncio.gather(*(self._read(js, key, sizes) for key in keys))

    async def write(self, entries: dict[bytes, Parts]) -> float:
        began = time.thread_time()  # which counts the event loop's other work too
        async with self._jetstream() as js:
            most = min(PIECE_BYTES, js._nc.max_payload - HEADERS_ROOM)
            for key, parts in entries.items():
                pieces = [p[at : at + most] for p in parts for at in range(0, len(p), most)]
                for number, piece in enumerate(pieces):
                    await js.publish(self._subject(key, number), piece)
                head = header_of(key, parts) + _PIECES.pack(len(pieces))
                self._remember(key, (await js.publish(self._subject(key, "head"), head)).seq)
                self._damaged.discard(key)
        return (1 + BROKER_TIME) * (time.thread_time() - began)

    async def close(self) -> None:
        await self._connection.close()

    def _subject(self, key: bytes, piece: int | str) -> str:
        return f"{self._prefix}.{key.hex()}.{piece}"

    async def _get(self, js: JetStreamContext, subject: str) -> api.RawStreamMsg | None:
        try:
            return await js.get_last_msg(self._stream, subject, direct=True)
        except NotFoundError:
            return None

    async def _piece(self, js: JetStreamContext, key: bytes, number: int) -> bytes:
        """Only pieces take turns, so that a look for a head never waits behind many of them."""
        async with self._turns:
            piece = await self._get(js, self._subject(key, number))
        return (piece and piece.data) or b""

    def _remember(self, key: bytes, serial: int) -> None:
        if len(self._serials) >= MOST_REMEMBERED:
            self._serials.clear()
        self._serials[key] = serial

    async def _head(self, js: JetStreamContext, key: bytes) -> bytes | None:
        head = None if key in self._damaged else await self._get(js, self._subject(key, "head"))
        if head is None:
            self._serials.pop(key, None)
            return None
        self._remember(key, head.seq or 0)
        return head.data or b""

    async def _heads(self, js: JetStreamContext, keys: list[bytes]) -> list[bytes | None]:
        return await asyncio.gather(*(self._head(js, key) for key in keys))

    async def _read(self, js: JetStreamContext, key: bytes, sizes: list[int]) -> Parts | None:
        if (head := await self._head(js, key)) is None:
            return None
        header, rest = head[:HEADER_BYTES], head[HEADER_BYTES:]
        count = _PIECES.unpack(rest)[0] if len(rest) == _PIECES.size else 0
        numbers = range(count if count <= sum(sizes) // HEADERS_ROOM + len(sizes) else 0)
        whole = b"".join(await asyncio.gather(*(self._piece(js, key, n) for n in numbers)))
        parts = [whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
        if is_whole(key, header, parts, sizes):
            return parts
        self._damaged.add(key)
        self._serials.pop(key, None)
        return None

    @asynccontextmanager
    async def _jetstream(self) -> AsyncIterator[JetStreamContext]:
        flag = f"--cache-bucket {self._name}"
        while not self._connection.is_connected and time.monotonic() < self._connect_by:
            await asyncio.sleep(0.02)
        if (client := self._connection.client) is None:
            raise StoreError(f"{flag}: there is no connection to NATS")
        js = client.jetstream()
        try:
            if not self._is_set_up:
                await self._set_up(js)
            yield js
        except NatsError as error:
            was_set_up, self._is_set_up = self._is_set_up, False  # it may have been deleted
            if isinstance(error, NoRespondersError | ServiceUnavailableError) and not was_set_up:
                raise StoreError(f"{flag} needs JetStream; start nats-server with -js") from None
            advice = "" if was_set_up else "; check JetStream's limits against --cache-bucket-mib"
            raise StoreError(f"{flag}: {error}{advice}") from None

    async def _set_up(self, js: JetStreamContext) -> None:
        try:
            config = (await js.stream_info(self._stream)).config
        except NotFoundError:
            await js.add_stream(
                name=self._stream,
                subjects=[f"{self._prefix}.>"],
                max_bytes=self.size,
                discard=api.DiscardPolicy.OLD,
                storage=api.StorageType.FILE,
                allow_direct=True,
            )
        else:
            if config.max_bytes != self.size:
                await js.update_stream(config, max_bytes=self.size)
        self._is_set_up = True
