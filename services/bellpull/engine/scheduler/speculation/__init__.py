"""Speculative decoding: guesses a sequence's next tokens, so that one window can confirm several.

A draft counts only if it is the very token that is sampled at its position. So nothing here can
change a text; it can only be slow.
"""

from bellpull.engine.scheduler.speculation.draft_model import LoadedDraft
from bellpull.engine.scheduler.speculation.speculator import Speculation, Speculator

__all__ = ["LoadedDraft", "Speculation", "Speculator"]
