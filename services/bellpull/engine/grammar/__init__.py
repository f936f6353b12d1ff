"""Token masks for structured output."""
