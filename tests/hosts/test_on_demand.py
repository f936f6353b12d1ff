"""A folder of models, which load when they are used."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ollama
import pytest

from bellpull.engine.loading.folders import models_under
from testing.api import Api, C, text_of, together
from testing.jaeger import Jaeger, tags
from testing.processes import wait_for

BODY = {"prompt": "a", "max_tokens": 8, "ignore_eos": True}


@pytest.fixture
def folder(tmp_path, tiny, tiny_moe, coder):
    (models := tmp_path / "models").mkdir()
    for name, model in (("a", tiny), ("b", tiny_moe), ("c", coder)):
        (models / name).symlink_to(model)
    return models


def states(api):
    return {model["id"]: model["status"]["value"] for model in api.get("/v1/models")["data"]}


def loaded(api):
    return {name for name, state in states(api).items() if state == "loaded"}


def test_models_load_when_used_and_the_least_recently_used_leaves(processes, bus, folder):
    jaeger = Jaeger(processes)
    api = Api(processes.stack(bus, ("--models-dir", folder, "--models-max", 2), env=jaeger.env))
    assert states(api) == dict.fromkeys("abc", "unloaded")
    assert ollama.Client(api.url).show("c").details.family == "llama"
    first = api.post(C, model="a", **BODY)
    spans = jaeger.trace(first.headers["x-trace-id"], "model_load", "decode")["spans"]
    (waited,) = (span for span in spans if span["operationName"] == "model_load")
    assert "a" in tags(waited).values()
    texts = together([partial(api.text, model="b", **BODY)] * 3)
    assert (loaded(api), api.text(model="a", **BODY)) == (
        {"a", "b"},
        first.json()["choices"][0]["text"],
    )
    api.text(model="c", **BODY)
    assert loaded(api) == {"a", "c"}
    assert [api.text(model="b", **BODY)] * 3 == texts
    counts = [api.metric(f"bellpull_model_{kind}_total") for kind in ("loads", "unloads")]
    assert (counts, api.metric("bellpull_model_bytes", model="b") > 0) == ([4, 2], True)
    assert [api.post(C, **BODY, **more).status_code for more in ({}, {"model": "d"})] == [400, 404]


def test_a_stream_is_never_cut_for_a_model_that_waits(processes, folder):
    api = Api(processes.stack("nats", ("--models-dir", folder, "--models-max", 1)))
    long = {"model": "a", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "n": 4}
    stream = api.stream(C, **long, stream_options={"include_usage": True}).wait_for_events(1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(api.post, C, model="b", **BODY)
        wait_for(lambda: states(api) == {"a": "loaded", "b": "loading", "c": "unloaded"}, "a wait")
        api.ask("/models/unload", model="a")
        again = api.text(model="a", **BODY)
        assert waiting.result().status_code == 200
    assert stream.finish()[-1]["usage"]["completion_tokens"] == 8000
    assert text_of(stream.events).startswith(again.rstrip("\ufffd"))
    assert api.metric("bellpull_recoveries_total") == 0
    assert ("model_load", None) in api.lost_ms(waiting.result().headers["x-trace-id"])


def test_the_folder_is_followed_and_a_broken_model_harms_no_other(processes, folder, tiny, minilm):
    server = processes.bellpull("serve", "-m", minilm, "-a", "pinned", "--models-dir", folder)
    api = Api(server.ready())
    weights = shutil.copytree(tiny, folder / "team/new") / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-100])
    server.says("'team/new' cannot be served")
    wait_for(lambda: "model_failed" in api.post(C, model="team/new", **BODY).text, "its refusal")
    assert str(folder) not in api.post(C, model="team/new", **BODY).text
    weights.write_bytes(whole)
    (folder / "b").unlink()
    wait_for(lambda: states(api).keys() == {"pinned", "a", "c", "team/new"}, "the new list")
    assert api.text(model="team/new", **BODY) == api.text(model="a", **BODY)
    assert len(api.ask("/v1/embeddings", input="a")["data"]) == 1
    assert "always loaded" in api.post("/models/unload", model="pinned").text


def test_only_an_admin_unloads(processes, folder):
    flags = ("--models-dir", folder, "--api-key", "ann", "--admin-key", "root")
    url = processes.bellpull("serve", *flags).ready()
    ann, root = Api(url, "ann"), Api(url, "root")
    assert (ann.ask("/models/load", model="a"), loaded(ann)) == ({"success": True}, {"a"})
    assert ann.post("/models/unload", model="a").status_code == 403
    assert ann.post("/api/generate", model="a", keep_alive=0).status_code == 403
    assert root.ask("/api/generate", model="a", keep_alive="0s")["done_reason"] == "unload"
    wait_for(lambda: not loaded(ann), "the model to leave")


def test_one_host_loads_a_model_and_another_takes_its_stream_over(processes, folder):
    on_nats = ("--nats", processes.nats().address)
    hosts = [processes.bellpull("engine", *on_nats, "--models-dir", folder) for _ in range(2)]
    processes.bellpull("allocator", *on_nats)
    apis = [Api(processes.bellpull("gateway", *on_nats).ready()) for _ in range(2)]
    for api in apis:
        wait_for(lambda api=api: len(api.samples("bellpull_model_bytes")) == 6, "both hosts")
    long = {"model": "a", "prompt": "a", "max_tokens": 1500, "ignore_eos": True}
    expected, _ = together([partial(api.text, **long) for api in apis])
    (serving,) = (host for host in hosts if "loaded a:" in host.log)
    stream = apis[0].stream(C, **long).wait_for_events(2)
    serving.kill()
    assert text_of(stream.finish()) == expected
    assert apis[0].metric("bellpull_recoveries_total") > 0


def test_a_folders_models_are_named_by_their_places(tmp_path):
    files = {
        "one.gguf": "one",
        "big-00001-of-00002.gguf": "big",
        "own/weights-Q8_0.gguf": "own",
        "team/repo/m-Q4_0.gguf": "m-Q4_0",
        "team/repo/m-Q8_0.gguf": "m-Q8_0",
        "team/st/model.safetensors": "team/st",
    }
    others = ["big-00002-of-00002.gguf", "own/mmproj-F16.gguf", "team/st/config.json", ".a/b.gguf"]
    for name in (*files, *others, "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = {
        name: tmp_path / file.removesuffix("/model.safetensors") for file, name in files.items()
    }
    assert models_under(tmp_path) == expected


def test_list_shows_a_servers_models(processes, folder):
    api = Api(processes.bellpull("serve", "--models-dir", folder).ready())
    api.text(model="b", **BODY)
    listing = processes.bellpull("list", api.url, "--json")
    assert listing.popen.wait(60) == 0
    found = {model["name"]: (model["state"], model["size"]) for model in json.loads(listing.log)}
    assert found["b"] == ("loaded", (folder / "b/model.safetensors").stat().st_size)
