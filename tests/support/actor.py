"""The real services, tokenizer and template, over a model that says its lines.

python -m tests.support.actor MODEL_FOLDER SCRIPT CONTEXT

SCRIPT is JSON. Its "lines" are pairs of a cue and a line. The model says the line of the first cue
that is in the prompt, so later steps come first. The first prompt takes "wait_s" seconds to
prefill. Prompts are written to SCRIPT's folder.
"""

import json
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

from tokenizers import Tokenizer

from bellpull import _testing
from bellpull.engine.config import SchedulerConfig
from bellpull.engine.loading.card import make_card
from bellpull.engine.loading.weights.folder import folder_vocabulary, read_folder
from testing.paced_model import paced_model
from tests.support.parrot import Scripted, serve


def main():
    folder, script, context = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    vocabulary = folder_vocabulary(read_folder(folder))
    tokenizer, numbers = Tokenizer.from_str(vocabulary.tokenizer), count()
    end, size = tokenizer.token_to_id(vocabulary.eos_token), tokenizer.get_vocab_size()

    pace = _testing.Pace()

    def reply(tokens, _):
        prompt, number = tokenizer.decode(tokens, skip_special_tokens=False), next(numbers)
        (script.parent / f"{number:03}.prompt").write_text(prompt)
        given = json.loads(script.read_text())
        lines = (line for cue, line in given["lines"] if cue in prompt)
        said = tokenizer.encode(next(lines, "I have no line.")).ids
        pace.set(0, 0 if number else int(given["wait_s"] * 1e9 / len(tokens)))
        return lambda at: said[at] if at < len(said) else end

    config = SchedulerConfig(slots=1, window_tokens=32)  # a window of seconds would be a hang
    paced = paced_model(config, [pace], "actor", context, size)
    changes = {"card": make_card(vocabulary, size), "eos_tokens": frozenset([end])}
    serve(replace(paced, **changes, context=context, executor=Scripted(paced.executor, reply)))


if __name__ == "__main__":
    main()
