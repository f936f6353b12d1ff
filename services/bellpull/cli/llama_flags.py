"""Turns a llama-server command line into Bellpull's, before Typer sees it.

None of its flags is dropped silently: each is translated, explained or refused.
"""

import json
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from bellpull.errors import SetupError

COMMANDS = ("serve", "gateway", "allocator", "engine", "inspect")


def _by_flag(groups: dict[str, str]) -> dict[str, str]:
    """Each key of `groups` is several flags, between spaces."""
    return {flag: value for flags, value in groups.items() for flag in flags.split()}


_RENAMED = _by_flag(
    {
        "-hf -hfr --hf-repo": "--model",
        "--cors-origins": "--allow-origin",
        "--draft --draft-n --spec-draft-n-max": "--draft-max",
        "--spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf": "--model-draft",
    }
)
_DEFAULTS = _by_flag(
    {
        "--temp --temperature": "temperature",
        "-n --predict --n-predict": "max_tokens",
        "-s --seed": "seed",
        "--typical --typical-p": "typical_p",
        "--top-nsigma --top-n-sigma": "top_n_sigma",
        "--samplers --sampler-seq --sampling-seq": "samplers",
        **{
            flag: flag[2:].replace("-", "_")
            for flag in (
                *("--top-k", "--top-p", "--min-p", "--xtc-probability", "--xtc-threshold"),
                *("--repeat-last-n", "--repeat-penalty", "--presence-penalty"),
                *("--frequency-penalty", "--dry-multiplier", "--dry-base", "--dry-allowed-length"),
                *("--dry-penalty-last-n", "--chat-template-kwargs", "--reasoning-format"),
            )
        },
    }
)
_SWITCHES = {
    "--ignore-eos": ["--default", "ignore_eos=true"],
    "--no-prefill-assistant": ["--default", "continue_final_message=false"],
    "--no-ui": ["--no-webui"],
    "--ui": ["--webui"],
    **{flag: ["--log-level", "debug"] for flag in ("-v", "--verbose", "--log-verbose")},
    "--log-disable": ["--log-level", "error"],
}
# Flags that change nothing, and why. A last = means that a value follows, and ? that one may.
_IDLE = _by_flag(
    {
        "-fa? --flash-attn?": "attention never builds its whole matrix",
        "--jinja --no-jinja": "chats always use the model's Jinja template",
        "--metrics --slots --no-slots --props": "/metrics, /slots and GET /props are always on",
        "-cb --cont-batching -nocb --no-cont-batching": "batching is always continuous",
        "-b= --batch-size= -ub= --ubatch-size=": "--window-tokens sets a step's prompt rows",
        "-tb= --threads-batch= --threads-http=": "--threads sets all compute threads",
        "--mlock --mmap --no-mmap -lm= --load-mode= -nr --no-repack --no-host": (
            "weights are always repacked into memory at load"
        ),
        "-kvu --kv-unified -no-kvu --no-kv-unified -dt= --defrag-thold= --swa-full": (
            "all slots share one pool of pages, sized by --kv-tokens"
        ),
        "--cache-prompt --no-cache-prompt --cache-reuse= -cram= --cache-ram= -sps= "
        "--slot-prompt-similarity= -ctxcp= --ctx-checkpoints= --swa-checkpoints=": (
            "prefixes are always reused from the KV pool, and that never changes a reply"
        ),
        "--context-shift --no-context-shift --keep=": "a reply ends when the context is full",
        "--warmup --no-warmup": "the engine always runs a short warm-up",
        "-fit? --fit? -fitt= --fit-target=": "the KV pool is sized from free memory",
        "-sm= --split-mode= -ts= --tensor-split= -mg= --main-gpu=": (
            "--device and --layer-split place the layers"
        ),
        "--numa= --prio= --poll=": "threads are placed and woken automatically",
        "-to= --timeout=": "a request has no deadline while its client reads",
        "--log-colors? --log-prefix --log-timestamps -lv= --verbosity= --log-verbosity=": (
            "--log-level is the log's only setting"
        ),
        "--draft-min= --draft-p-min= --spec-draft-n-min= --spec-draft-p-min= --spec-type= -ngld=": (
            "--draft-max and --model-draft set speculation"
        ),
        "--no-mmproj --prefill-assistant --reasoning-preserve": "that is how it already is",
    }
)
_REFUSED = _by_flag(
    {
        "--lora --lora-scaled --control-vector": "merge the adapter into the model",
        "--embedding --embeddings --rerank --reranking --pooling": "Bellpull only generates text",
        "--ssl-key-file --ssl-cert-file --api-prefix": "put a reverse proxy in front",
        "-mm --mmproj -mmu --mmproj-url": "load a model with images from its safetensors",
        "--chat-template": "give a Jinja file with --chat-template-file",
        "--grammar --grammar-file -j --json-schema -jf --json-schema-file": (
            "send it with each request"
        ),
        "--mirostat --dynatemp-range --adaptive-target": "use --min-p, --top-n-sigma or --typical",
        "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx "
        "--override-kv": "change it in the model's config.json",
        "-ot --override-tensor -ncmoe --n-cpu-moe": "use --cpu-moe and --moe-cache-mib",
        "--rpc --models-dir --models-preset": "run several engines on one bus, with --nats",
        "-mu --model-url": "download the file, and give it to -m",
        "--slot-save-path": "slots own no memory, so there is none to save",
        "--log-file": "redirect the standard error stream",
    }
)
_SPECIAL = _by_flag(
    {
        "-ngl --gpu-layers --n-gpu-layers": "layers",
        "-dev --device": "device",
        "-ctk --cache-type-k -ctv --cache-type-v": "cache",
        "-np --parallel": "slots",
        "-rea --reasoning --reasoning-budget --reasoning-effort": "reasoning",
        "-l --logit-bias": "bias",
        "--dry-sequence-breaker": "breaker",
        "-hff --hf-file": "file",
        "-hft --hf-token": "token",
    }
)
_QUANT = re.compile(r"(?i)(?:UD-)?(?:I?Q\d|MXFP4|BF16|F16|F32)[A-Z0-9_]*(?=(-\d+-of-\d+)?\.gguf$)")


