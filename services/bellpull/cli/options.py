"""The flags, in groups that the commands share. Each is also a BELLPULL_* variable."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from bellpull.allocator.policy import SlotPolicy
from bellpull.cli.config_file import after_config, load_config


def flag(name: str, text: str, *short: str, **more: Any) -> Any:
    variable = "BELLPULL_" + name.removeprefix("--").partition("/")[0].upper().replace("-", "_")
    return typer.Option(name, *short, help=text, envvar=variable, **more)


def listed(values: list[str] | None) -> tuple[str, ...]:
    """A list flag may be repeated, and each value may hold several, between commas or spaces."""
    return tuple(word for value in values or [] for word in re.findall(r"[^,\s]+", value))


class Quantize(StrEnum):
    Q8_0 = "q8_0"
    Q4_0 = "q4_0"


class CacheType(StrEnum):
    F16 = "f16"
    Q8_0 = "q8_0"


class Kernels(StrEnum):
    AVX512 = "avx512"
    AVX512BW = "avx512bw"
    AVX2 = "avx2"
    NEON = "neon"
    PORTABLE = "portable"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


_engine = functools.partial(flag, rich_help_panel="Engine")
_gateway = functools.partial(flag, rich_help_panel="Gateway")
_allocator = functools.partial(flag, rich_help_panel="Allocator")
_common = functools.partial(flag, rich_help_panel="Bus and process")

ConfigFile = Annotated[
    Path | None,
    _common(
        "--config", "A TOML file with a key for each flag.", callback=load_config, is_eager=True
    ),
]


@dataclass
class EngineFlags:
    model: Annotated[str, _engine("--model", "Hub id, repo:QUANT, folder or GGUF file.", "-m")]
    alias: Annotated[str | None, _engine("--alias", "The model's name in the API.", "-a")] = None
    batch: Annotated[
        int | None,
        _engine(
            "--batch",
            "Slots: sequences that run at once.",
            "-np",
            "--parallel",
            min=1,
            max=1024,
            show_default="16",
        ),
    ] = None
    ctx_size: Annotated[
        int,
        _engine(
            "--ctx-size",
            "Tokens that one request may use.",
            "-c",
            min=0,
            max=1 << 24,
            show_default="the model's",
        ),
    ] = 0
    kv_tokens: Annotated[
        int | None,
        _engine(
            "--kv-tokens",
            "The KV pool that all requests share.",
            min=16,
            show_default="from free memory",
        ),
    ] = None
    threads: Annotated[
        int,
        _engine(
            "--threads",
            "Compute threads, for all stages together.",
            "-t",
            min=-1,
            max=1024,
            show_default="one per core, shared with other engines",
        ),
    ] = 0
    device: Annotated[
        str, _engine("--device", "auto, cpu, cuda, or one for each stage (cuda:0,cpu).", "-dev")
    ] = "auto"
    cache_type: Annotated[
        CacheType, _engine("--cache-type", "How keys and values are held.", case_sensitive=False)
    ] = CacheType.F16
    quantize: Annotated[
        Quantize | None,
        _engine("--quantize", "Quantise float weights at load.", case_sensitive=False),
    ] = None
    layer_split: Annotated[
        str | None,
        _engine("--layer-split", "The first layer of each later stage (K,K...), or auto."),
    ] = None
    batch_groups: Annotated[
        int | None,
        _engine(
            "--batch-groups",
            "Groups of slots; it must divide --batch.",
            min=1,
            max=1024,
            show_default="one per stage",
        ),
    ] = None
    regroup: Annotated[
        bool, _engine("--regroup/--no-regroup", "Move sequences to keep the groups even.")
    ] = True
    trim_stage_weights: Annotated[
        bool, _engine("--trim-stage-weights", "Always so: a stage holds only its own layers.")
    ] = False
    moe_cache_mib: Annotated[
        int | None,
        _engine(
            "--moe-cache-mib",
            "Memory for a model's experts; the rest are read when needed.",
            min=0,
            show_default="all of them",
        ),
    ] = None
    cpu_moe: Annotated[
        bool, _engine("--cpu-moe", "On a GPU, keep the experts in host memory.", "-cmoe")
    ] = False
    window_tokens: Annotated[
        int,
        _engine(
            "--window-tokens",
            "Prompt rows in a window; at most a quarter of it while others decode.",
            min=1,
            max=4096,
        ),
    ] = 256
    draft_max: Annotated[
        int,
        _engine(
            "--draft-max",
            "Most tokens guessed ahead in one step, or 0 for none. The text never changes.",
            min=0,
            max=32,
        ),
    ] = 8
    model_draft: Annotated[
        str | None,
        _engine(
            "--model-draft",
            "A small model with the same tokenizer, to guess ahead.",
            "-md",
            show_default="guesses come from the prompt",
        ),
    ] = None
    kernels: Annotated[
        Kernels | None,
        _engine(
            "--kernels",
            "Force an instruction set.",
            case_sensitive=False,
            show_default="the fastest",
        ),
    ] = None


@dataclass
class GatewayFlags:
    host: Annotated[str, _gateway("--host", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, _gateway("--port", "0 picks a free one.", min=0, max=65535)] = 8080
    api_key: Annotated[
        list[str] | None, _gateway("--api-key", "Require one of these keys (KEY,KEY...).")
    ] = None
    api_key_file: Annotated[
        Path | None, _gateway("--api-key-file", "More keys, with names and limits; reloaded.")
    ] = None
    admin_key: Annotated[
        list[str] | None, _gateway("--admin-key", "Keys that see everybody's requests and usage.")
    ] = None
    allow_origin: Annotated[
        list[str] | None, _gateway("--allow-origin", "Web origins that may call the API, or *.")
    ] = None
    allow_host: Annotated[
        list[str] | None,
        _gateway(
            "--allow-host",
            "Names that this server answers to, beside localhost, or *.",
            show_default="any, unless it listens on loopback",
        ),
    ] = None
    budget_mib: Annotated[
        int,
        _gateway("--budget-mib", "Memory for one key's images, and again for its prompts.", min=4),
    ] = 128
    engine_wait: Annotated[
        float,
        _gateway("--engine-wait", "Seconds that a request waits while no engine serves it.", min=0),
    ] = 30.0
    drain_delay: Annotated[
        float,
        _gateway(
            "--drain-delay",
            "Seconds after SIGTERM in which /health fails and requests are still taken.",
            min=0,
        ),
    ] = 0.0
    default: Annotated[
        list[str] | None,
        _gateway(
            "--default",
            "A value for requests that leave a field out. --temp, --top-k and the like set these.",
            metavar="FIELD=VALUE",
            callback=after_config,
        ),
    ] = None
    chat_template_file: Annotated[
        Path | None, _gateway("--chat-template-file", "A Jinja template, instead of the model's.")
    ] = None
    spare_replies: Annotated[
        int,
        _gateway(
            "--spare-replies",
            "Replies made ahead in idle slots, for a client that asks the same again.",
            min=0,
            max=8,
        ),
    ] = 0
    allow_remote_images: Annotated[
        bool, _gateway("--allow-remote-images", "Fetch the http(s) URLs of images in chats.")
    ] = False
    image_edge: Annotated[
        int | None,
        _gateway(
            "--image-edge",
            "Scale images to this longest edge; fewer pixels are read sooner.",
            min=1,
            show_default="the model's",
        ),
    ] = None
    webui: Annotated[
        bool, _gateway("--webui/--no-webui", "Serve the chat page and the monitor.")
    ] = True
    jaeger_url: Annotated[
        str | None, _gateway("--jaeger-url", "Where browsers find Jaeger: a URL, or :PORT.")
    ] = None


@dataclass
class AllocatorFlags:
    slot_policy: Annotated[
        SlotPolicy,
        _allocator(
            "--slot-policy", "How a slot is picked among several groups.", case_sensitive=False
        ),
    ] = SlotPolicy.SPREAD
    max_queue: Annotated[
        int, _allocator("--max-queue", "Waiting requests, per model and key, before 429.", min=0)
    ] = 256


@dataclass
class CommonFlags:
    config: ConfigFile = None
    nats: Annotated[list[str] | None, _common("--nats", "NATS servers (URL,URL...).")] = None
    nats_login: Annotated[
        Path | None, _common("--nats-login", "A file that holds USER:PASSWORD, or a token.")
    ] = None
    nats_ca: Annotated[
        Path | None, _common("--nats-ca", "The CA that signed the servers' certificates.")
    ] = None
    nats_cert: Annotated[Path | None, _common("--nats-cert", "A client certificate.")] = None
    nats_key: Annotated[Path | None, _common("--nats-key", "The client certificate's key.")] = None
    drain: Annotated[
        float, _common("--drain", "Seconds that SIGTERM waits for replies in progress.", min=0)
    ] = 30.0
    health_file: Annotated[
        Path | None, _common("--health-file", "Made anew every second while the process can work.")
    ] = None
    log_level: Annotated[
        LogLevel, _common("--log-level", "How much is logged.", case_sensitive=False)
    ] = LogLevel.INFO


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a command's dataclass parameters as its flags."""
    groups = {name: p.annotation for name, p in inspect.signature(command).parameters.items()}
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for group in groups.values()
        for parameter in inspect.signature(group).parameters.values()
    ]

    def call(**values: Any) -> None:
        command(
            *(kind(**{f.name: values[f.name] for f in fields(kind)}) for kind in groups.values())
        )

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
