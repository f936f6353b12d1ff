"""A server on GPUs, over HTTP."""

from functools import partial

from testing.api import Api, C, together
from tests.support.families import write_family

BODIES = [
    {"prompt": [n + 2] * (3 + 7 * n), "seed": n, "temperature": 1, "top_k": 40, "n": 1 + n % 2}
    for n in range(4)
]


def test_two_stages_and_an_expert_cache_give_the_same_text_under_load(
    processes, gpu_env, two_gpus, tmp_path
):
    model = ("-m", write_family(tmp_path / "moe", "granite_moe"), "--kv-tokens", 1024)
    plain = processes.bellpull(
        "serve", *model, "--device", "cuda", "--moe-cache-mib", 1, env=gpu_env
    )
    flags = ("--device", two_gpus, "--cpu-moe", "--moe-cache-mib", 1)
    split = processes.bellpull("serve", *model, *flags, env=gpu_env)
    alone, loaded = (
        [partial(Api(server.ready()).ask, C, **b, max_tokens=8, ignore_eos=True) for b in BODIES]
        for server in (plain, split)
    )
    expected, replies = [ask() for ask in alone], together(loaded)
    for key in ("choices", "system_fingerprint"):
        assert [reply[key] for reply in replies] == [reply[key] for reply in expected]
    assert "-cuda-sm" in replies[0]["system_fingerprint"]
    for count in ("moe_cache_hits", "moe_cache_misses"):
        assert all(reply["timings"][count] > 0 for reply in replies)
    assert f"stage 1: layers 2 to 3 on {two_gpus.split(',')[1]} (" in split.log
