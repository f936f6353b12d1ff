"""The API keys, with their names and limits. The key file is read again when it changes."""

import asyncio
import contextlib
import hashlib
import logging
import re
from collections.abc import Callable

from bellpull.errors import SetupError
from bellpull.files import read_text
from bellpull.flags import is_quoted
from bellpull.gateway.limits.context import Client
from bellpull.gateway.settings import GatewaySettings

LOOK_EVERY_S = 0.5
# A key may have spaces in it, so it ends only where a setting begins.
_FIRST_SETTING = re.compile(r"\s+(?=[A-Za-z][\w-]*\s*=\s*[^=\s])")
_SETTING = re.compile(r"""([\w-]+)\s*=\s*("[^"]*"|'[^']*'|[^\s,]+)[\s,]*(?:#.*)?""")
_NAME = re.compile(r"[\w .@+'-]{1,64}")
_COUNTS = {"sequences": "max_sequences", "tokens-per-minute": "tokens_per_minute"}
_ADVICE = "write KEY name=ann sequences=4 tokens-per-minute=10000 admin=true, or only some of these"

log = logging.getLogger(__name__)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _with_settings(client: Client, text: str) -> Client:
    """No error may quote `text`, which could be part of a key."""
    while text:
        if (match := _SETTING.match(text)) is None:
            raise ValueError("a setting is not NAME=VALUE")
        setting, value = match[1].lower().replace("_", "-"), match[2].strip("\"'")
        text = text[match.end() :]
        if setting == "name":
            if not _NAME.fullmatch(value):
                raise ValueError("a name takes up to 64 letters, digits, spaces and .@+'-_")
            client = client._replace(name=value)
        elif setting == "admin":
            if value.lower() not in ("true", "false"):
                raise ValueError("admin is neither true nor false")
            client = client._replace(sees_all=value.lower() == "true")
        elif setting not in _COUNTS:
            raise ValueError("a setting is unknown")
        elif re.fullmatch("0*[1-9][0-9]{0,8}", digits := value.replace("_", "")):
            client = client._replace(**{_COUNTS[setting]: int(digits)})  # type: ignore[arg-type]
        else:
            raise ValueError(f"{setting} is not a whole number from 1 to 999999999")
    return client


class Keyring:
    def __init__(self, settings: GatewaySettings) -> None:
        self._file = settings.key_file
        self._tenants: dict[bytes, str] = {}
        self._given = {_digest(key.encode()): self._client(key) for key in settings.api_keys}
        for key in settings.admin_keys:
            self._given[_digest(key.encode())] = self._client(key)._replace(sees_all=True)
        # A file that has lost its last key must not open the server to everybody.
        self.is_required = bool(self._given or self._file)
        self._use({})
        self._text = ""
        self._told_to_reload = asyncio.Event()
        if self._file:
            self._text = read_text(self._file, "--api-key-file")
            if not (in_file := self._parse(self._text, _refuse)):
                raise SetupError(f"--api-key-file {self._file} has no keys; put one on each line")
            self._use(in_file)

    def _use(self, in_file: dict[bytes, Client]) -> None:
        self._clients = clients = self._given | in_file
        self._limits = {client.tenant: client.tokens_per_minute for client in clients.values()}

    def _client(self, key: str) -> Client:
        if (digest := _digest(key.encode())) not in self._tenants:
            # The tenant travels on the bus, so it must be slow to turn back into the key.
            slow = hashlib.pbkdf2_hmac("sha256", key.encode(), b"bellpull tenant", 20_000, 12)
            self._tenants[digest] = slow.hex()
        tenant = self._tenants[digest]
        return Client(tenant, tenant, f"key-{tenant[:8]}", sees_all=False)

    def _parse(self, text: str, on_error: Callable[[str], None]) -> dict[bytes, Client]:
        found: dict[bytes, Client] = {}
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if not line or line[0] == "#":
                continue
            key, *settings = _FIRST_SETTING.split(line, 1)
            digest = _digest(key.encode())
            try:
                if is_quoted(key):
                    raise ValueError("the key has quotes around it, which no client would send")
                known = found.get(digest) or self._given.get(digest) or self._client(key)
                found[digest] = _with_settings(known, "".join(settings))
            except ValueError as error:
                on_error(f"in line {number} of --api-key-file {self._file}, {error}; {_ADVICE}")
        return found

    def find(self, key: bytes) -> Client | None:
        """Looks its digest up, so that the time taken tells nothing of any key."""
        return self._clients.get(_digest(key))

    def __len__(self) -> int:
        return len(self._clients)

    def tokens_per_minute(self, tenant: str) -> int:
        return self._limits.get(tenant, 0)

    def reload_now(self) -> None:
        self._told_to_reload.set()

    async def follow_file(self) -> None:
        """Polls the text, which works through symlinks, mounts and every kind of editor."""
        seen, problem = self._text, ""
        while self._file:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._told_to_reload.wait(), LOOK_EVERY_S)
            is_told = self._told_to_reload.is_set()
            self._told_to_reload.clear()
            try:
                text = await asyncio.to_thread(read_text, self._file, "--api-key-file")
            except SetupError as error:
                if str(error) != problem:
                    log.error("%s; the keys stay as they were", problem := str(error))
                continue
            # Only a text that was read twice counts, since a file being saved may be half there.
            if is_told or text == seen != self._text:
                await asyncio.to_thread(self._reload, text)
            seen, problem = text, ""

    def _reload(self, text: str) -> None:
        in_file = self._parse(text, lambda problem: log.error("%s. That key is refused", problem))
        self._use(in_file)
        self._text = text
        log.info("read %d keys from %s", len(in_file), self._file)


def _refuse(problem: str) -> None:
    raise SetupError(problem) from None
