"""The flags, in groups that the commands share. An engine's are in engine/loading/settings.py."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

import typer

from bellpull.allocator.policy import SlotPolicy
from bellpull.cli.config_file import TABLES, ModelTables, after_config, load_config
from bellpull.engine.loading.settings import EngineSettings
from bellpull.errors import SetupError
from bellpull.flags import flag, is_quoted


def listed(values: list[str] | None) -> tuple[str, ...]:
    """A list flag may be repeated, and each value may hold several, between commas or spaces."""
    return tuple(word for value in values or [] for word in re.findall(r"[^,\s]+", value))


def _one_a_line(context: typer.Context, param: typer.CallbackParam, given: Any) -> Any:
    """A path may have spaces, so a variable that lists several has one on each line."""
    source = context.get_parameter_source(str(param.name))
    if source and source.name == "ENVIRONMENT":
        return os.environ[str(param.envvar)].strip().splitlines()
    return given


def refuse_quoted_variables(environment: Mapping[str, str]) -> None:
    """`docker run --env-file` keeps the quotes that a shell would take off."""
    for name, value in environment.items():
        if name.startswith("BELLPULL_") and is_quoted(value):
            raise SetupError(
                f"{name} has quotes around its value, as an env file leaves them; remove them"
            )


@dataclass(frozen=True)
class _ConfigFlag:
    config: Path | None = flag(
        None,
        "--config",
        "A TOML file with a key for each flag.",
        callback=load_config,
        is_eager=True,
    )


@dataclass(frozen=True)
class EngineFlags(EngineSettings):
    """The models of a process, and the settings that they share."""

    model: str = ""  # each model has its own
    models: list[str] | None = flag(
        None,
        "--model -m",
        "Hub id, repo:QUANT, folder or GGUF file. Repeat it for several.",
        is_one_a_line=True,
    )
    models_dir: str | None = flag(
        None, "--models-dir", "A folder of models, each loaded when it is first used."
    )
    models_max: int = flag(
        0,
        "--models-max",
        "The most of those that are loaded at once.",
        min=0,
        show_default="as many as fit",
    )
    tables: ModelTables = field(default_factory=dict)  # from --config


@dataclass
class GatewayFlags:
    help_panel = "Gateway"

    host: str = flag("127.0.0.1", "--host", "The addresses to listen on (HOST,HOST...).")
    port: int = flag(8080, "--port", "0 picks a free one.", min=0, max=65535)
    api_key: list[str] | None = flag(None, "--api-key", "Require one of these keys (KEY,KEY...).")
    api_key_file: Path | None = flag(
        None, "--api-key-file", "More keys, with names and limits; reloaded."
    )
    admin_key: list[str] | None = flag(
        None, "--admin-key", "Keys that see everybody's requests and usage."
    )
    allow_origin: list[str] | None = flag(
        None, "--allow-origin", "Web origins that may call the API, localhost, or *."
    )
    allow_host: list[str] | None = flag(
        None,
        "--allow-host",
        "Names that this server answers to, beside localhost, or *.",
        show_default="any, unless it listens on loopback",
    )
    budget_mib: int = flag(
        128, "--budget-mib", "Memory for one key's images, and again for its prompts.", min=4
    )
    engine_wait: float = flag(
        30.0, "--engine-wait", "Seconds that a request waits while no engine serves it.", min=0
    )
    drain_delay: float = flag(
        0.0,
        "--drain-delay",
        "Seconds after SIGTERM in which /health fails and requests are still taken.",
        min=0,
    )
    default: list[str] | None = flag(
        None,
        "--default",
        "A value for requests that leave a field out. --temp, --top-k and the like set these.",
        metavar="FIELD=VALUE",
        callback=after_config,
    )
    chat_template_file: Path | None = flag(
        None, "--chat-template-file", "A Jinja template, instead of the model's."
    )
    spare_replies: int = flag(
        0,
        "--spare-replies",
        "Replies made ahead in idle slots, for a client that asks the same again.",
        min=0,
        max=8,
    )
    allow_remote_images: bool = flag(
        False, "--allow-remote-images", "Fetch the http(s) URLs of images in chats."
    )
    image_edge: int | None = flag(
        None,
        "--image-edge",
        "Scale images to this longest edge; fewer pixels are read sooner.",
        min=1,
        show_default="the model's",
    )
    webui: bool = flag(True, "--webui/--no-webui", "Serve the chat page and the monitor.")
    jaeger_url: str | None = flag(
        None, "--jaeger-url", "Where browsers find Jaeger: a URL, or :PORT."
    )
    tables: ModelTables = field(default_factory=dict)  # from --config


@dataclass
class AllocatorFlags:
    help_panel = "Allocator"

    slot_policy: SlotPolicy = flag(
        SlotPolicy.SPREAD, "--slot-policy", "How a slot is picked among several groups."
    )
    max_queue: int = flag(
        256, "--max-queue", "Waiting requests, per model and key, before 429.", min=0
    )


@dataclass(frozen=True)
class CommonFlags(_ConfigFlag):
    help_panel = "Bus and process"

    nats: list[str] | None = flag(None, "--nats", "NATS servers (URL,URL...).")
    nats_login: Path | None = flag(
        None, "--nats-login", "A file that holds USER:PASSWORD, or a token."
    )
    nats_ca: Path | None = flag(None, "--nats-ca", "The CA that signed the servers' certificates.")
    nats_cert: Path | None = flag(None, "--nats-cert", "A client certificate.")
    nats_key: Path | None = flag(None, "--nats-key", "The client certificate's key.")
    drain: float = flag(
        30.0, "--drain", "Seconds that SIGTERM waits for replies in progress.", min=0
    )
    health_file: Path | None = flag(
        None, "--health-file", "Made anew every second while the process can work."
    )
    log_level: Literal["debug", "info", "warning", "error"] = flag(
        "info", "--log-level", "How much is logged."
    )


@dataclass(frozen=True)
class InspectFlags(_ConfigFlag, EngineSettings):
    """An engine's flags, so that `serve` can be swapped for `inspect`."""

    model: str = flag("", "--model -m", "The same as MODEL.", hidden=True)
    given: Annotated[
        str, typer.Argument(metavar="MODEL", help="Hub id, repo:QUANT, folder or GGUF file.")
    ] = ""
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False


