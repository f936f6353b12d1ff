"""Writes a NATS login, unless there is one, and the configuration that demands it."""

import secrets
import sys
from pathlib import Path

folder = Path(sys.argv[1])
login = folder / "login"
if not login.exists():
    login.write_text(f"bellpull:p{secrets.token_hex(24)}\n")
user, _, password = login.read_text().strip().partition(":")
(folder / "nats.conf").write_text(f'authorization {{ user: "{user}", password: "{password}" }}\n')
