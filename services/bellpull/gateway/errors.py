"""The errors that a client is told of."""

import logging
import re
import reprlib
import traceback

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 160
_SHORT.maxlevel = 3

log = logging.getLogger(__name__)


class ApiError(Exception):
    """A request cannot be served. The message says what was given, the limit and the fix."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        cause: str | None = None,
    ) -> None:
        """`cause` is for the log, so it must have none of the client's text."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after_s = 1
        self._cause = cause

    @property
    def cause(self) -> str:
        """The message of a bad request may quote the prompt, so only its field is named."""
        if self._cause or self.status not in (400, 403, 404, 405):
            return self._cause or self.message
        field = re.match(r"[a-z_]{0,40}", self.param or "")
        return (self.code or "invalid_request") + (f" in {field[0]}" if field and field[0] else "")


class PromptTooLongError(ApiError):
    """Coding agents shorten their history when they get this, so each dialect has a signal for it.

    Anthropic's clients look for the message's first words.
    """

    def __init__(self, prompt_tokens: int, context_tokens: int, explanation: str) -> None:
        most = min(context_tokens, prompt_tokens - 1)  # one that just fits leaves no room to reply
        message = f"prompt is too long: {prompt_tokens} tokens > {most} maximum; {explanation}"
        super().__init__(400, message, "context_length_exceeded", "prompt", message)
        self.prompt_tokens = prompt_tokens
        self.context_tokens = context_tokens


def as_api_error(error: Exception) -> ApiError:
    """Any other error is a bug. It is logged without its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    log.error("Traceback of a %s:\n%s", kind, frames.rstrip())
    return ApiError(500, "the gateway failed; its log has the cause", cause=f"a {kind} was raised")


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, "unavailable")


def client_left() -> ApiError:
    return ApiError(499, "the client left, or had stopped reading")


def bad_request(
    message: str, param: str | None = None, code: str | None = None, cause: str | None = None
) -> ApiError:
    return ApiError(400, message, code, param, cause)


def loggable_bad_request(
    message: str, param: str | None = None, code: str | None = None
) -> ApiError:
    """For a message that quotes nothing of the client's but numbers, and so may be logged."""
    return ApiError(400, message, code, param, message)


def quoted(text: object) -> str:
    """A user's text for a message: short, and with nothing in it that could break a line."""
    shown = _SHORT.repr(text)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."
