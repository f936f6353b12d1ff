"""Gets an image's file from its URL."""

import asyncio
import base64
import re
from dataclasses import dataclass

from bellpull.gateway.errors import ApiError, bad_request, quoted
from bellpull.gateway.limits.offload import offload

MAX_REMOTE_BYTES = 20 << 20
REMOTE_WAIT_S = 10.0
MAX_REDIRECTS = 3

# A data URL's prefix, or none before what can only be base64. No image is shorter than that.
_BASE64_START = re.compile(r"\s{0,200}data:[^,]{0,200};base64,|(?=[\w\s+/%-]{32})", re.IGNORECASE)
# Splitting at these, as `unquote` and `str.split` do, could make millions of strings.
_BLANKS = str.maketrans("", "", " \t\r\n")
_ESCAPES = {form % ord(c): c for c in "+/= \t\r\n" for form in ("%%%02X", "%%%02x")}


@dataclass(frozen=True)
class ImageSource:
    url: str
    is_coarse: bool = False  # one tile will do

    @property
    def is_remote(self) -> bool:
        return self.url[:64].lstrip().lower().startswith(("http://", "https://"))


def bad_image(number: int, problem: str) -> ApiError:
    return bad_request(f"image {number} {problem}", "messages", "invalid_image")


def _decoded(number: int, text: str) -> bytes:
    """Takes base64 in either alphabet, with line breaks, and with or without padding."""
    for escape, digit in _ESCAPES.items():
        text = text.replace(escape, digit)
    digits = text.translate(_BLANKS).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise bad_image(
            number, "is not valid base64; send it as data:image/png;base64,..."
        ) from None


async def _download(number: int, url: str) -> bytes:
    import httpx  # slow to import, and seldom needed

    headers = {"accept-encoding": "identity", "user-agent": "bellpull"}
    try:
        # Making a client reads the system's certificates.
        async with await asyncio.to_thread(httpx.AsyncClient, headers=headers) as client:
            request = client.build_request("GET", url, timeout=None)
            # Left to follow redirects, httpx would read their bodies without a bound.
            for _ in range(1 + MAX_REDIRECTS):
                response = await client.send(request, stream=True)
                if response.next_request is None:
                    break
                request = response.next_request
                await response.aclose()
            if response.status_code != 200:
                raise bad_image(number, f"got status {response.status_code}; check its URL")
            data = bytearray()
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > MAX_REMOTE_BYTES:
                    raise bad_image(number, f"is over {MAX_REMOTE_BYTES >> 20} MiB; shrink it")
            return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError) as error:
        problem = f"could not be fetched ({type(error).__name__}); check its URL"
        raise bad_image(number, problem) from None


async def file_of(number: int, source: ImageSource, allow_remote: bool) -> bytes:
    url = source.url
    if start := _BASE64_START.match(url):
        return await offload(len(url), lambda: _decoded(number, url[start.end() :]))
    advice = "send it as data:image/png;base64,..."
    if not source.is_remote:
        raise bad_image(number, f"has the URL {quoted(url)}; {advice}")
    if not allow_remote:
        problem = f"is a remote URL; {advice}, or start the gateway with --allow-remote-images"
        raise bad_image(number, problem)
    try:
        async with asyncio.timeout(REMOTE_WAIT_S):
            return await _download(number, url.strip())
    except TimeoutError:
        raise bad_image(number, f"took over {REMOTE_WAIT_S:g} s to fetch; {advice}") from None
