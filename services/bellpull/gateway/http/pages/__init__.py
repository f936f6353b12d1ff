"""The chat page and the monitor."""
