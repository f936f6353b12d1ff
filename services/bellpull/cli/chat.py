"""`bellpull chat`: a conversation in the terminal, or one question through a pipe."""

import contextlib
import io
import sys
from dataclasses import dataclass, field

from rich.console import Console

from bellpull.cli.client import ApiClient, Json, choice_in
from bellpull.cli.terminal import harmless
from bellpull.errors import SetupError

MOST_INPUT_BYTES = 8 << 20
HELP = "Ctrl-C stops a reply. /retry asks again, /new starts over, /exit or Ctrl-D leaves."

# All but the reply itself goes to standard error, so that a pipe gets only the reply.
_aside = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def describe(timings: Json) -> str:
    parts = []
    for label, phase in (("prompt", "prompt"), ("reply", "predicted")):
        if (count := timings.get(f"{phase}_n")) is None:
            continue
        part = f"{label} {count:,} token{'s' * (count != 1)}"
        if speed := timings.get(f"{phase}_per_second"):
            part += f" at {speed:,.1f}/s"
        if phase == "prompt" and timings.get("cache_n"):
            part += f", {timings['cache_n']:,} cached"
        parts.append(part)
    hits = timings.get("moe_cache_hits", 0)
    if lookups := hits + timings.get("moe_cache_misses", 0):
        parts.append(f"expert hit rate {hits / lookups:.1%}")
    return " | ".join(parts)


@dataclass
class _ReplyPrinter:
    """Prints a reply as it comes."""

    content: str = ""
    is_reasoning: bool = False
    finish: str | None = None
    timings: Json = field(default_factory=dict)

    def take(self, event: Json) -> None:
        choice = choice_in(event)
        delta = choice.get("delta") or {}
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self.is_reasoning = True
            _aside.print(harmless(thought), style="dim italic", end="")
        if text := delta.get("content"):
            self._end_reasoning()
            self.content += text
            print(harmless(text), end="", flush=True)
        self.finish = choice.get("finish_reason") or self.finish
        self.timings = event.get("timings") or self.timings

    def _end_reasoning(self) -> None:
        if self.is_reasoning:
            _aside.print("\n")
        self.is_reasoning = False

    def end(self) -> None:
        self._end_reasoning()
        if self.content and not self.content.endswith("\n"):
            print(flush=True)
        cut = "cut off at the length limit" if self.finish == "length" else ""
        if line := " | ".join(filter(None, (describe(self.timings), cut))):
            _aside.print(f"[{line}]", style="dim")


class ChatSession:
    def __init__(self, server: ApiClient, fields: Json, system: str | None) -> None:
        self._server = server
        self._fields = fields
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        self._last: list[Json] = []  # the turns of the last request, for /retry

    def say(self, text: str) -> None:
        self._ask([*self._turns, {"role": "user", "content": text}])

    def _ask(self, turns: list[Json]) -> None:
        """What came before a stop or a failure stays in the conversation."""
        self._last, reply = turns, _ReplyPrinter()
        body = {**self._fields, "messages": [*self._system, *turns]}
        try:
            with contextlib.closing(self._server.stream("/v1/chat/completions", body)) as events:
                for event in events:
                    reply.take(event)
        finally:
            if reply.content:
                self._turns = [*turns, {"role": "assistant", "content": reply.content}]
            reply.end()

    def converse(self) -> None:
        _enable_line_editing()
        _aside.print(f"{harmless(self._fields['model'])} at {self._server.base}\n{HELP}")
        while (line := _next_line()) is not None:
            try:
                self._obey(line)
            except KeyboardInterrupt:
                _aside.print("[stopped]", style="dim")
            except SetupError as error:
                _aside.print(f"error: {error}", style="red")

    def _obey(self, line: str) -> None:
        match line.strip().lower():
            case "":
                pass
            case "/help":
                _aside.print(HELP)
            case "/new" | "/clear":
                self._turns, self._last = [], []
                _aside.print("[a new conversation]", style="dim")
            case "/retry" if self._last:
                self._ask(self._last)
            case "/retry":
                _aside.print("[nothing has been asked yet]", style="dim")
            case _:
                self.say(line)


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):
        import readline

        # Pasted lines then wait for Enter, and go as one message.
        readline.parse_and_bind("set enable-bracketed-paste on")
        readline.parse_and_bind("tab: self-insert")


def _next_line() -> str | None:
    """None when the user leaves."""
    while True:
        try:
            _aside.print()
            line = input("> ")
        except KeyboardInterrupt:
            _aside.print("\n[/exit or Ctrl-D leaves]", style="dim")
        except EOFError:
            _aside.print()
            return None
        else:
            return None if line.strip().lower() in ("/exit", "/quit") else line


def piped_text() -> str:
    data = sys.stdin.buffer.read(MOST_INPUT_BYTES + 1)
    if len(data) > MOST_INPUT_BYTES:
        raise SetupError(f"the input is over the limit of {MOST_INPUT_BYTES >> 20} MiB; send less")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise SetupError("the input is not UTF-8 text; convert it, as iconv does") from None


def chat(server: ApiClient, fields: Json, system: str | None, prompt: str | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may lack the model's characters
    piped = "" if sys.stdin.isatty() else piped_text()
    question = "\n\n".join(part for part in (prompt, piped) if part and part.strip())
    if not question and not sys.stdin.isatty():
        raise SetupError("there is nothing to ask; pipe some text in, or give --prompt")
    conversation = ChatSession(
        server, {**fields, "model": fields["model"] or server.only_model()}, system
    )
    if question:
        conversation.say(question)
    else:
        conversation.converse()
