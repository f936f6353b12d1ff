"""A model's own sampling settings are its defaults, under --default and the request."""

import json
import shutil

import pytest

from testing.api import C, H, user
from tests.support.models import convert
from tests.support.stack import stack

OWN = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "repeat_penalty": 1.3}


def folder_with(tiny, tmp_path, **settings):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(params=["folder", "gguf"])
def model(request, tiny, tmp_path):
    if request.param == "folder":
        return folder_with(
            tiny, tmp_path, temperature=0.7, top_k=5, top_p=0.9, repetition_penalty=1.3
        )
    given = {"temp": 0.7, "top_k": 5, "top_p": 0.9, "penalty_repeat": 1.3}
    metadata = {f"general.sampling.{name}": value for name, value in given.items()}
    return convert(tiny, tmp_path / "model.gguf", "Q8_0", metadata)[0]


@pytest.mark.parametrize("defaults", [{}, {"top_k": 9}])
async def test_they_apply_and_props_says_so(model, defaults):
    expected = OWN | defaults
    async with stack(model, defaults=defaults) as client:
        props = (await client.get("/props")).json()
        shown = props["v1_generation_settings"]
        assert expected.items() <= shown.items()
        assert expected.items() <= props["default_generation_settings"]["params"].items()
        for path, given in ((C, {"prompt": "a"}), (H, {"messages": user("a")})):
            asked = {**given, "seed": 1, "max_tokens": 40, "ignore_eos": True}
            plain, spelt_out, overruled = [
                (await client.ask(path, **asked | more))["choices"]
                for more in ({}, shown | asked, {"top_k": 0, "top_p": 1, "temperature": 2})
            ]
            assert plain == spelt_out != overruled


async def test_no_sampling_is_greedy_and_a_wrong_setting_costs_only_itself(tiny, tmp_path, caplog):
    folder = folder_with(tiny, tmp_path, do_sample=False, top_p=7, top_k=3, min_p=None)
    async with stack(folder) as client:
        shown = (await client.get("/props")).json()["v1_generation_settings"]
    assert [shown[name] for name in ("temperature", "top_p", "top_k", "min_p")] == [0, 1, 3, 0]
    assert "`top_p` is 7" in caplog.text
