"""The token counts and times of a reply."""

from typing import NamedTuple

from bellpull_schemas.messages import Lookups


class Totals(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    later_tokens: int  # those that `predicted_ms` covers: a first token comes with the prompt
    prompt_ms: float
    predicted_ms: float
    lookups: Lookups | None
    reasoning_tokens: int
    drafted: int  # by speculative decoding
    accepted: int

    @property
    def prompt_per_second(self) -> float:
        computed = self.prompt_tokens - self.cached_tokens
        return computed / self.prompt_ms * 1e3 if self.prompt_ms else 0.0

    @property
    def predicted_per_second(self) -> float:
        return self.later_tokens / self.predicted_ms * 1e3 if self.predicted_ms else 0.0

    def __str__(self) -> str:
        text = (
            f"{self.prompt_tokens} prompt tokens ({self.cached_tokens} cached) at "
            f"{self.prompt_per_second:.0f}/s, "
            f"{self.tokens} generated at {self.predicted_per_second:.1f}/s"
        )
        if self.lookups and (count := self.lookups.hits + self.lookups.misses):
            text += f", expert hit rate {self.lookups.hits / count:.1%}"
        return text
