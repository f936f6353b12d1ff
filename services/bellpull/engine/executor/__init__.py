"""Carries windows to the stages, and their results back."""
