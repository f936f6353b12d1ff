class ApiError(Exception):
    """A request cannot be served. The message says what was given, the limit and the fix."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param


def client_left() -> ApiError:
    return ApiError(499, "the client left")


def bad_request(message: str, param: str | None = None, code: str | None = None) -> ApiError:
    return ApiError(400, message, code, param)


def quoted(text: object) -> str:
    """A user's text for a message: short, and with nothing in it that could break a line."""
    shown = repr(text)
    return shown if len(shown) <= 80 else f"{shown[:77]}..."
