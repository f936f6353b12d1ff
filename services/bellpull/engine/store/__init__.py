"""Keeps KV pages and recurrent states outside the engine, so that they outlast it."""
