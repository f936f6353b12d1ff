"""What `bellpull stalls` asks for and prints: the recent stalls, or one request."""

import re
from datetime import datetime
from typing import Any, TextIO

from bellpull.cli.terminal import harmless, print_table
from bellpull.errors import SetupError
from bellpull.telemetry.ids import id_in

Json = dict[str, Any]

_HOST = re.compile(r"(?i)^(https?://[^/?#]*|[\w-]+(\.[\w-]+)+(:\d+)?|[\w-]+:\d+(?=/|$))")
_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST_S = 86400
_PHASES = {
    "prepare": "preparing",
    "queue": "queue",
    "prompt": "prompt",
    "decode": "decoding",
    "send": "sending",
}


def split_words(words: list[str]) -> tuple[str | None, str | None]:
    """The server and the id, in either order. A pasted header or log line is several words."""
    without_hosts = [_HOST.sub("", word) for word in words]  # whose names may look like ids
    name = id_in(" ".join(without_hosts))
    others = [word for word, rest in zip(words, without_hosts, strict=True) if not id_in(rest)]
    if name and (len(others) > 1 or any(word.endswith((":", "=")) for word in others)):
        others = [word for word in others if re.match(r"(?i)https?://|[\w.-]+:\d+/?$", word)]
    elif not name and (len(words) > 1 or any(map(_is_part_of_an_id, words))):
        raise SetupError(
            f"{' '.join(words)[:80]!r} is no server and no whole id; give a reply's id, such as "
            "chatcmpl- and 24 digits, or the 32 digits of its x-trace-id"
        )
    return next(iter(others), None), name


def _is_part_of_an_id(word: str) -> bool:
    return bool(
        re.fullmatch(r"(?i)(chatcmpl-|cmpl-|re(q|sp)_|msg_)\w*|[0-9a-f]{13,}", word.strip())
    )


def parse_seconds(given: str) -> int:
    units = r"(?:(s)(?:ec|econd)?|(m)(?:in|inute)?|(h)(?:r|our)?|(d)(?:ay)?)s?"
    if not (match := re.fullmatch(rf"(\d+(?:[.,]\d+)?) *(?:{units})?", given.strip().lower())):
        raise SetupError(f"--since is {given!r}; give a time back, such as 90s, 10m or 2h")
    unit = "".join(match.groups("")[1:])
    return round(min(float(match[1].replace(",", ".")) * _UNITS_S[unit], _LONGEST_S))


def _when(timestamp: str) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M:%S}"


def _duration(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 10_000 else f"{ms / 1e3:.1f} s"


def _cause(loss: Json) -> str:
    stage = "" if loss["stage"] is None else f"stage {loss['stage']}"
    where = loss.get("link") or loss.get("service") or stage
    return f"{loss['cause']}, {where}" if where else str(loss["cause"])


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if part >= whole / 100 else "<1%"


def _stall_row(stall: Json) -> dict[str, str]:
    shares = (
        f"{_cause(one)} ({_share(one['lost_ms'], stall['lost_ms'])})" for one in stall["losses"]
    )
    return {
        "Began": _when(stall["started"]) + "\nongoing" * stall["ongoing"],
        "Lost": _duration(stall["lost_ms"]),
        "Cause": "\n".join(shares),
        "Engine": stall["engine"] or "",
    }


def print_gaps(answer: Json, file: TextIO | None = None) -> None:
    for gap in answer["not_known"]:
        print(harmless(f"Not known: {gap}."), file=file)


def print_sums(answer: Json) -> None:
    rows = [
        {
            "Cause": total["cause"],
            "Lost": _duration(total["lost_ms"]),
            "Stalls": str(total["stalls"]),
            "Requests": str(total["requests"]),
            "Try": total["advice"],
        }
        for total in answer["by_cause"]
    ]
    since = _when(answer["known_since"])
    if rows:
        print_table(rows, left=("Cause", "Try"))
        print(f"\nStalls found: {answer['count']}. Nothing is known from before {since}.")
    else:
        print(f"No stall was found. Nothing is known from before {since}.")
    print_gaps(answer)


def print_stalls(answer: Json) -> None:
    rows = [
        _stall_row(stall) | {"Key": stall["key"], "Request, trace": _ids(stall)}
        for stall in answer["stalls"]
    ]
    if rows:
        used = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        print_table([{h: row[h] for h in used} for row in rows], left=set(used) - {"Lost"})
        print()
    print_sums(answer)


def _ids(stall: Json) -> str:
    return f"{stall['request']}\n{stall['trace_id']}"


def _outcome(request: Json) -> str:
    if request["state"] == "ended":
        said = f"{request['status']} after {_duration(request['duration_ms'])}"
        return f"{said}: {request['error']}" if request["error"] else said
    phase = _PHASES[request["phase"]]
    if request["state"] == "unknown":
        return f"not known; last heard of at {_when(request['as_of'])} ({phase})"
    return f"in progress for {_duration(request['duration_ms'])} ({phase})"


def _attempt(attempt: Json, with_sequence: bool) -> str:
    slot = "" if attempt["slot"] is None else f", slot {attempt['slot']}"
    sequence = f"sequence {attempt['sequence']}: " * with_sequence
    end = attempt["outcome"] + (attempt["reason"] and f", because {attempt['reason']}")
    return f"{sequence}{attempt['engine']}{slot}, for {_duration(attempt['duration_ms'])}: {end}"


def _facts(request: Json) -> dict[str, str]:
    attempts, times = request["attempts"], request["phase_ms"]
    lines = [_attempt(one, any(other["sequence"] for other in attempts)) for one in attempts]
    if more := request["attempt_count"] - len(attempts):
        lines.append(f"and {more} more")
    tokens = "{prompt_tokens} of prompt ({cached_tokens} cached), {generated_tokens} generated"
    return {
        "Request": f"{request['request']}, {request['route']} at {request['gateway']}",
        "Trace": request["trace_url"] or request["trace_id"],
        "Arrived": _when(request["arrived"]),
        "Status": _outcome(request),
        "Key": request["key"],
        "Model": request["model"],
        "Tokens": tokens.format(**request) if request["prompt_tokens"] else "",
        "Time": ", ".join(f"{name} {_duration(times[phase])}" for phase, name in _PHASES.items()),
        "Ran on": "\n".join(lines),
    }


def _print_request(request: Json) -> None:
    for name, value in _facts(request).items():
        for at, line in enumerate((value or "").splitlines()):
            print(harmless(f"{'' if at else name:9}{line}"))
    if losses := request["losses"]:
        print()
        rows = [
            {"Lost": _duration(loss["lost_ms"]), "Cause": _cause(loss), "Try": loss["advice"]}
            for loss in losses
        ]
        print_table(rows, left=("Cause", "Try"))
    print()
    if stalls := request["stalls"]:
        print_table([_stall_row(stall) for stall in stalls], left=("Began", "Cause", "Engine"))
    elif not request["not_known"]:
        print("It had no stall." if request["state"] == "ended" else "It has had no stall so far.")
    print_gaps(request)


def print_requests(answer: Json) -> None:
    for at, request in enumerate(answer["requests"]):
        print("\n\n" * bool(at), end="")
        _print_request(request)
    if not answer["requests"]:
        since = _when(answer["known_since"])
        print(harmless(f"{answer['id']} is not known. The log has the requests since {since}."))
    if [request["request"] for request in answer["requests"]] != [answer["id"]]:
        print_gaps(answer)  # a trace may have more requests
