"""How near a model comes to its reference, on Python's language reference."""

from pydoc_data.topics import topics

import numpy as np

from testing.core import log_softmax

PROSE = " ".join((topics["objects"] + topics["execmodel"]).split())


def compare_logits(found_logits, expected_logits, tokens):
    """How far the perplexity is off, as a share, and the mean KL divergence."""
    found, expected = log_softmax(found_logits), log_softmax(expected_logits)
    picks = (np.arange(1000), tokens[1:])
    off = np.exp(expected[picks].mean() - found[picks].mean()) - 1
    divergence = (np.exp(expected) * (expected - found)).sum(axis=1).mean()
    print(f"perplexity {np.exp(-found[picks].mean()):.3f} ({off:+.3%}), KL {divergence:.6f}")
    return abs(off), divergence
