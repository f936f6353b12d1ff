"""An operator's values for the fields that a request leaves out."""

from typing import Any

from bellpull.gateway.errors import bad_request, quoted
from bellpull.gateway.http.body import validated
from bellpull.gateway.http.chat_body import ChatOptions
from bellpull.gateway.http.samplers import SamplerFields


class _Defaults(SamplerFields, ChatOptions):
    """The fields that --default can set."""

    truncate: bool = False  # of a request for vectors


def checked_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults = validated(given, _Defaults)
    if unknown := defaults.model_extra:
        known = ", ".join(_Defaults.model_fields)
        raise bad_request(f"{quoted(min(unknown))} cannot have a default; these can: {known}")
    return defaults.model_dump(exclude_unset=True)
