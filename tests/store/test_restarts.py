"""Turn two on a new process, against the same turn computed from nothing."""

import signal

import pytest

from testing.api import Api, C, user
from testing.processes import BELLPULL
from tests.support.families import TOKENS, write_family

SEEDED = {"seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": 1}


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def stop(server):
    server.signal(signal.SIGTERM)
    assert server.popen.wait(60) == 0


def test_a_chat_goes_on_after_a_restart_for_its_own_key_alone(processes, smol_gguf, tmp_path):
    flags = ("-m", smol_gguf, "--api-key", "a,b", "--cache-dir", tmp_path / "pages")
    first = processes.bellpull("serve", *flags)
    history = user("Say which of these is largest: " + ", ".join(map(str, range(60))))
    answer = Api(first.ready(), "a").chat(history, max_tokens=20)
    stop(first)
    history += [{"role": "assistant", "content": answer}, *user("And the smallest?")]
    url = processes.bellpull("serve", *flags).ready()
    body = {"messages": history, "max_tokens": 8, "logprobs": True}
    cold, warm = (Api(url, key).ask("/v1/chat/completions", **body) for key in "ba")
    assert cached(cold) == 0
    assert cached(warm) > warm["usage"]["prompt_tokens"] - 48
    assert warm["choices"] == cold["choices"]
    assert Api(url, "a").metric("bellpull_store_hit_tokens_total") == cached(warm)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5"])
def test_a_fleet_shares_a_bucket_whatever_each_engines_split(processes, tmp_path, name):
    # Wide, so that reading a page is quicker than computing it.
    model = write_family(tmp_path / "model", name, intermediate_size=4096)
    broker = processes.nats(f'jetstream {{ store_dir: "{tmp_path}" }}')
    on_nats = ("--nats", broker.address, "-m", model)
    bucket = ("--cache-bucket", "team", "--cache-bucket-mib", 64)
    processes.bellpull("stage", *on_nats)
    first = processes.bellpull("serve", *on_nats, *bucket, "--device", "remote,cpu")
    Api(first.ready()).ask(C, prompt=TOKENS * 3, max_tokens=4)
    stop(first)
    second = processes.bellpull("serve", *on_nats, *bucket, "--layer-split", "1,2")
    alone = processes.bellpull("serve", "-m", model)
    body = {"prompt": [*TOKENS * 3, 7, 8], "max_tokens": 30, **SEEDED}
    warm, cold = (Api(server.ready()).ask(C, **body) for server in (second, alone))
    assert cached(warm) >= 432
    assert warm["choices"] == cold["choices"]


def test_another_model_in_the_same_folder_finds_nothing(processes, tiny, tmp_path):
    flags = ("-m", tiny, "--cache-dir", tmp_path / "pages")
    for more in ((), ("--quantize", "q8_0"), ("--cache-type", "q8_0")):
        server = processes.bellpull("serve", *flags, *more)
        assert cached(Api(server.ready()).ask(C, prompt=TOKENS, max_tokens=1)) == 0
        stop(server)
    assert len(list((tmp_path / "pages/pages-v1").glob("?" * 32))) == 3 * (len(TOKENS) // 16)


def test_without_jetstream_it_serves_and_says_why_nothing_is_stored(processes, tiny):
    flags = ("--nats", processes.nats().address, "--cache-bucket", "team")
    server = processes.bellpull("serve", "-m", tiny, *flags)
    assert server.says("start nats-server with -js")
    assert cached(Api(server.ready()).ask(C, prompt=TOKENS, max_tokens=1)) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--cache-bucket", "team"), "needs --nats URL"),
        (("--cache-bucket", "team", "--cache-dir", "pages"), "both given"),
    ],
)
def test_flags_that_name_no_one_store_are_refused(processes, tiny, flags, cause):
    server = processes.bellpull("serve", "-m", tiny, *flags)
    assert server.popen.wait(60) == 1
    assert cause in server.log


@pytest.mark.parametrize("flags", [("--cache-dir", ""), ("--config", "empty.toml")])
def test_an_empty_name_leaves_the_store_off(processes, tiny, tmp_path, flags):
    (tmp_path / "empty.toml").write_text('cache-dir = ""')
    server = processes.start(*BELLPULL, "serve", "-m", tiny, "--port", 0, *flags, cwd=tmp_path)
    server.ready()
    assert not list(tmp_path.rglob("pages-v1"))
