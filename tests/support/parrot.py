"""The real services over a model that repeats the last user message, a byte at a time.

python -m tests.support.parrot [--byte-ms 2] [--api-key KEY] [--jaeger-url URL] [--vision]
    [--model NAME]... [--context TOKENS] [--port PORT]

"{n}" becomes the reply's number. A message that ends in "..." goes on with "la la la" for ever.
"""

import argparse
import asyncio
import os
from dataclasses import replace

import numpy as np
from msgspec import structs
from tokenizers import Tokenizer, decoders, models

from bellpull import _testing
from bellpull.cli.main import run_services
from bellpull.cli.options import AllocatorFlags, CommonFlags, GatewayFlags
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.host.source import ModelSource
from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.checkpoint import Vocabulary
from bellpull.gateway.http import generate
from bellpull.gateway.http.anthropic import writer as anthropic_writer
from bellpull_schemas.cards import Vision
from testing.paced_model import paced_model
from tests.support.toy import encoder

END = 256
CONTEXT = 60_000
VISION = Vision("tiles", token_edge=8, most_tokens=4, marker="<image>", placeholder="<image>")
TEMPLATE = (
    "{# it may <think> and </think> #}{% for m in messages %}"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ part.text | default('<image>') }}{% endfor %}</s>{% endfor %}"
)


def byte_card(vision=None):
    pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["</s>", "<image>"])
    vocabulary = Vocabulary(tokenizer.to_str(), TEMPLATE, "", "</s>", frozenset([END]))
    card = make_card(vocabulary, END + 2)
    # A gateway takes two cards with one digest to be the same.
    return structs.replace(card, vision=vision, digest=card.digest[::-1] if vision else card.digest)


def _repeating(prompt, choice):
    *_, start, end = [0, *(at + 1 for at, token in enumerate(prompt) if token == END)]
    message = bytes(token for token in prompt[start:end] if token < END)
    script = message.replace(b"{n}", b"%d" % (choice + 1))

    def token(at):
        at += len(prompt) - end  # the prompt may hold the start of the reply
        if at < len(script):
            return script[at]
        return b" la"[(at - len(script)) % 3] if script.endswith(b"...") else END

    return token


class Scripted:
    """Wraps the paced executor, and replaces the tokens that it samples.

    `script(prompt, choice)` gives a function from a place in the reply to the token there.
    """

    def __init__(self, executor, script):
        self._executor = executor
        self._script = script
        self._replies = {}
        self._tokens = {}  # by window

    def __getattr__(self, name):
        return getattr(self._executor, name)

    def submit(self, window):
        for new in window.added:
            if new.sampling:  # or else it is a further reply to the same prompt
                prompt = new.tokens[: new.prompt_length]
            self._replies[new.id] = (self._script(prompt, new.choice), new.prompt_length)
        self._tokens[window.id] = [self._recite(output) for output in window.outputs]
        self._executor.submit(window)

    def start(self, on_results):
        def replaced(result):
            return structs.replace(result, tokens=self._tokens.pop(result.id))

        self._executor.start(lambda results: on_results([replaced(r) for r in results]))

    def _recite(self, output):
        reply, begins = self._replies[output.sequence]
        return reply(output.position - begins)


def serve(*loaded, port=0, **gateway_flags):
    def add(process):
        for model in loaded:
            process.add_host([ModelSource(model.name, lambda *_, m=model: asyncio.sleep(0, m))])
        process.add_allocator(AllocatorFlags())
        process.add_gateway(GatewayFlags(port=port, **gateway_flags), is_alone=True)

    run_services(CommonFlags(log_level="warning"), add)
    os._exit(0)  # as the `bellpull` command does


def _parrot(name, vision, context, byte_ms):
    pace = _testing.Pace()
    pace.set(int(byte_ms * 1e6), 0)
    paced = paced_model(SchedulerConfig(16, 1, 1), [pace], name, 16 * context)
    return replace(
        paced,
        card=byte_card(vision),
        eos_tokens=frozenset([END]),
        context=context,
        executor=Scripted(paced.executor, _repeating),
        encoder=encoder(lambda *_: np.zeros((VISION.most_tokens, 1), np.float32)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--byte-ms", type=float, default=2)
    parser.add_argument("--api-key", action="append")
    parser.add_argument("--jaeger-url")
    parser.add_argument("--vision", action="store_const", const=VISION, help="for the first model")
    parser.add_argument("--model", action="append")
    parser.add_argument("--context", type=int, default=CONTEXT)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--restless", action="store_true", help="send keep-alives at every chance")
    args = parser.parse_args()
    if args.restless:
        generate.KEEP_ALIVE_S, anthropic_writer.PINGS_BETWEEN_EVENTS = 0, 2
    parrots = [
        _parrot(name, None if at else args.vision, args.context, args.byte_ms)
        for at, name in enumerate(args.model or ["parrot"])
    ]
    serve(*parrots, port=args.port, api_key=args.api_key, jaeger_url=args.jaeger_url)


if __name__ == "__main__":
    main()
