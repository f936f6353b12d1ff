"""What lists of models say of one. It reads no weights."""

import re
from collections import Counter

from gguf.constants import LlamaFileType

from bellpull.engine.loading.plan import ModelFiles
from bellpull.engine.loading.weights.checkpoint import Vocabulary
from bellpull.engine.loading.weights.infill import gguf_infill
from bellpull_schemas.hosts import ModelFacts

_FILE_TYPES: dict[object, str] = {kind: kind.name.partition("_")[2] for kind in LlamaFileType}
_REASONING = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>analysis")


def _type(files: ModelFiles) -> str:
    weights, number = files.weights, files.checkpoint.config.get("general.file_type")
    if isinstance(number, int) and not weights.quantize and (named := _FILE_TYPES.get(number)):
        return named
    elements = Counter[str]()
    for linear in weights.matrices:
        elements[weights.held_as(linear)] += linear.tensor.elements
    return elements.most_common(1)[0][0]


def facts_of(files: ModelFiles, vocabulary: Vocabulary | None = None) -> ModelFacts:
    checkpoint, model = files.checkpoint, files.weights.model
    if checkpoint.format == "gguf":  # whose whole vocabulary takes a second to build
        infill, template = (
            gguf_infill(checkpoint.config),
            checkpoint.config.get("tokenizer.chat_template"),
        )
    else:
        vocabulary = vocabulary or files.vocabulary()
        infill, template = vocabulary.infill, vocabulary.chat_template
    shards = files.shards
    return ModelFacts(
        *(model.task, checkpoint.architecture, checkpoint.format, _type(files)),
        parameters=sum(linear.tensor.elements for linear in files.weights.matrices),
        file_bytes=sum(shard.size for shard in shards),
        context=model.context,
        width=model.carried_widths[0],
        modified=0 if files.download_bytes else int(max(s.status.st_mtime for s in shards)),
        takes_images=files.tower is not None,
        can_infill=not model.pooling and infill is not None,
        can_reason=not model.pooling and _REASONING.search(str(template)) is not None,
    )
