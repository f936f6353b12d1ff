"""Keeps web pages of other sites from using a server that their reader's browser can reach."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from bellpull.gateway.errors import ApiError, quoted


def host_name(authority: str) -> str:
    """From a Host header, or from a value of --allow-host."""
    try:
        name = urlsplit(authority if "://" in authority else f"//{authority}").hostname
    except ValueError:
        name = None
    return (name or authority).rstrip(".")


def _cannot_be_rebound(name: str) -> bool:
    """In DNS rebinding, a site points its own name at this machine to pass as the same origin."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("", "localhost") or name.endswith(".localhost")
    return True


def check(headers: Headers, hosts: Collection[str], origins: Collection[str]) -> None:
    host = headers.get("host", "")
    if not ("*" in hosts or (name := host_name(host)) in hosts or _cannot_be_rebound(name)):
        message = (
            f"this server does not answer to the name {quoted(name)}; "
            "use localhost, or start it with --allow-host NAME"
        )
        raise ApiError(403, message, "host_not_allowed")
    if (origin := headers.get("origin")) is None or "*" in origins or origin.lower() in origins:
        return
    # A proxy may have changed the Host, and then only the browser knows.
    is_own = headers.get("sec-fetch-site") == "same-origin"
    if not is_own and origin.lower().partition("://")[2] != (host.lower() or None):
        message = (
            f"pages of {quoted(origin)} may not use this server; "
            "start it with --allow-origin ORIGIN"
        )
        raise ApiError(403, message, "origin_not_allowed")
