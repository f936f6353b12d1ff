"""Metrics, token counts and stalls."""
