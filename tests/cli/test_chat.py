import os
import re
import select
import signal
import socket
import subprocess

import pytest

from bellpull.cli.client import ApiClient
from bellpull.errors import SetupError
from testing.api import Api
from testing.processes import BELLPULL, wait_for


def delta(finish=None, **parts):
    return {"choices": [{"delta": parts, "finish_reason": finish}]}


def test_a_pipe_gets_only_the_reply(run, parrot):
    text = "Größe 🦊\n[red]:smile:"
    status, out, err = run("chat", f"{parrot}/v1/", "-p", "Read:", stdin=text.encode("utf-8-sig"))
    assert (status, out) == (0, f"Read:\n\n{text}\n")
    tokens = len(out.encode())  # the end of the text in place of the last line break
    assert re.fullmatch(
        rf"\[prompt {tokens} tokens at [\d,.]+/s \| reply {tokens} tokens at [\d,.]+/s\]\n", err
    )


def test_control_characters_are_shown_and_not_obeyed(run, parrot):
    _, out, _ = run("chat", parrot, stdin="a\x1b[2J\x1b]0;b\x07\x9b\x08\r\n\tc".encode())
    assert out == "a\\x1b[2J\\x1b]0;b\\x07\\x9b\\x08\n\tc\n"


def test_reasoning_and_the_expert_hit_rate_go_beside_the_reply(run, foreign):
    timings = {"prompt_n": 1, "cache_n": 32, "moe_cache_hits": 7, "moe_cache_misses": 1}
    foreign.events = [
        delta(reasoning_content="Hm\x1b."),
        delta("length", content="Yes") | {"timings": timings},
    ]
    line = "[prompt 1 token, 32 cached | expert hit rate 87.5% | cut off at the length limit]"
    assert run("chat", foreign.url, "-p", "Well?") == (0, "Yes\n", f"Hm\\x1b.\n\n{line}\n")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ([], "ended before the reply did"),
        ([{"error": {"message": "no\x1b"}}], "broke off: no\\x1b"),
    ],
)
def test_a_broken_reply_is_kept_and_is_a_failure(run, foreign, ending, message):
    foreign.events = [delta(content="Half"), *ending]
    status, out, err = run("chat", foreign.url, stdin=b"Hello")
    assert (status, out) == (1, "Half\n")
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ((), b" \n", "nothing to ask"),
        ((), b"\xe9t\xe9", "not UTF-8"),
        (("--temp", 500), b"a", "answered 400: `temperature` is 500"),
        (("--api-key", "clé"), b"a", "only printable ASCII"),
    ],
)
def test_bad_input_is_named(run, parrot, arguments, stdin, message):
    status, out, err = run("chat", parrot, *arguments, stdin=stdin)
    assert (status, out) == (1, "")
    assert message in err


class Terminal:
    def __init__(self, *arguments):
        self._near, far = os.openpty()
        # In a shell's background SIGINT is ignored, and the command would inherit that.
        command = ["env", "--default-signal=INT", *BELLPULL, *arguments]
        self.process = subprocess.Popen(command, stdin=far, stdout=far, stderr=far)
        self._far, self._unread = far, b""

    def shows(self, pattern):
        def look():
            if select.select([self._near], [], [], 0)[0]:
                self._unread += os.read(self._near, 1 << 16)
            return re.search(pattern.encode(), self._unread, re.DOTALL)

        match = wait_for(look, pattern)
        self._unread = self._unread[match.end() :]
        return match

    def type(self, text):
        self.shows("> ")
        os.write(self._near, text.encode())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._near)
        os.close(self._far)


def test_a_conversation_goes_on_after_ctrl_c_stops_a_reply(parrot, request):
    def tokens_read():
        counts = terminal.shows(r"\[prompt ([\d,]+) tokens? at [\d,.]+/s(?:, ([\d,]+) cached)? \|")
        return sum(int(count.replace(b",", b"")) for count in counts.groups(b"0"))

    terminal = Terminal("chat", parrot)
    request.addfinalizer(terminal.close)
    terminal.type("Endless...\n")
    terminal.shows("la la la")
    terminal.process.send_signal(signal.SIGINT)
    terminal.shows("stopped")
    wait_for(lambda: not Api(parrot).busy_slots(), "the slot to be free")
    terminal.type("Next\n")
    whole = tokens_read()
    assert whole > len("Endless...|Endless... la la la|Next")
    terminal.type("/retry\n")
    assert tokens_read() == whole
    terminal.type("/new\n")
    terminal.type("Next\n")
    assert tokens_read() == len("Next|")
    terminal.type("/exit\n")
    assert terminal.process.wait(60) == 0


def test_a_server_that_stays_silent_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        server = ApiClient(f"127.0.0.1:{mute.getsockname()[1]}", None, silence_s=0.05)
        with pytest.raises(SetupError, match="timed out"):
            list(server.stream("/v1/completions", {}))
