"""One reply in the making, or some texts that are to become vectors, as an engine holds them."""

from dataclasses import dataclass, field
from itertools import accumulate

from bellpull_schemas.messages import Attempt, Failure, Finish, Submit

AttemptKey = tuple[str, int]  # the ids of the gateway and of its attempt


@dataclass(slots=True)
class KVState:
    """A sequence's share of the KV cache. Only the KVCacheManager changes it."""

    is_admitted: bool = False
    pages: list[int] = field(default_factory=list)  # empty until then
    hashes: list[bytes] = field(default_factory=list)  # of its full pages
    computed: int = 0  # tokens whose keys and values are stored, or will be by windows in flight
    matched: int = 0  # tokens whose pages were in the prefix cache when it was last admitted
    cached_tokens: int = 0  # tokens that the prefix cache has saved it from computing
    preempted: bool = False  # it lost its pages, and has not yet caught up again


class Sequence:
    """Speculation, grammars, images, and sliding and recurrent layers keep their own state."""

    def __init__(self, id: int, submit: Submit, attempt: Attempt, slot: int, longest: int) -> None:
        # These never change.
        self.id = id  # its name in windows
        self.submit = submit
        self.attempt = attempt
        self.prompt_length = len(submit.prompt)
        self.limit = min(self.prompt_length + submit.max_tokens, longest)  # the length at its end
        self.text_ends = list(accumulate(text.tokens for text in submit.texts))
        if submit.texts:
            self.limit = self.prompt_length + 1  # for the output after its last row

        self.slot = slot  # only Slots changes it
        self.kv = KVState()

        # Only the methods below change these.
        self.tokens = submit.prompt + attempt.generated
        self.position = attempt.position  # of the next token to report
        self.next_output = attempt.position  # `position`, plus the outputs of windows in flight
        self.vectors: list[bytes] = []  # of its first texts
        self.finish: Finish | None = None
        self.error: Failure | None = None

    def expect_output(self) -> None:
        self.next_output += 1

    def cancel_output(self) -> None:
        self.next_output -= 1

    def take_token(self, token: int) -> None:
        """The token at `position`. It is known already if that lies in a prompt being scored."""
        if self.position == len(self.tokens):
            self.tokens.append(token)
        self.position += 1

    def take_vector(self, vector: bytes) -> bool:
        """Returns whether it was the last."""
        self.vectors.append(vector)
        return len(self.vectors) == len(self.text_ends)

    def end(self, finish: Finish, error: Failure | None) -> None:
        is_cut_short = self.limit < self.prompt_length + self.submit.max_tokens
        # An engine with a longer context may be able to carry it on.
        self.finish = "yielded" if finish == "length" and is_cut_short else finish
        self.error = error

    @property
    def key(self) -> AttemptKey:
        return self.submit.gateway, self.attempt.id

    @property
    def is_running(self) -> bool:
        """Whether it has been admitted to the KV cache. Otherwise it waits, or has ended."""
        return self.kv.is_admitted

    @property
    def rows_left(self) -> int:
        return len(self.tokens) - self.kv.computed

    @property
    def is_decoding(self) -> bool:
        """Whether its prefill is over, so that it needs one row for each new token."""
        computed = self.kv.computed
        return computed >= self.prompt_length and len(self.tokens) - computed <= 1

    @property
    def is_prefilling(self) -> bool:
        return self.is_running and not self.is_decoding

    @property
    def is_before_first_output(self) -> bool:
        """Whether the next thing to ask of the core is the first token of its reply."""
        return self.next_output == self.prompt_length == len(self.tokens) == self.position

    def is_sibling_of(self, other: "Sequence") -> bool:
        """Whether the two are replies to the same prompt of one request."""
        ours, theirs = self.submit, other.submit
        return ours.request == theirs.request and ours.prompt_index == theirs.prompt_index
