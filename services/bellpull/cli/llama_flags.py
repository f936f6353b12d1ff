"""Turns a llama-server command line into Bellpull's, before Typer sees it.

None of its flags is dropped silently: each is translated, explained or refused.
"""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bellpull.cli.llama_tables import DEFAULTS, IDLE, OFF_AT, REFUSED, RENAMED, SPECIAL, SWITCHES
from bellpull.cli.options import TAKES_VALUE
from bellpull.errors import SetupError

COMMANDS = ("serve", "gateway", "allocator", "engine", "inspect")
_QUANT = re.compile(r"(?i)(?:UD-)?(?:I?Q\d|MXFP4|BF16|F16|F32)[A-Z0-9_]*(?=(-\d+-of-\d+)?\.gguf$)")
_ADVICE = {
    "bias": "write 15043+1",
    "file": "use -hf REPO:QUANT",
    "budget": "give a number of tokens, 0 for no reasoning, or -1 for no limit",
    "norm": "a request sets it, as `embd_normalize`",
}


@dataclass
class Translation:
    words: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    lists: dict[str, list[Any]] = field(default_factory=dict)  # defaults that flags add to
    quant: str = ""
    last_words: list[str] = field(default_factory=list)  # these win over the others

    def default(self, name: str, value: str) -> None:
        if name == "temperature" and re.fullmatch(r"-[\d.]+", value):
            value = "0"
        self.words += ["--default", f"{name}={value}"]

    def special(self, flag: str, value: str) -> None:
        match SPECIAL[flag], value.lower():
            case "layers", "0":
                self.words += ["--device", "cpu"]
            case "layers", _:
                reason = "a GPU is used if there is one; see --device and --layer-split"
                self.notes.append(f"{flag} changes nothing: {reason}")
            case "device", names:
                names = re.sub(r"cuda(\d)", r"cuda:\1", "cpu" if names == "none" else names)
                self.words += ["--device", names]
            case "cache", kind:
                ours = "f16" if kind in ("f16", "bf16", "f32") else "q8_0"
                self.words += ["--cache-type", ours]
                self.notes.append(f"{flag} sets --cache-type {ours}, for keys and values alike")
            case "slots", count:
                self.words += [] if count == "-1" else ["--batch", value]
            case "context", _:
                self.last_words += ["--ctx-size", value]
            case "reasoning" | "budget", "auto" | "default" | "-1":
                pass
            case "reasoning" | "budget", "off" | "0" | "false" | "disabled":
                self.default("reasoning_effort", "none")
            case "budget", tokens if tokens.isdecimal():
                self.default("reasoning_budget", tokens)
            case "norm", "2":
                self.notes.append(f"{flag} changes nothing: a model has its own normalisation")
            case "reasoning", level:
                self.default(
                    "reasoning_effort", "on" if level in ("1", "true", "enabled") else level
                )
            case "bias", _ if found := re.fullmatch(r"(\d+)([+-](?:inf|\d*\.?\d+))", value):
                bias = False if found[2] == "-inf" else min(float(found[2]), 1e9)
                self.lists.setdefault("logit_bias", []).append([int(found[1]), bias])
            case "breaker", text:
                breakers = self.lists.setdefault("dry_sequence_breakers", [])
                breakers += [] if text == "none" else [value.replace("\\n", "\n")]
            case "file", _ if found := _QUANT.search(value):
                self.quant = found[0]
            case "token", _:
                self.environment["HF_TOKEN"] = value
            case kind, _:
                raise SetupError(f"{flag} cannot be {value!r}; {_ADVICE[kind]}")


def _is_off(flag: str, value: str) -> bool:
    return re.fullmatch(rf"{OFF_AT[flag]}(\.0*)?", value) is not None


def _take(found: Translation, rest: list[str]) -> None:
    """Takes one flag and its value from `rest`."""
    word = rest.pop(0)
    flag, equals, attached = word.partition("=")
    flag = flag.replace("_", "-")
    idle = next((form for form in (flag, f"{flag}=", f"{flag}?") if form in IDLE), "")

    def value() -> str:
        if not equals and not rest:
            raise SetupError(f"{flag} needs a value")
        return attached if equals else rest.pop(0)

    if flag in REFUSED:
        if not (flag in OFF_AT and _is_off(flag, value())):
            raise SetupError(f"llama-server's {flag} is not supported; {REFUSED[flag]}")
        found.notes.append(f"{flag} changes nothing: at this value it is off")
    elif flag in RENAMED:
        found.words += [RENAMED[flag], value()]
    elif flag in DEFAULTS:
        found.default(DEFAULTS[flag], value())
    elif flag in SPECIAL:
        found.special(flag, value())
    elif idle:
        if idle.endswith("=") or (idle.endswith("?") and rest and rest[0][:1] != "-"):
            value()
        found.notes.append(f"{flag} changes nothing: {IDLE[idle]}")
    elif flag in SWITCHES:
        found.words += SWITCHES[flag].split()
    elif flag == "--offline":
        found.environment["HF_HUB_OFFLINE"] = "1"
    elif flag in TAKES_VALUE:
        found.words += [flag, value()] if TAKES_VALUE[flag] else [flag + equals + attached]
    elif re.fullmatch(r"-[A-Za-z][A-Za-z-]+", flag):
        # Typer would read -ctx as -c with the value tx.
        raise SetupError(f"{flag} is no flag of Bellpull's or of llama-server's; see --help")
    else:
        found.words.append(word)


def translate(arguments: list[str]) -> Translation:
    found, rest = Translation(), list(arguments)
    while rest:
        _take(found, rest)
    found.words += found.last_words
    for name, items in found.lists.items():
        found.default(name, json.dumps(items))
    if found.quant and "--model" in found.words:
        if sum(word in ("-m", "--model") for word in found.words) > 1:
            raise SetupError("--hf-file is for one model; write each of several as REPO:QUANT")
        at = found.words.index("--model") + 1
        found.words[at] = f"{found.words[at].partition(':')[0]}:{found.quant}"
    return found


def unread_variables(environment: Mapping[str, str]) -> list[str]:
    """They may be meant for a llama-server beside this one, so they are named and not obeyed."""
    names = sorted(n for n in environment if n.startswith("LLAMA_ARG_") or n == "LLAMA_API_KEY")
    advice = "give its flag, or the BELLPULL_* variable that --help names"
    return [f"{name} is not read; {advice}" for name in names]


def from_llama_server(arguments: list[str]) -> list[str]:
    """The arguments for Typer. The commands that are clients have flags of their own."""
    if not arguments or arguments[0] not in COMMANDS:
        return arguments
    if "--version" in arguments:
        return ["--version"]
    found = translate(arguments)
    os.environ.update(found.environment)
    for note in (*found.notes, *unread_variables(os.environ)):
        print(f"note: {note}", file=sys.stderr)
    return found.words
