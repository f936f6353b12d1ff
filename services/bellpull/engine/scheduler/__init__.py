"""Decides what each window computes, and takes in its result. It does no I/O."""
