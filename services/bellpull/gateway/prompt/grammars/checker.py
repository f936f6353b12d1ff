"""The process that checks grammars for a gateway. It answers each line with a line.

It is a process because a small grammar can overflow llguidance's stack, or keep it busy for
minutes. It is stricter than an engine, so what it passes is safe there.
"""

import contextlib
import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher

from bellpull.gateway.prompt.grammars.gbnf import to_lark

LIMIT_S = 2.0  # of processor time
STACK_BYTES = 1 << 20
MEMORY_BYTES = 2 << 30


def _answer(task: str, text: str) -> tuple[str, str]:
    """A result, and a problem."""
    try:
        return (to_lark(text), "") if task == "convert" else ("", LLMatcher.validate_grammar(text))
    except RecursionError:
        return "", "it is nested too deeply"
    except BaseException as error:  # the parser raises plain ones, and a panic in Rust is none
        return "", str(error) or "it is malformed"


def _serve() -> None:
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, LIMIT_S)  # whose signal ends the process
        answer = _answer(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MEMORY_BYTES)):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
