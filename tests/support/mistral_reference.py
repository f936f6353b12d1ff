"""Reads [tekken.json, texts, chats] lists from stdin, and prints mistral-common's tokens.

It runs in a process of its own, because the gguf package imports mistral-common wherever it can,
which would slow the start of every engine.
"""

import json
import sys

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

answers = []
for path, texts, chats in json.load(sys.stdin):
    tokenizer = MistralTokenizer.from_file(path)
    plain = tokenizer.instruct_tokenizer.tokenizer
    requests = [ChatCompletionRequest.from_openai(**chat) for chat in chats]
    found = [plain.encode(text, bos=True, eos=False) for text in texts]
    answers.append(found + [tokenizer.encode_chat_completion(r).tokens for r in requests])
json.dump(answers, sys.stdout)
