"""An engine's flags."""

from dataclasses import dataclass
from typing import Literal

from bellpull.flags import REQUIRED, flag

Quantize = Literal["q8_0", "q4_0"]
PoolingMode = Literal["cls", "mean", "last", "rank"]
Kernels = Literal["avx512", "avx512bw", "avx2", "neon", "portable"]


@dataclass(frozen=True)
class EngineSettings:
    help_panel = "Engine"

    model: str = flag(REQUIRED, "--model -m", "Hub id, repo:QUANT, folder or GGUF file.")
    alias: str | None = flag(None, "--alias -a", "The model's name in the API.")
    lora: list[str] | None = flag(
        None,
        "--lora",
        "A LoRA adapter that requests may pick: a PEFT folder or a GGUF file.",
        is_one_a_line=True,
    )
    mmproj: str | None = flag(
        None,
        "--mmproj -mm",
        "The GGUF file of the model's image encoder.",
        show_default="the one that comes with the model",
    )
    mmproj_auto: bool = flag(
        True,
        "--mmproj-auto/--no-mmproj",
        "Load an image encoder. Without one, a model takes only text, in less memory.",
    )
    image_min_tokens: int | None = flag(
        None,
        "--image-min-tokens",
        "Enlarge an image to this many tokens, for Qwen models.",
        min=1,
        max=8192,
        show_default="the model's",
    )
    image_max_tokens: int | None = flag(
        None,
        "--image-max-tokens",
        "Most tokens for one image, for Qwen models and Gemma 4.",
        min=1,
        max=8192,
        show_default="the model's, up to 1024",
    )
    pooling: PoolingMode | None = flag(
        None,
        "--pooling",
        "Serve the model for embeddings, or with rank for reranking.",
        show_default="the model's",
    )
    batch: int | None = flag(
        None,
        "--batch -np --parallel",
        "Slots: sequences that run at once.",
        min=1,
        max=1024,
        show_default="16, and up to 128 on a GPU",
    )
    ctx_size: int = flag(
        0,
        "--ctx-size -c",
        "Tokens that one request may use.",
        min=0,
        max=1 << 24,
        show_default="the model's",
    )
    kv_tokens: int | None = flag(
        None,
        "--kv-tokens",
        "The KV pool that all requests share.",
        min=16,
        show_default="from free memory",
    )
    threads: int = flag(
        0,
        "--threads -t",
        "Compute threads, for all stages together.",
        min=-1,
        max=1024,
        show_default="one per core, shared with other engines",
    )
    device: str = flag(
        "auto", "--device -dev", "auto, cpu, cuda, or one for each stage (cuda:0,cpu,remote)."
    )
    cache_type: Literal["f16", "q8_0"] = flag(
        "f16", "--cache-type", "How keys and values are held."
    )
    cache_dir: str | None = flag(
        None, "--cache-dir", "Keep conversations' KV pages in this folder, across restarts."
    )
    cache_dir_mib: int = flag(10240, "--cache-dir-mib", "The most that it may hold.", min=1)
    cache_bucket: str | None = flag(
        None, "--cache-bucket", "Keep them in JetStream instead, under this name, for a fleet."
    )
    cache_bucket_mib: int = flag(10240, "--cache-bucket-mib", "The most that it may hold.", min=1)
    quantize: Quantize | None = flag(None, "--quantize", "Quantise float weights at load.")
    layer_split: str | None = flag(
        None, "--layer-split", "The first layer of each later stage (K,K...), or auto."
    )
    batch_groups: int | None = flag(
        None,
        "--batch-groups",
        "Groups of slots; it must divide --batch.",
        min=1,
        max=1024,
        show_default="one per stage",
    )
    regroup: bool = flag(True, "--regroup/--no-regroup", "Move sequences to keep the groups even.")
    trim_stage_weights: bool = flag(
        False, "--trim-stage-weights", "Always so: a stage holds only its own layers."
    )
    moe_cache_mib: int | None = flag(
        None,
        "--moe-cache-mib",
        "Memory for a model's experts; the rest are computed from the file.",
        min=0,
        show_default="all of them, or what fits",
    )
    cpu_moe: bool = flag(
        False, "--cpu-moe -cmoe", "On a GPU, size an expert cache at once; the CPU does its misses."
    )
    window_tokens: int | None = flag(
        None,
        "--window-tokens",
        "Prompt rows in a window; at most a quarter of it while others decode.",
        min=1,
        max=4096,
        show_default="256, and up to 2048 on a GPU",
    )
    draft_max: int = flag(
        8,
        "--draft-max",
        "Most tokens guessed ahead in one step, or 0 for none. Guesses come from the prompt, the "
        "model's own draft layer or --model-draft. The text never changes.",
        min=0,
        max=32,
    )
    model_draft: str | None = flag(
        None,
        "--model-draft -md",
        "To guess ahead: a smaller model of the same family, or the model's mtp-*.gguf file.",
        show_default="none",
    )
    kernels: Kernels | None = flag(
        None, "--kernels", "Force an instruction set.", show_default="the fastest"
    )
