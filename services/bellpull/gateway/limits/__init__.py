"""API keys, and what a request is charged before it spends anything."""
