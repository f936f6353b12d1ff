"""Slow and plain samplers over float64 logits, in which a dropped token is -inf."""

import numpy as np
import torch
import transformers

CUTS = ["top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc"]
USUAL_ORDER = ["penalties", "dry", "temperature", *CUTS]
LLAMA_ORDER = ["penalties", "dry", *CUTS, "temperature"]
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def softmax(logits):
    return torch.softmax(torch.from_numpy(logits), 0).numpy()


def dry_penalties(context, multiplier, base, allowed_length, breakers):
    """By token. Tries every earlier place, one token at a time."""
    size = len(context)
    found = [
        (at, at + len(b)) for at in range(size) for b in breakers if context[at:][: len(b)] == b
    ]
    most = size - max(found, default=(0, 0))[1]
    penalties = {}
    for end in range(1, size):
        length = 0
        while length < min(end, most) and context[end - 1 - length] == context[-1 - length]:
            length += 1
        if length >= allowed_length and [context[end]] not in breakers:
            penalty = multiplier * base ** (length - allowed_length)
            penalties[context[end]] = max(penalty, penalties.get(context[end], 0))
    return penalties


def _step(name, logits, settings, context):
    logits = logits.copy()
    if name in WARPERS and name in settings:
        return WARPERS[name](settings[name])(None, torch.from_numpy(logits)[None])[0].numpy()
    if name == "penalties" and "repeat_penalty" in settings:
        processor = transformers.RepetitionPenaltyLogitsProcessor(settings["repeat_penalty"])
        return processor(torch.tensor([context]), torch.from_numpy(logits)[None])[0].numpy()
    if name == "dry" and name in settings:
        for token, penalty in dry_penalties(context, *settings[name]).items():
            logits[token] -= penalty
    if name == "top_n_sigma" and name in settings:
        deviation = logits[np.isfinite(logits)].std()
        logits[logits < logits.max() - settings[name] * deviation] = -np.inf
    if name == "xtc" and "xtc_threshold" in settings:
        likely = np.flatnonzero(softmax(logits) >= settings["xtc_threshold"])
        logits[sorted(likely, key=lambda token: -logits[token])[:-1]] = -np.inf
    return logits


def probabilities(logits, settings, context=()):
    """With XTC, a mixture of the coin's two outcomes."""

    def chain(names):
        scores = logits.astype(np.float64)
        for name in names:
            scores = _step(name, scores, settings, context)
        return softmax(scores)

    order, chance = settings.get("order", USUAL_ORDER), settings.get("xtc_probability", 0)
    return chance * chain(order) + (1 - chance) * chain([name for name in order if name != "xtc"])