@dataclass
class Translation:
    words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[Any]] = field(default_factory=dict)  # defaults that flags add to
    quant: str = ""

    def default(self, name: str, value: str) -> None:
        self.words += ["--default", f"{name}={value}"]

    def special(self, flag: str, value: str) -> None:
        match _SPECIAL[flag], value.lower():
            case "layers", "0":
                self.words += ["--device", "cpu"]
            case "layers", _:
                reason = "a GPU is used if there is one; see --device and --layer-split"
                self.notes.append(f"{flag} changes nothing: {reason}")
            case "device", names:
                names = re.sub(r"cuda(\d)", r"cuda:\1", "cpu" if names == "none" else names)
                self.words += ["--device", names]
            case "cache", kind:
                ours = "f16" if kind in ("f16", "bf16", "f32") else "q8_0"
                self.words += ["--cache-type", ours]
                self.notes.append(f"{flag} sets --cache-type {ours}, for keys and values alike")
            case "slots", count:
                self.words += [] if count == "-1" else ["--batch", value]
            case "reasoning", "auto" | "default" | "-1":
                pass
            case "reasoning", "off" | "0":
                self.default("reasoning_effort", "none")
            case "reasoning", level if flag != "--reasoning-budget":
                self.default("reasoning_effort", level)
            case "bias", _ if found := re.fullmatch(r"(\d+)([+-](?:inf|\d*\.?\d+))", value):
                bias = False if found[2] == "-inf" else min(float(found[2]), 1e9)
                self.lists.setdefault("logit_bias", []).append([int(found[1]), bias])
            case "breaker", text:
                breakers = self.lists.setdefault("dry_sequence_breakers", [])
                breakers += [] if text == "none" else [value.replace("\\n", "\n")]
            case "file", _ if found := _QUANT.search(value):
                self.quant = found[0]
            case "token", _:
                self.environment["HF_TOKEN"] = value
            case kind, _:
                advice = {"bias": "write 15043+1", "file": "use -hf REPO:QUANT"}
                advice_now = advice.get(kind, "use 0 to turn reasoning off, or -1")
                raise SetupError(f"{flag} cannot be {value!r}; {advice_now}")


def _value(flag: str, rest: list[str]) -> str:
    if not rest:
        raise SetupError(f"{flag} needs a value")
    return rest.pop(0)


def translate(arguments: list[str]) -> Translation:
    found, rest = Translation(), list(arguments)
    tables = (_RENAMED, _DEFAULTS, _SPECIAL)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        flag = flag.replace("_", "-")
        idle = next((form for form in (flag, f"{flag}=", f"{flag}?") if form in _IDLE), "")
        if equals and (idle or any(flag in table for table in tables)):
            rest.insert(0, value)
        if flag in _REFUSED:
            raise SetupError(f"llama-server's {flag} is not supported; {_REFUSED[flag]}")
        if flag in _RENAMED:
            found.words += [_RENAMED[flag], _value(flag, rest)]
        elif flag in _DEFAULTS:
            found.default(_DEFAULTS[flag], _value(flag, rest))
        elif flag in _SPECIAL:
            found.special(flag, _value(flag, rest))
        elif idle:
            if idle.endswith("=") or (idle.endswith("?") and rest and rest[0][:1] != "-"):
                _value(flag, rest)
            found.notes.append(f"{flag} changes nothing: {_IDLE[idle]}")
        elif flag == "--offline":
            found.environment["HF_HUB_OFFLINE"] = "1"
        else:
            found.words += _SWITCHES.get(flag, [word])
    if sum(word.partition("=")[0] in ("-m", "--model") for word in found.words) > 1:
        raise SetupError(
            "-m is given more than once, and a process serves one model; for several, run a "
            "`bellpull engine --nats URL -m MODEL` for each"
        )
    for name, items in found.lists.items():
        found.default(name, json.dumps(items))
    if found.quant and "--model" in found.words:
        at = found.words.index("--model") + 1
        found.words[at] = f"{found.words[at].partition(':')[0]}:{found.quant}"
    return found


def from_llama_server(arguments: list[str]) -> list[str]:
    """The arguments for Typer. The commands that are clients have flags of their own."""
    if not arguments or arguments[0] not in COMMANDS:
        return arguments
    found = translate(arguments)
    os.environ.update(found.environment)
    for note in found.notes:
        print(f"note: {note}", file=sys.stderr)
    return found.words
