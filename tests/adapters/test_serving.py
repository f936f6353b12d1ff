"""Requests that pick adapters."""

from functools import partial

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer
from transformers import AutoModel

from testing.api import Api, C, together
from testing.core import log_softmax
from testing.jaeger import Jaeger, tags
from testing.processes import Processes, wait_for
from tests.support.adapters import with_adapters, write_adapter
from tests.support.families import TOKENS
from tests.support.models import reference_logits
from tests.support.stack import stack
from tests.support.texts import TEXTS, cosines, vectors_in

BODY = {"prompt": TOKENS[:40], "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


def lora_flags(*folders):
    return [word for folder in folders for word in ("--lora", folder)]


@pytest.fixture(scope="module")
def api(tmp_path_factory, bus, tiny, adapters):
    with Processes(tmp_path_factory.mktemp("lora")) as processes:
        yield Api(processes.stack(bus, ("-m", tiny, *lora_flags(*adapters.values()))))


def choices(api, **body):
    return api.ask(C, **BODY | body)["choices"]


def test_the_sdk_finds_an_adapter_as_a_model_and_gets_pefts_numbers(api, tiny, adapters):
    client = openai.OpenAI(base_url=f"{api.url}/v1", api_key="none")
    parents = {model.id: model.parent for model in client.models.list()}
    assert parents == {"tiny": None} | dict.fromkeys(adapters, "tiny")
    prompt = BODY["prompt"]
    reply = client.completions.create(
        model="odd", prompt=prompt, echo=True, logprobs=0, max_tokens=0
    )
    expected = log_softmax(reference_logits(with_adapters(tiny, {adapters["odd"]: 1}), prompt))
    found = reply.choices[0].logprobs.token_logprobs[1:]
    assert found == pytest.approx(expected[np.arange(len(found)), prompt[1:]], abs=0.02)
    assert reply.model == "odd"


def test_llama_servers_field_picks_by_id(api):
    ids = {entry["path"]: entry["id"] for entry in api.get("/lora-adapters")}
    assert list(ids) == ["wide", "usual", "odd"]
    off = [{"id": number, "scale": 0} for number in ids.values()]
    assert choices(api, lora=off) == choices(api) == choices(api, model="tiny")
    on = choices(api, lora=[{"id": ids["usual"], "scale": 1}])
    assert on == choices(api, model="usual") == choices(api, model="tiny:usual") != choices(api)


def test_adapters_that_run_together_give_what_each_gives_alone(api):
    names = ["tiny", "wide", "usual", "odd"] * 2
    found = together([partial(choices, api, model=name, max_tokens=60) for name in names])
    assert found == [choices(api, model=name, max_tokens=60) for name in names]
    assert len({str(reply) for reply in found}) == 4
    assert api.metric("bellpull_adapter_sequences_total", adapter="odd") >= 4


def test_a_page_is_shared_only_by_the_same_adapters_at_the_same_scales(api):
    def cached(**body):
        usage = api.ask(C, prompt=TOKENS[50:100], max_tokens=1, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    picks = [{}, {"model": "wide"}, {"model": "odd"}, {"lora": [{"id": 0, "scale": 0.5}]}]
    assert [cached(**pick) for pick in picks * 2] == [0] * 4 + [48] * 4


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"model": "wied"}, 404, "'wide'"),
        ({"lora": [{"id": 3}]}, 400, "has 3 adapters"),
        ({"lora": [{"id": 0}], "model": "odd"}, 400, "use one of them"),
        ({"lora": [{"id": 0, "scale": 1e9}]}, 400, "scale"),
    ],
)
def test_a_wrong_pick_never_gets_the_plain_model(api, body, status, cause):
    response = api.post(C, prompt="a", **body)
    assert (response.status_code, cause in response.text) == (status, True)


def test_a_request_goes_to_an_engine_that_has_its_adapter(processes, api, tiny, adapters):
    jaeger = Jaeger(processes)
    on_nats = ("--nats", processes.nats().address, "-m", tiny)
    processes.bellpull("engine", *on_nats, *lora_flags(adapters["odd"]), env=jaeger.env)
    flags = lora_flags(adapters["wide"])
    processes.bellpull("stage", *on_nats, *flags)
    split = processes.bellpull("serve", *on_nats, *flags, "-dev", "cpu,remote", env=jaeger.env)
    fleet = Api(split.ready())
    wait_for(lambda: len(fleet.get("/v1/models")["data"]) == 3, "both engines")
    names = ["odd", "wide"] * 3
    found = together([partial(choices, fleet, model=name) for name in names])
    assert found == [choices(api, model=name) for name in names]
    trace_id = fleet.post(C, model="odd", **BODY).headers["x-trace-id"]
    spans = jaeger.trace(trace_id, f"POST {C}", "prefill")["spans"]
    assert {tags(span).get("bellpull.adapters") for span in spans} == {None, "odd"}


async def test_an_encoder_takes_adapters_too(minilm, tmp_path):
    targets = {"target_modules": ["query", "value", "intermediate.dense"]}
    adapter = write_adapter(minilm, tmp_path / "a", base=AutoModel.from_pretrained, **targets)
    reference = SentenceTransformer(str(minilm))
    plain = reference.encode(TEXTS)
    reference.load_adapter(str(adapter))
    async with stack(minilm, flags={"lora": [str(adapter)]}) as client:
        found = vectors_in(await client.ask("/v1/embeddings", model="a", input=TEXTS))
    assert (
        cosines(found, reference.encode(TEXTS)).min() > 0.9999 > 0.99 > cosines(found, plain).max()
    )
