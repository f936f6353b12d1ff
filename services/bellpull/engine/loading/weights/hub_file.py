"""A file of weights that is still on the Hugging Face hub."""

from pathlib import Path

from bellpull.engine.loading.weights.checkpoint import WeightsFile
from bellpull.errors import SetupError

START_BYTES = 64 << 10  # most headers of safetensors fit
TIMEOUT_S = 30.0


def not_given(repo: str, error: Exception) -> SetupError:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return SetupError(
        f"{repo} is not a file or folder here, and the Hugging Face hub did not give it "
        f"({cause}); check the name and the network, and set HF_TOKEN for a gated model"
    )


class HubFile(WeightsFile):
    """Fetches only the bytes that are read. It has no `handle`, so the core cannot load it."""

    def __init__(self, path: Path, repo: str, revision: str | None, name: str) -> None:
        from huggingface_hub import hf_hub_url

        self.path = path
        self._repo = repo
        self._url = hf_hub_url(repo, name, revision=revision)
        self._start = self._fetch(0, START_BYTES)

    def _fetch(self, offset: int, size: int) -> bytes:
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
            http_stream_backoff,
        )

        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        headers = build_hf_headers(headers=wanted)
        with http_stream_backoff("GET", self._url, headers=headers, timeout=TIMEOUT_S) as got:
            hf_raise_for_status(got)
            # A mirror may ignore the range, and send the file from its start.
            is_range = got.status_code == 206
            length = got.headers["Content-Range" if is_range else "Content-Length"]
            self.size = int(length.rpartition("/")[2])
            data, unwanted = bytearray(), 0 if is_range else offset
            for chunk in got.iter_bytes():
                data += chunk[unwanted:]
                unwanted = max(unwanted - len(chunk), 0)
                if not is_range and len(data) >= size:
                    break
        return bytes(data[:size])

    def read(self, offset: int, size: int) -> bytes:
        end = min(offset + size, self.size)
        if end <= max(offset, len(self._start)):
            return self._start[offset:end]
        try:
            return self._fetch(offset, end - offset)
        except Exception as error:  # the hub's client raises its HTTP library's errors as well
            raise not_given(self._repo, error) from None
