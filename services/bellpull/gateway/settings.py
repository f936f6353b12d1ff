"""What the flags set for a gateway."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class GatewaySettings:
    api_keys: tuple[str, ...] = ()
    admin_keys: tuple[str, ...] = ()
    key_file: Path | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ("*",)  # names, beside localhost and any address
    budget_bytes: int = 128 << 20  # for each owner
    max_connections: int = 16384
    engine_wait_s: float = 30.0
    drain_delay_s: float = 0.0
    is_alone: bool = False  # no other process can join, so a task's only model answers to any name
    # Their GGUF files, without the folders, which are not for clients to know.
    model_files: dict[str, str] = field(default_factory=dict)
    has_pages: bool = True
    jaeger_url: str | None = None
    chat_template: str | None = None  # instead of the models' own
    defaults: dict[str, Any] = field(default_factory=dict)  # for requests' fields
    model_defaults: dict[str, dict[str, Any]] = field(default_factory=dict)  # in their place
    spare_replies: int = 0
    allow_remote_images: bool = False
    image_edge: int | None = None  # pixels, if fewer than a model asks for

    def defaults_for(self, model: str) -> dict[str, Any]:
        return self.model_defaults.get(model, self.defaults)
