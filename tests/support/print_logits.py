"""Gives logits to a test that runs in another Python. Arguments and results are pickled."""

import pickle
import sys

from testing.core import Core


def logits(tokens, chunks=None, **options):
    return Core(**options).logits(tokens, chunks)


tokens, runs = pickle.load(sys.stdin.buffer)
pickle.dump([logits(tokens, **run) for run in runs], sys.stdout.buffer)
