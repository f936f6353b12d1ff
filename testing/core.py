"""Drives the core directly, a window at a time."""

import os
import select

import numpy as np

from bellpull.engine.kv_cache.pools import PoolSizes
from bellpull.engine.loading.adapters import Adapters
from bellpull.engine.loading.core_spec import Weights
from bellpull.engine.loading.devices import choose_cpu, parse
from bellpull.engine.loading.pipelines import PipelineLoader
from bellpull.engine.loading.stages import lay_out
from bellpull.engine.loading.weights.folder import read_folder
from bellpull.engine.loading.weights.gguf import read_gguf
from bellpull.engine.models import describe
from bellpull_schemas.sampling import Sampling
from bellpull_schemas.window import NewSequence, Output, Pool, Span, TableEdit, Window

POOLS = PoolSizes(pages=512, sliding_pages=512, states=8)
GREEDY = Sampling(temperature=0)


def new_window(**fields):
    """An empty window, for `add_span` and `add_output` to fill."""
    return Window(0, **fields)


def add_sequence(window, tokens=(), sampling=GREEDY, prompt_length=0, choice=0):
    """Returns its id. It replaces any sequence that an earlier window added under that id."""
    sequence = len(window.added)
    window.removed.append(sequence)
    window.added.append(NewSequence(sequence, list(tokens), prompt_length, sampling, choice))
    return sequence


def add_span(
    window, tokens, position, pages, sliding_pages=(), state=-1, adapters=(), history=None
):
    """Rows of a new sequence, whose earlier keys and values are already in these pages."""
    sequence = add_sequence(window, history or [0] * position)
    window.added[-1].adapters = list(adapters)
    for pool, entries in zip(Pool, (pages, sliding_pages, [state]), strict=True):
        window.edits.append(TableEdit(sequence, pool, 0, list(entries)))
    window.spans.append(Span(sequence, position, len(tokens)))
    window.tokens += tokens
    return window


def add_output(window, row, position, sampling=GREEDY, history=(), scored=-1, **more):
    """For a new sequence, whose tokens are `history`."""
    sequence = add_sequence(window, history, sampling, **more)
    window.outputs.append(Output(sequence, row, position, scored))
    return window


def floats_of(results):
    """The vectors of windows that must not have failed, one for each row."""
    assert [result.error for result in results] == [None] * len(results)
    return np.array([np.frombuffer(v, np.float32) for result in results for v in result.vectors])


class Core:
    def __init__(
        self,
        path,
        kernels=None,
        threads=2,
        cuts=(),
        quantize=None,
        expert_slots=None,
        cache_type="f16",
        device="cpu",
        part=slice(None),  # of the stages
        loras=(),
        context=0,
        pools=POOLS,
    ):
        checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
        model = describe(checkpoint)
        self.adapters = Adapters.read(list(map(str, loras)), checkpoint, model)
        devices = parse(device, choose_cpu(kernels))
        stages = lay_out(list(cuts), len(model.layers), threads, os.sched_getaffinity(0), devices)
        loader = PipelineLoader(cache_type, context=context)
        self.loading, self.share = loader.loading, loader.share
        weights = Weights(model, quantize, self.adapters)
        self.experts = weights.experts(stages, None)
        if expert_slots:
            self.experts.slots = expert_slots
        slots = self.experts and self.experts.stage_slots(self.experts.slots)
        self.model = model
        self.pipeline = loader.start(weights, stages[part], pools, slots and slots[part])
        assert self.pipeline.wait_ready(120)

    def run(self, *windows):
        for window in windows:
            self.pipeline.submit(window)
        finished = []
        while len(finished) < len(windows):
            assert select.select([self.pipeline.fd], [], [], 300)[0]
            finished += self.pipeline.collect()
        return finished

    def picked(self, **scales):
        """Adapters by name, as a sequence lists them."""
        digests, numbered = self.adapters.digests, self.adapters.numbered
        return sorted((numbered.index(digests[name]), scale) for name, scale in scales.items())

    def logits(self, tokens, chunks=None, pages=None, start=0, beside=None, state=0, adapters=()):
        """For every row from `start`. `beside` adds other spans to each window, in front."""
        pages = pages or list(range(len(tokens) // 16 + 1))
        windows = []
        for rows in chunks or [len(tokens) - start]:
            window = new_window(keep_logits=True)
            if beside:
                beside(window)
            first = len(window.tokens)
            own, history = tokens[start : start + rows], list(tokens[:start])
            add_span(window, own, start, pages, pages, state, adapters, history)
            for row in range(rows):
                add_output(window, first + row, start + row + 1)
            windows.append(window)
            start += rows
        return floats_of(self.run(*windows))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def relative_error(found, expected):
    """Root mean square, as a share of the logits' spread."""
    return float(np.sqrt(np.mean((found - expected) ** 2)) / expected.std())
