"""Chat templates. One comes with a downloaded model, so it runs sandboxed and bounded."""

import functools
import json
import math
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from timed_threads import ThreadingTimeout, async_raise

from bellpull.gateway.errors import bad_request, loggable_bad_request

MAX_RENDER_S = 2.0
MAX_CHARACTERS = 32 << 20
_PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")


class _OutOfTime(BaseException):
    """Not an Exception, because Jinja catches those in places and the template would run on."""


class _TimeLimit(ThreadingTimeout):  # type: ignore[misc]
    """In processor time, so that a busy machine never gets a sound template refused."""

    def __init__(self, seconds: float) -> None:
        super().__init__(seconds)
        self._deadline = time.thread_time() + seconds
        self._clock = time.pthread_getcpuclockid(self.target_tid)

    def stop(self) -> None:
        while not self.timer.finished.wait(0.01):
            if time.clock_gettime(self._clock) >= self._deadline:
                async_raise(self.target_tid, _OutOfTime)
                return


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _check_sizes(*values: Any) -> None:
    for value in values:
        size = len(value) if isinstance(value, str | list | tuple) else value
        if isinstance(size, int) and size > MAX_CHARACTERS:
            raise TemplateError("it builds too large a value")


def _bounded(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the filters whose numbers are widths or counts."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _check_sizes(*args, *kwargs.values())
        return function(*args, **kwargs)

    return call


class _OwnList(list[Any]):
    """One that the template wrote out itself, and so may change, as Kimi's for llama.cpp do."""


class _Generator(CodeGenerator):
    def visit_List(self, node: nodes.List, frame: Frame) -> None:  # noqa: N802
        self.write("environment.own_list(")
        super().visit_List(node, frame)
        self.write(")")

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:  # noqa: N802
        """The sandbox cannot intercept `~`, so its result goes through an operator that it can."""
        self.write("environment.call_binop(context, '+', '', ")
        super().visit_Concat(node, frame)
        self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator
    intercepted_binops = frozenset({"*", "**", "+"})
    own_list = _OwnList

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own = type(obj) is _OwnList and attr in ("append", "pop")
        return is_own or super().is_safe_attribute(obj, attr, value)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A namespace holds only what the template put there, so it needs none of the checks.

        They are most of the time of Gemma 4's template, which reads one for each pair of messages.
        """
        if type(obj) is Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", "") in _PADDING_METHODS:
            _check_sizes(*args, *kwargs.values())
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) for side in (left, right) if isinstance(side, str | list | tuple)]
        numbers = [abs(side) for side in (left, right) if isinstance(side, int)]
        if operator == "+":
            _check_sizes(sum(sizes))
        elif operator == "*" and not sizes:
            _check_sizes(sum(n.bit_length() << 12 for n in numbers))
        else:
            _check_sizes(math.prod(sizes + numbers))
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, and models were not trained on that."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _defaults() -> dict[str, Any]:
    """What transformers or llama-server gives every template."""
    today = datetime.now()
    return {
        "add_generation_prompt": True,
        "tools": None,
        "functions": "",
        "documents": None,
        "date_string": f"{today:%d %b %Y}",
        "datetime": f"{today:%b %d %Y}",
    }


class ChatTemplate:
    def __init__(
        self, source: str | None, bos_token: str = "", eos_token: str = "", **other_tokens: Any
    ) -> None:
        self.source = source or ""
        self.tokens = {"bos_token": bos_token, "eos_token": eos_token}
        self._other_tokens = other_tokens
        self._template: Template | None = None
        self.problem = "there is no chat template"
        sandbox = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,  # or constant expressions would run now, with no bound
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        sandbox.filters["tojson"] = _to_json
        for name in ("center", "indent", "batch", "slice"):
            sandbox.filters[name] = _bounded(sandbox.filters[name])
        sandbox.globals["raise_exception"] = _raise_exception
        sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            if self.source:
                self._template = sandbox.from_string(self.source)
                self.problem = ""
        except (TemplateError, RecursionError) as error:
            self.problem = f"the chat template is broken ({error})"

    def render(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self._template is None:
            message = f"{self.problem}; use /v1/completions, or give --chat-template-file"
            raise loggable_bad_request(message)
        tokens = self._other_tokens | self.tokens
        context = {**_defaults(), **variables, **tokens, "messages": messages}
        parts, length = [], 0
        try:
            with _TimeLimit(MAX_RENDER_S):
                for part in self._template.generate(context):
                    parts.append(part)
                    if (length := length + len(part)) > MAX_CHARACTERS:
                        raise TemplateError(f"it wrote more than {MAX_CHARACTERS} characters")
                return "".join(parts)
        except _OutOfTime:
            problem = f"it ran for more than {MAX_RENDER_S:g} s"
        except Exception as error:  # a template can raise whatever Python can
            problem = str(error)[:500]
        cause = "the model's chat template failed"
        raise bad_request(f"{cause}: {problem}", "messages", cause=cause)
