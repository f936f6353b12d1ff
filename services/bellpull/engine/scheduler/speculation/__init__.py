"""Speculative decoding: guesses a sequence's next tokens, so that one window can confirm several.

A draft counts only if it is the very token that is sampled at its position. So nothing here can
change a text; it can only be slow.
"""
