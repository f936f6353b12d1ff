"""Tokenizers and JSON, which both prompts and outputs need."""
