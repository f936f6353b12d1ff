"""Sliding and recurrent layers keep the server's promises, over HTTP."""

from functools import partial

import numpy as np
import pytest
from tokenizers import Tokenizer

from testing.api import Api, C, together
from testing.core import Core, log_softmax
from testing.processes import Processes
from tests.support.families import TOKENS, write_family

POOL = 640


@pytest.fixture(scope="module", params=["gemma4", "gpt_oss", "qwen4", "deepseek"])
def served(request, family, tmp_path_factory):
    """A split server with a small pool, and the same model's core, which sees one whole text."""
    folder = family(request.param)
    flags = ("--layer-split", "auto", "--batch", 4, "--kv-tokens", POOL, "--window-tokens", 48)
    with Processes(tmp_path_factory.mktemp("served")) as started:
        yield Api(started.stack("memory", ("-m", folder, *flags))), Core(folder)


def complete(api, prompt, count, **body):
    body = {"n_predict": count, "ignore_eos": True, "return_tokens": True, **body}
    return api.ask("/completion", prompt=prompt, **body)


def assert_greedy(core, prompt, tokens):
    """Exact, because a row has the same bits however it is reached."""
    assert core.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == tokens


def test_turn_two_does_not_read_the_conversation_again(served):
    api, core = served
    reply = complete(api, TOKENS, 60)["tokens"]
    for history in (TOKENS + reply, TOKENS):  # a template may rewrite the last reply
        prompt = [*history, 7, 8, 9]
        second = complete(api, prompt, 20)
        assert second["timings"]["cache_n"] >= len(history) - 32
        assert_greedy(core, prompt, second["tokens"])


def test_a_full_pool_preempts_and_every_text_is_the_same(served):
    api, core = served
    prompts = [[first, *TOKENS[:90]] for first in range(10, 14)]
    before = api.metric("bellpull_preemptions_total")
    replies = together([partial(complete, api, prompt, 500) for prompt in prompts])
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply["tokens"]) == 500
        assert_greedy(core, prompt, reply["tokens"])
    assert api.metric("bellpull_preemptions_total") > before


def test_replies_to_one_prompt_each_get_their_own_memory(served):
    api, core = served
    prompt = [20, *TOKENS[:70]]
    body = {"n": 4, "temperature": 1, "seed": 1, "max_tokens": 60, "ignore_eos": True}
    # Only lower-case letters, so that each character of the text is one token.
    letters = api.ask("/tokenize", content=" ".join("cdefghijklmnop"))["tokens"][::2]
    bias = dict.fromkeys(map(str, letters), 100)
    choices = api.ask(C, prompt=prompt, logprobs=0, logit_bias=bias, **body)["choices"]
    assert len({choice["text"] for choice in choices}) == 4
    for choice in choices:
        tokens = api.ask("/tokenize", content=choice["text"])["tokens"]
        rows = log_softmax(core.logits(prompt + tokens))[len(prompt) - 1 : -1]
        expected = rows[np.arange(60), tokens]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_a_split_between_layers_that_share_keys_is_refused(processes, family):
    server = processes.bellpull("serve", "-m", family("gemma4"), "--layer-split", 3)
    assert server.says("--layer-split can be 2 at most")


def test_a_tokenizer_with_more_tokens_than_the_model_has_rows(processes, tmp_path):
    folder = write_family(tmp_path / "model", "gemma3", vocab_size=259)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    api = Api(processes.stack("memory", ("-m", folder)))
    assert api.ask("/completion", prompt="<image>", grammar='root ::= "yes"')["content"] == "yes"
