import json
import re

import pytest

from bellpull.cli.bench import StreamTiming, round_of
from bellpull.cli.bench_report import summary
from testing.api import Api
from testing.processes import free_port


def test_the_figures_of_known_times():
    quick = round_of(
        [StreamTiming(0, [1, 2, 3], 3, 9, 5, True), StreamTiming(0, [2, 6], 6, 9, 13, True)]
    )
    assert quick == (6, 18, 18, 3.0, (4 / 2 + 12 / 4) / 2, 1500, 4000, True)
    slow = round_of([StreamTiming(10, [14], 19, 9, 9, True)])
    result = summary(2, [quick, slow, quick])
    assert result["tokens_per_s"] == {"median": 3, "worst": 1}
    assert result["first_token_ms"] == {"median": 1500, "worst": 4000}
    assert summary(1, [slow])["longest_gap_ms"] is None


def test_it_counts_what_the_server_generated(run, processes):
    api = Api(processes.paced("--window-ms", 1, "--row-ms", 0).ready())
    shape = ("-c", "1, 3", "--rounds", 2, "--max-tokens", 20, "--prompt-tokens", 50)
    status, out, err = run(
        "bench", api.url.removeprefix("http://"), *shape, "--token-ids", "--json"
    )
    assert (status, err) == (0, "")
    results = json.loads(out)["results"]
    counts = [[(r["prompt_tokens"], r["tokens"]) for r in one["rounds"]] for one in results]
    assert counts == [[(50, 20)] * 2, [(150, 60)] * 2]
    assert api.metric("bellpull_generated_tokens_total") == 8 + 2 * (20 + 60)  # with the warm-up
    assert api.metric("bellpull_prefix_hit_tokens_total") == 0
    _, table, _ = run("bench", f"{api.url}/v1/chat/completions", *shape)
    assert re.findall(r"(?m)^ +(\d) +[\d.,]+ \([\d.,]+\)", table) == ["1", "3"]


def test_a_server_without_usage_is_counted_by_events_and_says_so(run, foreign):
    texts = [{"choices": [{"delta": {"content": text}}]} for text in ("", "a", "b")]
    foreign.events = [*texts, {"choices": [{"finish_reason": "stop"}]}]
    extra = ("--extra", '{"ignore_eos": null, "top_k": 5}')
    status, out, err = run("bench", foreign.url, "-c", 2, "--rounds", 1, "--json", *extra)
    assert (status, json.loads(out)["results"][0]["rounds"][0]["tokens"]) == (0, 4)
    assert "no usage" in err
    assert {(b["model"], b["top_k"], "ignore_eos" in b) for b in foreign.bodies} == {
        ("other", 5, 0)
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("{url}", "-c", "1,many"), "numbers from 1 to 1024"),
        (("{url}", "--extra", "[]"), "takes a JSON object"),
        (("{url}",), "give --model, one of a, b"),
        (("{url}", "-m", "a"), "ended before the reply did"),
        (("127.0.0.1:{free}",), "is a server running there?"),
        (("nats://127.0.0.1:{free}",), "not an HTTP address"),
    ],
)
def test_a_failure_is_named_and_gives_no_figures(run, foreign, arguments, message):
    foreign.models = ["a", "b"]
    status, out, err = run(
        "bench", *(a.format(url=foreign.url, free=free_port()) for a in arguments)
    )
    assert (status, out) == (1, "")
    assert message in err
