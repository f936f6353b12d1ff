"""What a process's flags connect it to: the bus, and a store of pages."""

from pathlib import Path
from typing import TYPE_CHECKING

from bellpull.bus.base import Bus
from bellpull.cli.options import CommonFlags, listed
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.store.base import Store
from bellpull.errors import SetupError
from bellpull.files import read_text

if TYPE_CHECKING:
    from bellpull.bus.nats import NatsBus


def _nats(flags: CommonFlags) -> "NatsBus":
    from bellpull.bus.nats import NatsBus, tls_context

    files = (flags.nats_ca, flags.nats_cert, flags.nats_key)
    login = read_text(flags.nats_login, "--nats-login").strip() if flags.nats_login else ""
    return NatsBus(listed(flags.nats), tls_context(*files) if any(files) else None, login)


def make_bus(flags: CommonFlags) -> Bus:
    if listed(flags.nats):
        return _nats(flags)
    from bellpull.bus.memory import MemoryBus

    return MemoryBus()


def open_store(settings: EngineSettings, flags: CommonFlags) -> Store | None:
    # An empty value, as from a shell's variable that is unset, leaves the store off.
    folder, bucket = ((name or "").strip() for name in (settings.cache_dir, settings.cache_bucket))
    if folder and bucket:
        raise SetupError("--cache-dir and --cache-bucket are both given; pages go to one of them")
    if folder:
        from bellpull.engine.store.folder import FolderStore

        return FolderStore(Path(folder), settings.cache_dir_mib << 20)
    if not bucket:
        return None
    if not listed(flags.nats):
        raise SetupError(
            "--cache-bucket is in JetStream, so it needs --nats URL; or use --cache-dir"
        )
    from bellpull.engine.store.bucket import BucketStore

    return BucketStore(_nats(flags), bucket, settings.cache_bucket_mib << 20)
