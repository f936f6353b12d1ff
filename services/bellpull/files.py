"""Reads the small text files that flags name."""

from pathlib import Path

from bellpull.errors import SetupError

MOST_FILE_BYTES = 1 << 20


def read_text(path: Path, flag: str) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
        if len(data) <= MOST_FILE_BYTES:
            return data.decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {flag} as UTF-8 text: {error}") from None
    raise SetupError(f"{flag} {path} is over {MOST_FILE_BYTES >> 20} MiB; is it the right file?")
