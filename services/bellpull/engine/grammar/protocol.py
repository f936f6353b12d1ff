"""What an engine and its grammar process say to each other, as msgpack."""

from msgspec import Struct


class GrammarSetup(Struct):
    """The first message."""

    tokenizer: str
    vocabulary: int
    eos_tokens: list[int]


class MaskOrder(Struct, array_like=True):
    """Asks for the mask that follows `tokens`, and for one after each of the drafts."""

    matcher: int  # one sequence's place in its grammar
    grammar: str  # only in a matcher's first order
    tokens: list[int]  # those since its last order
    drafts: tuple[int, ...]
    owner: str = ""  # also only in the first


class MaskOrders(Struct, array_like=True):
    new: list[MaskOrder]
    finished: list[int]  # matchers that are no longer needed


class MaskAnswer(Struct, array_like=True):
    """A matcher's answers come in the order of its orders."""

    matcher: int
    masks: list[bytes]  # they stop at the first draft that the grammar forbids
    error: str = ""
