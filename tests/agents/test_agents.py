"""Whole conversations of the real coding agents. Only the model's tokens are scripted."""

import json
import re

import pytest
from PIL import Image

from tests.agents.conftest import CONTEXT

pytestmark = pytest.mark.full

SUMMARY = "We rang bell 333 and read the ledger."
# The agents are told to give up on a stream that is silent for IDLE_S, and must wait for longer.
IDLE_S, WAIT_S = 15, 40


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


DESK = "mcp__desk__bell,mcp__desk__photo,mcp__desk__ledger"
BELL = call("mcp__desk__bell", room={"floor": 3})
PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-bell: ?\n+bell: 333\n*** End Patch\n"


def codex(stage, *arguments, model):
    settings = stage.documented("toml").replace(
        'model = "MODEL"', f'model = "{model}"' if model else ""
    )
    settings = settings.replace("32768", str(CONTEXT)).replace("24000", str(CONTEXT // 2))
    settings = f"tool_output_token_limit = {CONTEXT}\n{settings}"
    desk = "".join(f"{key} = {json.dumps(value)}\n" for key, value in stage.mcp.items())
    settings += f"stream_idle_timeout_ms = {IDLE_S * 1000}\nstream_max_retries = 0\n"
    settings += "[features]\nplugins = false\n"  # which it would fetch from GitHub
    settings += f"[mcp_servers.desk]\nrequired = true\n{desk}"
    (stage.home / ".codex").mkdir(exist_ok=True)
    (stage.home / ".codex/config.toml").write_text(settings)
    flags = ["--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
    return stage.run("codex", "exec", *flags, *arguments, BELLPULL_API_KEY="key")


@pytest.mark.parametrize("model", ["actor", "gpt-5.5"])
def test_codex(stage, model):
    (stage.project / "notes.txt").write_text("bell: ?\n")
    is_known = model != "actor"
    edit = call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}END")
    stage.learn(
        [
            [SUMMARY, "All done."],
            ["CONTEXT CHECKPOINT COMPACTION", SUMMARY],
            ["image was left out", call("mcp__desk__ledger", entries=1400)],
            ["M notes.txt", call("mcp__desk__photo")],
            ["The bell is number 333", call("apply_patch", input=PATCH) if is_known else edit],
            ["You can now call these tools", BELL],
            ["Ring the bell", call("tool_search", query="desk") if is_known else BELL],
        ],
        WAIT_S,
    )
    events = codex(stage, "Ring the bell.", model=model)
    assert (stage.project / "notes.txt").read_text() == "bell: 333\n"
    # The ledger makes it compact, and the request for a summary overflows until it is cut down.
    assert "prompt is too long" in stage.server.log
    assert "status=499" not in stage.server.log  # it gave up on no request
    assert (events[-2]["item"]["text"], events[-1]["type"]) == ("All done.", "turn.completed")


def test_codex_with_its_default_model_which_calls_tools_from_javascript(stage):
    code = "text(await tools.mcp__desk__bell({room: {floor: 3}}))"
    stage.learn([["number 333", "All done."], ["Ring the bell", call("exec", input=code)]])
    assert codex(stage, "Ring the bell.", model=None)[-2]["item"]["text"] == "All done."


def claude(stage, *arguments):
    env = dict(re.findall(r"export (\w+)=(\S+)", stage.documented("sh")))
    env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(5 * CONTEXT)  # so that it runs into the limit
    env |= {
        "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": str(IDLE_S * 1000),
        "CLAUDE_CODE_MAX_RETRIES": "0",
    }
    flags = ["--output-format", "stream-json", "--verbose", "--allowedTools", "Read,Edit,mcp__desk"]
    servers = json.dumps({"mcpServers": {"desk": stage.mcp}})
    return stage.run("claude", *flags, "--mcp-config", servers, "-p", *arguments, **env)


def test_claude_code(stage):
    Image.new("RGB", (8, 8)).save(plan := stage.project / "plan.pdf")
    (notes := stage.project / "notes.txt").write_text("bell: ?\n")
    stage.learn(
        [
            [SUMMARY, "All done."],
            ["create a detailed summary", f"<summary>{SUMMARY}</summary>"],
            ["image was left out", call("mcp__desk__ledger", entries=80)],
            ["file was left out", call("mcp__desk__photo")],
            ["has been updated", call("Read", file_path=str(plan))],
            ["bell: ?", call("Edit", file_path=str(notes), old_string="?", new_string="333")],
            ["The bell is number 333", call("Read", file_path=str(notes))],
            ["Finds a room's bell", BELL],
            ["Ring the bell", call("ToolSearch", query=f"select:{DESK}")],
        ],
        WAIT_S,
    )
    events = claude(stage, "Ring the bell.")
    assert notes.read_text() == "bell: 333\n"
    assert "prompt is too long" in stage.server.log
    assert "status=499" not in stage.server.log  # it gave up on no request
    assert events[-1]["result"] == "All done."