# By each name of each flag above.
TAKES_VALUE = {
    name: each.type is not bool
    for group in (EngineFlags, GatewayFlags, AllocatorFlags, CommonFlags)
    for each in fields(group)
    for names in each.metadata.get("names", ())
    for name in names.split("/")
}


def _parameter(given: Field[Any], panel: str) -> Parameter:
    """A field as Typer wants it. One that `flag` did not make is annotated for Typer already."""
    annotation: Any = given.type
    if more := dict(given.metadata):
        names = more.pop("names")
        if more.pop("is_one_a_line", False):
            more["callback"] = _one_a_line
        variable = "BELLPULL_" + names[0][2:].partition("/")[0].upper().replace("-", "_")
        option = typer.Option(
            *names, envvar=variable, rich_help_panel=panel, case_sensitive=False, **more
        )
        annotation = Annotated[annotation, option]
    default = Parameter.empty if given.default is MISSING else given.default
    return Parameter(given.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _flags(group: Any) -> list[Field[Any]]:
    return [each for each in fields(group) if each.metadata or get_origin(each.type) is Annotated]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a command's dataclass parameters as its flags."""
    groups = [parameter.annotation for parameter in signature(command).parameters.values()]
    parameters = [
        Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context),
        *(_parameter(each, group.help_panel) for group in groups for each in _flags(group)),
    ]

    def call(context: typer.Context, **values: Any) -> None:
        values["tables"] = context.meta.get(TABLES, {})
        named = ([f.name for f in fields(group) if f.name in values] for group in groups)
        command(
            *(g(**{n: values[n] for n in names}) for g, names in zip(groups, named, strict=True))
        )

    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
