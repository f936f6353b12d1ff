"""Guesses a sequence's next tokens, so that one window can confirm several of them.

A draft counts only if it is the very token that is drawn at its position. Nothing here can change
a text; it can only be slow.
"""

from bellpull.engine.scheduler.speculation.draft_model import Draft
from bellpull.engine.scheduler.speculation.speculator import Speculation, Speculator

__all__ = ["Draft", "Speculation", "Speculator"]
