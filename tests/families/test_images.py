"""SmolVLM, against transformers."""

import base64
import io
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from testing.api import Api, H, text_of, together, user
from testing.processes import Processes
from tests.support.cache import cached_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MOST_TOKENS = 12


def drawn(name):
    image = Image.new("RGB", (640, 400), "white")
    pen = ImageDraw.Draw(image)
    if name == "circle":
        pen.ellipse((200, 80, 440, 320), "red")
    elif name == "triangle":
        pen.polygon([(320, 50), (140, 350), (500, 350)], "blue")
    else:
        pen.text((90, 120), name, "black", font_size=140)
    return image


def question(name):
    return "What does the text say?" if name.isupper() else "What shape is this?"


def messages(name):
    drawn(name).save(data := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
    return user(
        [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question(name)}]
    )


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])


def expected_answers(folder, names, edge):
    """Each with its prompt's length and its first token's log-probability."""
    images = Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": edge})
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(folder), image_seq_len=64)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for name in names:
        prompt = f"<|im_start|>User:<image>{question(name)}<end_of_utterance>\nAssistant:"
        inputs = processor(text=prompt, images=[drawn(name)], return_tensors="pt")
        out = model.generate(
            **inputs, max_new_tokens=MOST_TOKENS, output_logits=True, return_dict_in_generate=True
        )
        length = inputs["input_ids"].shape[1]
        text = processor.decode(out.sequences[0, length:], skip_special_tokens=True)
        yield text, length, out.logits[0][0].log_softmax(0).max().item()


def assert_answers(api, folder, names, edge):
    asks = [
        lambda name=name: api.ask(H, messages=messages(name), max_tokens=MOST_TOKENS, logprobs=True)
        for name in names
    ]

    def write(to):
        (to / "answers.json").write_text(json.dumps(list(expected_answers(folder, names, edge))))

    replies = together(asks)
    answers = cached_folder(f"answers-{Path(folder).name}-{edge}", write) / "answers.json"
    for reply, expected in zip(replies, json.loads(answers.read_text()), strict=True):
        (choice,), (text, length, logprob) = reply["choices"], expected
        assert choice["message"]["content"].strip() == text.strip()
        assert reply["usage"]["prompt_tokens"] == length
        assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(logprob, abs=0.02)
    return replies


@pytest.fixture(scope="module")
def api(folder, tmp_path_factory):
    engine = ("-m", folder, "--layer-split", "auto", "--batch", 4)
    with Processes(tmp_path_factory.mktemp("images")) as started:
        yield Api(started.stack("memory", engine, gateway=("--image-edge", 512)))


def test_greedy_answers_agree_and_the_prefix_cache_tells_images_apart(api, folder):
    circle, triangle, text = (
        reply["choices"][0]["message"]["content"]
        for reply in assert_answers(api, folder, ["circle", "triangle", "BELL"], 512)
    )
    assert "circle" in circle.lower()
    assert "triangle" in triangle.lower()
    assert "BELL" in text.upper()
    again = api.ask(H, messages=messages("triangle"), max_tokens=MOST_TOKENS)
    assert again["timings"]["cache_n"] >= 64
    assert again["choices"][0]["message"]["content"] == triangle


def test_a_stream_goes_on_while_an_image_is_encoded(api):
    body = {"messages": user("Tell a story."), "ignore_eos": True}
    stream = api.stream(H, **body, max_tokens=4000).wait_for_events(2)
    before = len(stream.events)
    api.ask(H, messages=messages("PULL"), max_tokens=1)
    during = len(stream.events) - before
    stream.leave()
    # Its prompt takes two windows, and its image many times the arithmetic of those.
    assert during > 5
    assert text_of(stream.events).startswith(api.chat(**body, max_tokens=5))


@pytest.mark.full
def test_an_image_in_many_tiles(processes, folder):
    assert_answers(Api(processes.stack("memory", ("-m", folder))), folder, ["BELL"], 2048)
