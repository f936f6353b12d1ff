"""Which sequence holds which page of the KV cache, and which recurrent state."""
