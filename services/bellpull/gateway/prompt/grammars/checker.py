"""The process that checks grammars for a gateway. Requests and answers are JSON.

It is a process because a small grammar can overflow llguidance's stack, or keep it busy for
minutes. It is stricter than an engine, so what it passes is safe there.
"""

import contextlib
import json
import resource
import signal
import threading

from llguidance import LLMatcher

from bellpull.gateway.prompt.grammars.gbnf import to_lark
from bellpull.gateway.prompt.grammars.schemas.canonical import canonical
from bellpull.gateway.text.json_schema import from_schema
from bellpull.workers import child

LIMIT_S = 2.0  # of processor time
STACK_BYTES = 16 << 20  # llguidance recurses along a chain of references
MEMORY_BYTES = 2 << 30
MAX_CANONICAL_CHARACTERS = 1 << 20


def _answer(task: str, text: str) -> tuple[str, str]:
    """The converted text, if the task has one, and what is wrong with it, if anything."""
    try:
        if task == "check":
            return "", LLMatcher.validate_grammar(text)
        if task == "gbnf":
            return to_lark(text), ""
        schema = canonical(json.loads(text), is_strict=task == "strict schema")
        if len(written := json.dumps(schema)) > MAX_CANONICAL_CHARACTERS:
            return "", f"its choices multiply out to over {MAX_CANONICAL_CHARACTERS} characters"
        return written, LLMatcher.validate_grammar(json.dumps({"grammars": [from_schema(schema)]}))
    except RecursionError:
        return "", "it is nested too deeply"
    except BaseException as error:  # a panic in Rust is not an Exception
        return "", str(error) or "it is malformed"


def _serve() -> None:
    for request in child.requests():
        signal.setitimer(signal.ITIMER_PROF, LIMIT_S)  # whose signal ends the process
        answer = _answer(*json.loads(request))
        signal.setitimer(signal.ITIMER_PROF, 0)
        child.answer(json.dumps(answer).encode())


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
