"""A model's files often name one end-of-text token, while its turns end with another."""

from collections.abc import Mapping

_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),  # Llama 3, Granite
    *("<|im_end|>", "<|endoftext|>"),  # Qwen, SmolLM2
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma 3 and 4
    *("<|return|>", "<|call|>"),  # gpt-oss
    "<end_of_utterance>",  # SmolVLM
    *("[EOS]", "[EOT]"),  # Kimi K2
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
)


def turn_ends(markers: Mapping[str, int]) -> set[int]:
    """The ids of those added tokens that end a turn."""
    # In gpt-oss <|end|> ends only a message, and more follow in the same turn.
    ends: tuple[str, ...] = _ENDS if "<|return|>" in markers else (*_ENDS, "<|end|>")
    # GLM has no token for it, and writes the start of the next turn.
    ends += ("<|user|>", "<|observation|>") if "<|observation|>" in markers else ()
    return {markers[end] for end in ends if end in markers}
