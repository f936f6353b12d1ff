"""A model's *card*, and the messages by which a gateway fetches it from an engine."""

# ruff: noqa: RUF012 (ruff cannot see that a Message is a Struct, whose defaults are copied)

from typing import Annotated, Literal

from msgspec import Meta, Struct

from bellpull_schemas.messages import Id, Message
from bellpull_schemas.sampling import Count


class CardRequest(Message):
    """Asks an engine for a piece of its model's card."""

    gateway: Id
    piece: Count


class CardPiece(Message):
    """Joined in order, the pieces are a ModelCard as it would travel on the gateway's subject."""

    digest: str
    index: Count
    count: Annotated[int, Meta(ge=1, le=1 << 16)]
    data: bytes


class Vision(Struct):
    """How a model takes images: scaled to `longest_edge`, then cut into square tiles."""

    tile_edge: int
    tile_tokens: int
    longest_edge: int
    token: int  # the one that holds a tile's place in the prompt


class Vectors(Struct):
    """How a model that embeds or reranks takes its texts, and what is left to do to its vectors."""

    task: Literal["embed", "rerank"]
    width: int
    is_encoder: bool  # whether a sequence may hold several texts
    normalises: bool = False
    has_sigmoid: bool = False
    lowercases: bool = False
    prompts: dict[str, str] = {}  # to put before a text, by name
    default_prompt: str = ""


class Infill(Struct):
    """The tokens with which a model is asked for the code between a prefix and a suffix."""

    prefix: int
    suffix: int
    middle: int | None  # None for a model that takes the suffix first, and carries the prefix on
    repository: int | None = None  # these two go before the names of a project and of a file
    file: int | None = None
    ends: list[int] = []  # end the middle, beside the model's own ends of text


class ModelCard(Message):
    """All that a gateway needs to turn text into a model's tokens and back."""

    digest: str
    token_ids: str
    tokenizer: str  # in the format of tokenizer.json
    chat_template: str | None
    bos_token: str
    eos_token: str
    vocabulary: int
    vision: Vision | None = None
    sampling: dict[str, float | str] = {}  # the model's defaults, by requests' field names
    tool_use_template: str | None = None  # replaces chat_template in a request that has tools
    special_tokens: dict[str, str | list[str]] = {}  # a template's variables, such as pad_token
    vectors: Vectors | None = None
    infill: Infill | None = None
