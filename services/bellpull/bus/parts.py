"""Cuts messages that are larger than the broker allows into parts, and joins them again."""

import re
import secrets
from collections.abc import Iterator

from bellpull.bus.base import Headers

MAX_MESSAGE_BYTES = 64 << 20
MAX_UNFINISHED = 256
PART = "Bellpull-Part"
# The broker counts headers against its limit. This covers their framing and the PART header.
_HEADER_ROOM = 96
_PART_VALUE = re.compile(r"(\w{16}) (\d{1,9}) (\d{1,9})", re.ASCII)


def cut(data: bytes, headers: Headers, max_payload: int) -> Iterator[tuple[bytes, dict[str, str]]]:
    room = max_payload - _HEADER_ROOM - sum(len(k) + len(v) + 4 for k, v in headers.items())
    if room < max_payload // 2:  # trace context is not worth crowding the message out
        headers, room = {}, max_payload - _HEADER_ROOM
    if len(data) <= room:
        yield data, dict(headers)
        return
    name = secrets.token_hex(8)
    for offset in range(0, len(data), room):
        yield data[offset : offset + room], {**headers, PART: f"{name} {offset} {len(data)}"}


class Joiner:
    """A message that has lost a part is dropped, like any other lost message."""

    def __init__(self) -> None:
        self._unfinished: dict[str, bytearray] = {}
        self._bytes = 0

    def add(self, data: bytes, headers: Headers) -> bytes | None:
        if PART not in headers:
            return data
        match = _PART_VALUE.fullmatch(headers[PART])
        if match is None:
            return None
        name, offset, total = match[1], int(match[2]), int(match[3])
        so_far = self._unfinished.pop(name, bytearray())
        self._bytes -= len(so_far)
        if offset != len(so_far) or total > MAX_MESSAGE_BYTES:
            return None
        so_far += data
        if len(so_far) >= total:
            return bytes(so_far)
        self._unfinished[name] = so_far
        self._bytes += len(so_far)
        while len(self._unfinished) > MAX_UNFINISHED or self._bytes > 2 * MAX_MESSAGE_BYTES:
            self._bytes -= len(self._unfinished.pop(next(iter(self._unfinished))))
        return None
