"""Turns the tiles of images into embeddings, beside the served model's windows."""
