"""OpenAI's chat completions, completions and Responses API."""
