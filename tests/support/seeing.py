"""Takes a chat with images through the gateway's prompt, the encoder and the core."""

import asyncio
from pathlib import Path

from bellpull.engine.loading.parts import load_parts
from bellpull.engine.loading.plan import plan_loading
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from bellpull.engine.scheduler.image_cache import ImageCache
from bellpull.engine.sequence import Sequence
from bellpull.gateway.http.body import validated
from bellpull.gateway.http.openai.routes import ChatCompletionBody
from bellpull.gateway.limits.budget import Budgets
from bellpull.gateway.prompt.chat import build_prompt
from bellpull.gateway.prompt.model import ParsedCard, ServedModel
from bellpull.gateway.settings import GatewaySettings
from bellpull_schemas.messages import Attempt, Submit
from testing.api import user
from testing.core import GREEDY, add_output, add_span, floats_of, new_window, relative_error
from tests.support.families import TOLERANCE
from tests.support.towers import FIRST, as_parts, expected, picture

CONTENT = ["Compare this", picture(130, 70), "with", picture(31, 45, 1), "and say what differs."]


class Loaded:
    def __init__(self, model, words=None, **settings):
        """`words` is a folder with the tokenizer, for a GGUF file that has none."""
        settings = EngineSettings(str(model), kv_tokens=1024, **{"device": "cpu"} | settings)
        plan = plan_loading(settings)
        assert plan.encoder, plan.model.tower_problem
        vocabulary = folder_vocabulary(read_folder(Path(words or model)))
        self.parts = load_parts(settings, plan, lambda _: None, plan.model.identity(vocabulary))

    def prompt(self, content, **settings):
        model = ServedModel("m", ParsedCard(self.parts.card), 2048, 2048)
        chat = validated({"messages": user(as_parts(content))}, ChatCompletionBody).conversation()
        return asyncio.run(
            build_prompt(model, chat, GatewaySettings(**settings), Budgets(1 << 27, 8).images)
        )

    def logits(self, content, most_rows=1000, start=0, **settings):
        """The prompt's tokens, and the logits after each from `start`. An earlier call must have
        left the pages before that."""
        tokens, tiles, pixels, *_ = self.prompt(content, **settings)
        attempt, cache = Attempt(0, 0, [], len(tokens)), ImageCache(self.parts.card.vision)
        submit = Submit("g", "r", "m", "", "", tokens, [], 1, GREEDY, [attempt], images=tiles)
        sequence, results, pages = Sequence(1, submit, attempt, 0, 2048), [], list(range(32))
        for tile, key in cache.tiles_ahead(sequence):
            cache.rows[key] = self.parts.encoder.encode(pixels[tile.digest], key.height, key.width)
        sequence.kv.computed = start
        while (start := sequence.kv.computed) < len(tokens):
            rows = cache.chunk_rows(sequence, min(most_rows, len(tokens) - start), may_exceed=True)
            window = new_window(keep_logits=True, embeddings=[*cache.embeddings(sequence, rows, 0)])
            add_span(window, tokens[start : start + rows], start, pages, pages, 0)
            window.added[0].grids, window.added[0].tokens = cache.grids(sequence), tokens[:start]
            for row in range(rows):
                add_output(window, row, start + row + 1)
            results.append(self.parts.hops[0][0].run(window))
            sequence.kv.computed += rows
        return tokens, floats_of(results)


def assert_agrees(loaded, folder, name):
    ids, logits = expected(folder, name, CONTENT)
    tokens, found = loaded.logits(CONTENT)
    # Gemma's images are held by the token that transformers puts in their place inside the model.
    assert [FIRST + 2 if token == FIRST + 3 else token for token in tokens] == ids
    assert relative_error(found, logits) < TOLERANCE
    return found
