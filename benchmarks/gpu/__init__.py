"""The CUDA back end, on seeded weights. It needs no network."""
