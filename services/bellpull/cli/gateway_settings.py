"""A gateway's settings, from its flags."""

import json
import os
import re
import resource
from pathlib import Path
from typing import Any

from bellpull.cli.options import GatewayFlags, listed
from bellpull.errors import SetupError
from bellpull.files import read_text
from bellpull.flags import is_quoted
from bellpull.gateway.errors import ApiError
from bellpull.gateway.http.auth import host_name
from bellpull.gateway.http.defaults import checked_defaults
from bellpull.gateway.prompt.template import ChatTemplate
from bellpull.gateway.settings import GatewaySettings

# File descriptors that connections must leave for the model, the bus and the workers.
RESERVED_FILES = 128


def _keys(given: list[str] | None, flag: str) -> tuple[str, ...]:
    if given and not listed(given):
        raise SetupError(f"{flag} is empty; give a key, or leave the flag out for no keys")
    if any(map(is_quoted, (*(given or ()), *listed(given)))):
        raise SetupError(f"{flag} has quotes around it, which no client would send; remove them")
    return listed(given)


def _check_not_left_open(flags: GatewayFlags) -> None:
    """Whoever has set llama-server's variables for keys expects this server to ask for one."""
    has_keys = flags.api_key or flags.admin_key or flags.api_key_file
    for name in ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"):
        if os.environ.get(name) and not has_keys:
            raise SetupError(
                f"{name} is not read, so this server would be open to all; "
                "give --api-key or --api-key-file, or unset it"
            )


def _hosts(given: list[str] | None, own: str, is_loopback: bool) -> tuple[str, ...]:
    if not (names := listed(given)) and not is_loopback:
        return ("*",)
    return tuple(map(host_name, (*names, *listed([own]))))


def _most_connections() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(GatewaySettings.max_connections, max(files // 2, files - RESERVED_FILES))


def checked_template(path: Path | None) -> str | None:
    if path is None:
        return None
    source = read_text(path, "--chat-template-file")
    if problem := ChatTemplate(source).problem:
        raise SetupError(f"--chat-template-file {path} cannot be used: {problem}")
    return source


def _defaults(pairs: list[str]) -> dict[str, Any]:
    given = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise SetupError(f"--default is {pair!r}; write FIELD=VALUE, as in temperature=0.7")
        try:
            value = json.loads(text)
        except ValueError:
            value = text
        given[name.strip().replace("-", "_")] = value
    try:
        return checked_defaults(given)
    except ApiError as error:
        raise SetupError(f"a default for requests is wrong: {error.message}") from None


def _jaeger_url(given: str | None) -> str | None:
    if not (url := (given or "").strip().rstrip("/")):
        return None
    if "://" in url and not url.lower().startswith(("http://", "https://")):
        raise SetupError(f"--jaeger-url is {url!r}; give one such as http://localhost:16686")
    # A port alone is left to the page, which puts its own host before it.
    return url if "://" in url or re.match(r":\d|/", url) else f"http://{url}"


def settings_from(flags: GatewayFlags, is_alone: bool, is_loopback: bool = True) -> GatewaySettings:
    _check_not_left_open(flags)
    return GatewaySettings(
        api_keys=_keys(flags.api_key, "--api-key"),
        admin_keys=_keys(flags.admin_key, "--admin-key"),
        key_file=flags.api_key_file,
        allowed_hosts=_hosts(flags.allow_host, flags.host, is_loopback),
        budget_bytes=flags.budget_mib << 20,
        max_connections=_most_connections(),
        allowed_origins=tuple(origin.rstrip("/").lower() for origin in listed(flags.allow_origin)),
        engine_wait_s=flags.engine_wait,
        drain_delay_s=flags.drain_delay,
        is_alone=is_alone,
        has_pages=flags.webui,
        jaeger_url=_jaeger_url(flags.jaeger_url),
        chat_template=checked_template(flags.chat_template_file),
        defaults=_defaults(flags.default or []),
        model_defaults={
            name: _defaults([*(flags.default or ()), *table["default"]])
            for name, table in flags.tables.items()
            if "default" in table
        },
        spare_replies=flags.spare_replies,
        allow_remote_images=flags.allow_remote_images,
        image_edge=flags.image_edge,
    )
