"""The real Codex CLI and Claude Code, in a network namespace that holds only them and Bellpull."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testing.processes import ROOT, tool
from tests.support.cache import cached_folder

PACKAGES = ["openai-codex-cli-bin==0.173.0", "claude-agent-sdk==0.2.205", "mcp==2.4.1"]
CONTEXT = 40_000


def _install(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *PACKAGES], check=True)


@pytest.fixture(scope="session")
def agents():
    return cached_folder("agents", _install)


class Stage:
    """A server with a scripted model, and a home and a project for an agent."""

    def __init__(self, processes, smol, agents):
        self._processes, self._agents = processes, agents
        self.home, self.project = (processes.folder / name for name in ("home", "project"))
        self.home.mkdir()
        self.project.mkdir()
        self._script = processes.folder / "script.json"
        actor = [sys.executable, "-m", "tests.support.actor", smol, self._script, CONTEXT]
        loopback = ["sh", "-c", f'{tool("ip")} link set lo up && exec "$@"', "-"]
        server = processes.start("unshare", "--map-root-user", "--net", *loopback, *actor)
        self.url, self.server = server.ready(), server
        self._inside = [
            "nsenter",
            "-t",
            server.popen.pid,
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        self.mcp = {
            "command": str(agents / "bin/python"),
            "args": [str(Path(__file__).with_name("desk.py"))],
        }

    def documented(self, language):
        """The set-up that the manual gives, for this server."""
        page = (ROOT / "docs/coding-agents.md").read_text()
        block = re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]
        return block.replace("http://127.0.0.1:8080", self.url)

    def learn(self, lines, wait_s=0):
        self._script.write_text(json.dumps({"lines": lines, "wait_s": wait_s}))

    def run(self, program, *arguments, **env):
        """Returns the events that it printed as lines of JSON."""
        binary = next(
            p for p in self._agents.glob(f"lib/*/site-packages/**/{program}") if p.is_file()
        )
        done = subprocess.run(
            [str(word) for word in (*self._inside, binary, *arguments)],
            env={"PATH": "/usr/bin:/bin", "HOME": str(self.home), **env},
            cwd=self.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
            timeout=300,
        )
        print(done.stdout, done.stderr, self.server.log, sep="\n")
        return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def stage(processes, smol, agents):
    return Stage(processes, smol, agents)
