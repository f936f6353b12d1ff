"""The commands that list what a server knows."""

import pytest

from bellpull.cli.client import ApiClient
from bellpull.cli.listings import print_experts, print_usage
from bellpull.errors import SetupError

CLEAR = "\x1b[2J"


def test_a_servers_control_characters_never_reach_the_terminal(capsys):
    counts = ("requests", "failed", "prompt_tokens", "cached_tokens", "generated_tokens")
    print_usage([{"key": CLEAR, **dict.fromkeys(counts, 1)}])
    numbers = dict.fromkeys(("held", "experts", "hits", "misses"), 1)
    print_experts([{"engine": "e", "model": CLEAR, "sizes": [], **numbers}])
    printed = capsys.readouterr().out
    assert CLEAR not in printed
    assert printed.count(r"\x1b[2J") == 2


def test_an_address_that_cannot_be_parsed_is_named():
    with pytest.raises(SetupError, match=r"cannot read http://\[::1/usage"):
        ApiClient("http://[::1", None).listing("/usage", "usage")
