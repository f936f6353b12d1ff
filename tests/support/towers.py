"""A tiny seeded model of each family that takes images, and what transformers makes of a chat."""

import base64
import io
import re

import gguf
import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.cache import cached_folder
from tests.support.families import EXPERTS, FAMILIES, FULL, OTHER_SEED, SLIDING, SMALL, WINDOW
from tests.support.models import TINY, add_tokens, convert, finish, randomise, write_tiny

FIRST = 259  # the id of the first token that is added
HALVES = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
# As in the real towers, heads are not a multiple of 16, nor are the MLP and a patch of 32.
SIZES = {"hidden_size": 96, "intermediate_size": 112}
TEMPLATE = (
    "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif m.role == 'user' %}MARKER{% endif %}{% endfor %}{% endif %}</s>{% endfor %}<s>"
)


class Qwen:
    tokens = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    around = tokens[:2]
    ids = ("vision_start_token_id", "vision_end_token_id", "image_token_id")
    processor = Qwen2VLImageProcessorPil(
        patch_size=6, size={"shortest_edge": 9 * 144, "longest_edge": 80 * 144}, **HALVES
    )

    @staticmethod
    def inputs(processor, images):
        found = processor(images, return_tensors="pt")
        return dict(found), (found["image_grid_thw"].prod(1) // 4).tolist()


class Gemma3:
    tokens = ("<start_of_image>", "<end_of_image>", "<image_soft_token>", "<pad>")
    marker = tokens[0]
    around = ("\n\n<start_of_image>", "<end_of_image>\n\n")
    ids = ("boi_token_index", "eoi_token_index", "image_token_index")
    processor = Gemma3ImageProcessorPil(size={"height": 84, "width": 84}, **HALVES)

    @staticmethod
    def inputs(processor, images):
        pixels = processor(images, return_tensors="pt")["pixel_values"]
        return {"pixel_values": pixels}, [49] * len(images)


class Gemma4:
    tokens = ("<|image>", "<image|>", "<|image|>", "<pad>")
    marker = tokens[2]
    around = tokens[:2]
    ids = ("boi_token_id", "eoi_token_id", "image_token_id")
    processor = Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)

    @staticmethod
    def inputs(processor, images):
        found = dict(processor(images, return_tensors="pt"))
        return found, [int(count) for count in found.pop("num_soft_tokens_per_image")]


class Gemma4Unified(Gemma4):
    @staticmethod
    def inputs(processor, images):
        """Its own processor needs torchvision. It is Gemma 4's, with a patch for each token."""
        return Gemma4.inputs(
            Gemma4ImageProcessorPil(patch_size=12, pooling_kernel_size=1, max_soft_tokens=70),
            images,
        )


def _qwen(model_type, text, **tower):
    vision = SIZES | {"depth": 3, "num_heads": 4, "patch_size": 6, "num_position_embeddings": 49}
    return Qwen, {"model_type": model_type}, text, vision | {"out_hidden_size": 128} | tower


def _mrope(sections, **more):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": sections} | more}


QWEN3_VL, PARTIAL = _mrope([6, 5, 5]), _mrope([3, 3, 2], partial_rotary_factor=0.25)
LAYERS = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4}
GEMMA4_TOWER = LAYERS | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4}
GEMMA4_TOWER |= {"position_embedding_size": 256}
TOWERS = {
    "qwen3_vl": _qwen("qwen3_vl", QWEN3_VL, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe",
        QWEN3_VL | EXPERTS | {"moe_intermediate_size": 96},
        deepstack_visual_indexes=[1],
        num_heads=3,
    ),
    "qwen3_5": _qwen("qwen3_5", FAMILIES["qwen3_5"] | PARTIAL),
    "qwen3_5_moe": _qwen("qwen3_5_moe", FAMILIES["qwen3_5_moe"] | PARTIAL),
    "qwen4": _qwen("qwen4_exp", FAMILIES["qwen4"] | PARTIAL | OTHER_SEED),
    "gemma3": (
        Gemma3,
        {"model_type": "gemma3", "mm_tokens_per_image": 49},
        FAMILIES["gemma3"],
        LAYERS | {"image_size": 84, "patch_size": 3, "vision_use_head": False},
    ),
    # As E2B and E4B are.
    "gemma4": (
        Gemma4,
        {"model_type": "gemma4"},
        FAMILIES["gemma4"],
        GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4_moe": (
        Gemma4,
        {"model_type": "gemma4"},
        FAMILIES["gemma4_moe"] | {"use_bidirectional_attention": "vision"},
        GEMMA4_TOWER | {"standardize": True},
    ),
    "gemma4_unified": (
        Gemma4Unified,
        {"model_type": "gemma4_unified", "audio_config": {"audio_embed_dim": 32}},
        {"sliding_window": WINDOW, "layer_types": [SLIDING, FULL] * 2, "global_head_dim": 64}
        | {"moe_intermediate_size": None},
        {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 80, "patch_size": 4},
    ),
}


