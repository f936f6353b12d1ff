"""Fills the fleet's volumes: python prepare.py SECRETS CONFIG

The password of NATS is made up once. This folder's files are copied on every start, because each
image has a user of its own, who may not be allowed to read the checkout.
"""

import os
import secrets
import sys
from pathlib import Path


def write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


os.umask(0o022)
secret_folder, config_folder = map(Path, sys.argv[1:])
login = secret_folder / "login"
if not login.exists():
    write(login, f"bellpull:p{secrets.token_hex(24)}\n".encode())
user, _, password = login.read_text().strip().partition(":")
authorization = f'authorization {{ user: "{user}", password: "{password}" }}\n'
write(secret_folder / "nats.conf", authorization.encode())

here = Path(__file__).parent
for source in here.rglob("*"):
    if source.suffix in (".cfg", ".json", ".yml"):
        write(config_folder / source.relative_to(here), source.read_bytes())
