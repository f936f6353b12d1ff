"""How models write reasoning and tool calls: reading it from a reply, and enforcing it."""
