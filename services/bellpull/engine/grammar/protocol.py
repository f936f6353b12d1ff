"""What an engine and its grammar process say to each other, as msgpack."""

from msgspec import Struct


class Setup(Struct):
    """The first message."""

    tokenizer: str
    vocabulary: int
    eos_tokens: list[int]


class Job(Struct, array_like=True):
    """Asks for the mask that follows `tokens`, and for one after each of the drafts."""

    matcher: int
    grammar: str  # only in a matcher's first job
    tokens: list[int]  # those since its last job
    drafts: tuple[int, ...]
    owner: str = ""  # also only in the first


class Orders(Struct, array_like=True):
    jobs: list[Job]
    finished: list[int]  # matchers


class Answer(Struct, array_like=True):
    """A matcher's answers come in the order of its jobs."""

    matcher: int
    masks: list[bytes]  # they stop at the first draft that the grammar forbids
    error: str = ""
