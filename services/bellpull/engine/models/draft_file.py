"""A GGUF file that has only a model's draft layer, as `convert_hf_to_gguf.py --mtp` writes it."""

from dataclasses import replace

from bellpull.engine.loading.weights.checkpoint import Checkpoint
from bellpull.errors import SetupError


def is_draft_layer(checkpoint: Checkpoint) -> bool:
    names = checkpoint.tensors
    return any(".nextn." in n for n in names) and not any(n.startswith("blk.0.") for n in names)


def _counts(checkpoint: Checkpoint) -> dict[str, int]:
    """Of all blocks, and of the draft layers among them."""
    keys = (f"{checkpoint.architecture}.{key}" for key in ("block_count", "nextn_predict_layers"))
    return {key: n if isinstance(n := checkpoint.config.get(key), int) else 0 for key in keys}


def with_draft_layer(model: Checkpoint, draft: Checkpoint) -> Checkpoint:
    """The model, as if its file had this draft layer. It keeps its own embedding and head."""
    (blocks, drafts), counts = _counts(model).values(), _counts(draft)
    layers, (all_blocks, own) = blocks - drafts, counts.values()
    if (model.format, model.architecture, layers) != ("gguf", draft.architecture, all_blocks - own):
        raise SetupError(
            f"{draft.path} is the draft layer of a GGUF file of {draft.architecture!r} with "
            f"{all_blocks - own} layers, which {model.path} is not; leave --model-draft out"
        )
    start = f"blk.{layers}."
    tensors = {name: t for name, t in model.tensors.items() if not name.startswith(start)}
    tensors |= {name: t for name, t in draft.tensors.items() if name.startswith(start)}
    for name, tensor in draft.tensors.items():
        if name.startswith("output_hc_"):  # where older files of Qwen3.8 have the layer's last step
            tensors.setdefault(name.replace("output_hc_", f"{start}nextn.hc_head_"), tensor)
    return replace(model, config=model.config | counts, tensors=tensors)
