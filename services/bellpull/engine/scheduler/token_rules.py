"""Joins a request's sampling with the model's own rules for its tokens."""

from typing import NamedTuple

from msgspec import structs

from bellpull_schemas.sampling import BANNED, Sampling


class TokenRules(NamedTuple):
    eos_tokens: frozenset[int]
    suppressed: frozenset[int]  # never sampled

    def ends_reply(self, token: int, sampling: Sampling) -> bool:
        if token in self.eos_tokens and (sampling.grammar or not sampling.ignore_eos):
            return True  # even with `ignore_eos`, a grammar allows nothing after its end
        return token in sampling.stop_tokens

    def for_core(self, sampling: Sampling) -> Sampling:
        # The core asks only whether there is a grammar, and its text may be megabytes.
        sampling = structs.replace(sampling, grammar=sampling.grammar[:1])
        if sampling.min_tokens:
            sampling.stop_tokens = sorted(self.eos_tokens.union(sampling.stop_tokens))
        if self.suppressed:
            # A request's own bias cannot bring a suppressed token back.
            others = [pair for pair in sampling.logit_bias if pair[0] not in self.suppressed]
            sampling.logit_bias = others + [(token, BANNED) for token in self.suppressed]
        return sampling
