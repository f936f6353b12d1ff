"""A worker's side of the socket, which is its standard input and output."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress

HEADER_BYTES = 4

_writing = threading.Lock()


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(HEADER_BYTES) + message


def requests() -> Iterator[bytes]:
    """The parent's messages. When the parent is gone, the worker exits with all its threads."""
    read = sys.stdin.buffer.read
    with suppress(ConnectionError):
        while (size := int.from_bytes(read(HEADER_BYTES))) and len(message := read(size)) == size:
            yield message
    os._exit(0)


def answer(message: bytes) -> None:
    """Any thread may call this."""
    with _writing:
        try:
            sys.stdout.buffer.write(framed(message))
            sys.stdout.buffer.flush()
        except ConnectionError:
            os._exit(0)
