"""Messages as msgpack: an array of the version and the message."""

import functools
import operator

import msgspec

from bellpull_schemas.messages import Message
from bellpull_schemas.subjects import CHANNELS

VERSION = 7


class DecodeError(Exception):
    """The bytes are not a message that this version knows."""


_encoder = msgspec.msgpack.Encoder()
_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_kinds = [kind for _, kinds in CHANNELS.values() for kind in kinds]
_body = msgspec.msgpack.Decoder(functools.reduce(operator.or_, _kinds))


def encode(message: Message) -> bytes:
    return _encoder.encode((VERSION, message))


def decode(data: bytes) -> Message:
    try:
        version, body = _envelope.decode(data)
        if version != VERSION:
            raise DecodeError(f"it has version {version}, and this service knows {VERSION}")
        message: Message = _body.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DecodeError(f"it is malformed: {str(error)[:200]!r}") from None
    return message