@torch.no_grad()
def _randomise_tower(model):
    randomise(model)
    for name, value in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            value.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith("std_bias"):
            value.normal_(0, 10)
        elif name.endswith("std_scale"):
            value.uniform_(0.01, 0.1)
    for name, weight in model.named_parameters():
        if re.search(r"pos_embed|position_embedding", name):
            weight.normal_(0, 0.5)
        elif name.endswith("patch_embed.proj.weight"):
            weight.normal_(0, weight[0].numel() ** -0.5)


def write_tower(folder, name, text=(), vision=()):
    """`text` and `vision` are changes to their configurations."""
    kind, top, own_text, own_vision = TOWERS[name]
    write_tiny(folder, num_hidden_layers=1)  # for the tokenizer
    add_tokens(folder, kind.tokens, template=TEMPLATE.replace("MARKER", kind.marker))
    text = TINY | SMALL | own_text | dict(text)
    del text["model_type"]
    seed = text.pop("seed", 0)
    text |= {"pad_token_id": FIRST + 3} if "<pad>" in kind.tokens else {}
    config = AutoConfig.for_model(
        **top,
        **{key: FIRST + at for at, key in enumerate(kind.ids)},
        text_config=text,
        vision_config=own_vision | dict(vision),
    )
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    _randomise_tower(model)
    model.save_pretrained(folder)
    kind.processor.save_pretrained(folder)
    return folder


def tower_folder(name):
    return cached_folder(f"tower-{name}", lambda folder: write_tower(folder, name))


def write_mmproj(path, width=256, projector="idefics3", seed=0, swapped=False):
    """A random SigLIP for a Llama of this width. A tile is 16 pixels square, and 4 tokens."""
    writer, random = gguf.GGUFWriter(path, "clip"), np.random.default_rng(seed)
    writer.add_type("mmproj")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(projector)
    writer.add_vision_image_size(16)
    writer.add_vision_patch_size(4)
    writer.add_vision_embedding_length(32)
    writer.add_vision_feed_forward_length(64)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(2)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    up, down = ("down", "up") if swapped else ("up", "down")
    shapes = {f"blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "out")}
    shapes |= {f"blk.0.ffn_{up}": (64, 32), f"blk.0.ffn_{down}": (32, 64)}
    shapes |= {
        "patch_embd": (32, 3, 4, 4),
        "blk.0.ln1": (32,),
        "blk.0.ln2": (32,),
        "post_ln": (32,),
    }
    shapes = {
        f"v.{n}.{s}": size if s == "weight" else size[:1]
        for n, size in shapes.items()
        for s in ("weight", "bias")
    }
    shapes |= {"v.position_embd.weight": (16, 32), "mm.model.fc.weight": (width, 128)}
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.3, shape).astype(np.float32))
    finish(writer)
    return path


def llama_for_mmproj():
    def write(folder):
        write_tiny(folder, num_hidden_layers=2)
        tokens = ("<image>", "<fake_token_around_image>", "<global-img>")
        add_tokens(folder, tokens, template=TEMPLATE.replace("MARKER", "<image>"))
        convert(
            folder,
            folder / "m.gguf",
            "Q8_0",
            {"tokenizer.chat_template": TEMPLATE.replace("MARKER", "<image>")},
        )

    return cached_folder("llama-for-mmproj", write) / "m.gguf"


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def picture(width, height, seed=0):
    """Its blotches are large enough that its tokens differ."""
    small = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.blend(Image.fromarray(small).resize((width, height)), noise(width, height), 0.2)


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def part(source, **more):
    if isinstance(source, Image.Image):
        source = file_of(source)
    if isinstance(source, bytes):
        source = "data:image/png;base64," + base64.b64encode(source).decode()
    return {"type": "image_url", "image_url": {"url": source, **more}}


def as_parts(content):
    """Of texts and images."""
    return [{"type": "text", "text": c} if isinstance(c, str) else part(c) for c in content]


def expected(folder, name, content):
    """transformers' tokens and logits for a user's message of texts and images."""
    kind = TOWERS[name][0]
    images = [piece for piece in content if not isinstance(piece, str)]
    inputs, counts = kind.inputs(kind.processor, images)
    runs = (kind.around[0] + kind.tokens[2] * count + kind.around[1] for count in counts)
    text = "".join(piece if isinstance(piece, str) else next(runs) for piece in content)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(f"<s>{text}</s><s>").ids
    tokens = torch.tensor([ids])
    kinds = {
        "token_type_ids" if kind is Gemma3 else "mm_token_type_ids": (tokens == FIRST + 2).int()
    }
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    if kind is Gemma4Unified:  # its `forward` alone makes another mask than `generate` does
        embeds = torch.zeros(1, len(ids), 1)
        masks = model.create_masks_for_generate(model.config, embeds, None, None, None, **kinds)
        inputs["attention_mask"] = masks
    with torch.no_grad():
        return ids, model(input_ids=tokens, **inputs, **kinds).logits[0].numpy()
