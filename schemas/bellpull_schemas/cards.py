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


LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters


class Vision(Struct):
    """How a model takes images. Each becomes one tile or several, which are encoded apart.

    By `sizing`, an image is scaled to `longest_edge` and cut into square `tiles`; is stretched to
    one `square`; keeps its shape and, if its tokens are within the bounds, its size (`bounded`); or
    keeps its shape and is `filled` to the most tokens.
    """

    sizing: Literal["tiles", "square", "bounded", "filled"]
    token_edge: int  # a token stands for a square of pixels with this edge
    most_tokens: int  # in a tile
    marker: str  # what the chat template writes for an image
    placeholder: str  # the special token that is repeated in the marker's place
    opening: str = ""  # these two go around the placeholders of a one-tile image
    closing: str = ""
    least_tokens: int = 1
    longest_edge: int = 0
    resample: int = LANCZOS
    has_grids: bool = False  # whether attention must be told where the tiles are
    is_whole: bool = False  # whether a tile's rows all see each other, and so share a window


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
