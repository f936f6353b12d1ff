"""Models that embed or rerank, written by sentence-transformers and the gguf package."""

import json

import gguf
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    XLMRobertaTokenizer,
)

from tests.support.models import finish, randomise, write_tiny

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 130,
}
ROBERTA = {"vocab_size": 300, "type_vocab_size": 1, "pad_token_id": 1, "layer_norm_eps": 1e-5}
PIECES = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz.,?", "\u2581the"]


def _with_pooling(folder, mode, normalises, **options):
    transformer = Transformer(str(folder), max_seq_length=128)
    modules = [transformer, Pooling(SIZES["hidden_size"], mode), *[Normalize()] * normalises]
    SentenceTransformer(modules=modules, **options).save(str(folder), create_model_card=False)
    return folder


def write_xlm_roberta(folder, mode="mean", normalises=False, **options):
    """With the mode "rank" it is a reranker."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("xlm-roberta", **SIZES, **ROBERTA, num_labels=1)
    model = (AutoModelForSequenceClassification if mode == "rank" else AutoModel).from_config(
        config
    )
    randomise(model)
    model.save_pretrained(folder)
    scores = [(piece, -float(len(piece) < 3)) for piece in (*PIECES, "<mask>")]
    XLMRobertaTokenizer(vocab=scores, model_max_length=128).save_pretrained(folder)
    return folder if mode == "rank" else _with_pooling(folder, mode, normalises, **options)


def write_qwen3_embedding(folder):
    """As it is published: no output head, no prefix on its tensors, and a token after each text."""
    write_tiny(folder, model_type="qwen3", hidden_size=SIZES["hidden_size"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "</s>", "pad_token": "</s>", "tokenizer_class": "TokenizersBackend"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return _with_pooling(folder, "lasttoken", True, prompts={"query": "Find this: "})


def convert_bert(folder, path, kind="F16"):
    config, writer = AutoConfig.from_pretrained(folder), gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special, ids = tokenizer.get_added_tokens_decoder(), range(config.vocab_size)
    pieces = [tokenizer.id_to_token(i) for i in ids]
    marked = [p[2:] if p.startswith("##") else "\u2581" + p for p in pieces]
    writer.add_tokenizer_model("bert")
    writer.add_token_list([pieces[i] if i in special else marked[i] for i in ids])
    writer.add_token_types([3 if i in special else 1 for i in ids])
    writer.add_unk_token_id(pieces.index("[UNK]"))
    writer.add_bos_token_id(pieces.index("[CLS]"))
    writer.add_sep_token_id(pieces.index("[SEP]"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            is_matrix = weight.ndim == 2 and name.startswith("encoder.")
            held = gguf.GGMLQuantizationType[kind if is_matrix else "F32"]
            renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(renamed, gguf.quantize(weight.numpy(), held), raw_dtype=held)
    finish(writer)
    return path
