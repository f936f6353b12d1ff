"""From tokens to events: detokenising, stop strings, reasoning and tool calls."""
