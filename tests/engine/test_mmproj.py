"""Which image encoder a model gets, and what becomes of one that cannot be used."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from bellpull.engine.loading.plan import plan_and_download, plan_loading
from bellpull.engine.loading.settings import EngineSettings
from bellpull.engine.loading.weights.choice import choose_mmproj
from bellpull.errors import SetupError
from testing.api import Api, H, user
from tests.support.hub import REPO, Hub
from tests.support.towers import as_parts, llama_for_mmproj, picture, tower_folder, write_mmproj

QUESTION = {
    "messages": user(as_parts([picture(20, 20), "What?"])),
    "max_tokens": 2,
    "logprobs": True,
}


def plan(model, **settings):
    return plan_loading(EngineSettings(str(model), device="cpu", **settings))


@pytest.fixture
def model(tmp_path):
    return shutil.copyfile(llama_for_mmproj(), tmp_path / "m-Q8_0.gguf")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        ("mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf m-4B-UD-IQ2_M.gguf", "mmproj-F16.gguf"),
        ("mmproj-model-f16.gguf m-4B-BF16-00001-of-00002.gguf", "mmproj-model-f16.gguf"),
        ("mmproj-m-8B-F16.gguf mmproj-m-4B-Q8_0.gguf m-8B-Q4_0.gguf", "mmproj-m-4B-Q8_0.gguf"),
        ("m-4B.mmproj-f16.gguf other-Q4_0.gguf", "m-4B.mmproj-f16.gguf"),
        ("mmproj-F16.gguf other-Q4_0.gguf", None),
        ("._mmproj-F16.gguf mmproj.gguf.part", None),
    ],
)
def test_an_mmproj_is_taken_if_the_names_leave_no_doubt(files, chosen):
    assert choose_mmproj(["m-4B-Q4_K_M.gguf", *files.split()], "m-4B-Q4_K_M.gguf") == chosen


def test_the_one_beside_a_model_is_found_unless_a_flag_says_otherwise(model, tmp_path):
    assert plan(model).encoder is None
    beside, other = (write_mmproj(tmp_path / name) for name in ("mmproj-F16.gguf", "other.bin"))
    assert plan(model).model.tower.checkpoint.path == beside
    assert plan(tmp_path).model.tower.checkpoint.path == beside
    assert plan(model, mmproj=str(other)).model.tower.checkpoint.path == other
    assert plan(model, mmproj=str(other), mmproj_auto=False).encoder is None


def test_an_older_file_has_the_names_of_its_mlp_swapped(model, tmp_path):
    towers = (write_mmproj(tmp_path / f"{n}.bin", swapped=n) for n in (False, True))
    new, old = (plan(model, mmproj=str(path)).encoder.matrices for path in towers)
    assert [m.tensor.floats().tolist() for m in new] == [m.tensor.floats().tolist() for m in old]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: write_mmproj(path, width=128), "rows of 128 numbers, but .* takes 256"),
        (lambda path: write_mmproj(path, projector="gemma3"), "'gemma3', but .* needs 'idefics3'"),
        (lambda path: shutil.copyfile(llama_for_mmproj(), path), "is not an image encoder"),
        (lambda path: path.write_text("<html>"), "is not a GGUF file"),
        (lambda path: path.write_bytes(write_mmproj(path).read_bytes()[:-999]), "cut short"),
    ],
)
def test_a_wrong_mmproj_is_refused_by_name_or_if_only_found_left_out(model, write, cause, caplog):
    write(path := model.with_name("mmproj.gguf"))
    with pytest.raises(SetupError, match=f"mmproj.gguf.*{cause}"):
        plan(model, mmproj=str(path))
    assert plan_and_download(EngineSettings(str(model))).encoder is None
    assert "takes only text: " in caplog.text


def test_an_mmproj_needs_a_file_and_a_family_that_takes_images(tiny, tmp_path):
    with pytest.raises(SetupError, match="absent is not a file"):
        plan(tiny, mmproj=str(tmp_path / "absent"))
    with pytest.raises(SetupError, match="'llama', which takes no images"):
        plan(tiny, mmproj=str(write_mmproj(tmp_path / "mmproj.gguf")))


def without_tensors(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({n: w for n, w in weights.items() if "visual" not in n}, folder / "model.safetensors")


def with_another_activation(folder):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "relu"
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without_tensors, "lacks the tensor model.visual."),
        (with_another_activation, "'relu'"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "is missing"),
    ],
)
def test_a_folder_without_a_usable_tower_serves_text(tmp_path, change, cause):
    change(shutil.copytree(tower_folder("qwen3_5"), tmp_path, dirs_exist_ok=True))
    found = plan(tmp_path)
    assert (found.encoder, found.capacity.problem) == (None, None)
    assert cause in found.model.tower_problem


def test_a_tower_that_an_adapter_changes_is_left_out(tmp_path):
    modules = {"language_model.layers.0.self_attn.o_proj": 128, "visual.blocks.0.attn.proj": 96}
    weights = {}
    for module, width in modules.items():
        weights[f"base_model.model.model.{module}.lora_A.weight"] = torch.ones(2, width)
        weights[f"base_model.model.model.{module}.lora_B.weight"] = torch.ones(width, 2)
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    found = plan(tower_folder("qwen3_vl"), lora=[str(tmp_path)])
    assert found.encoder is None
    assert "changes the image encoder" in found.model.tower_problem


def test_the_processors_own_section_comes_before_a_file_that_may_be_for_sound(tmp_path):
    shutil.copytree(tower_folder("gemma4"), tmp_path, dirs_exist_ok=True)
    own = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": own}))
    path.write_text('{"sampling_rate": 16000}')
    assert plan(tmp_path).model.tower.tower.vision.most_tokens == 70


def test_each_encoder_has_its_own_digest_and_stages_need_none(model, tmp_path):
    files = [None, *(str(write_mmproj(tmp_path / f"{n}.bin", seed=n)) for n in (1, 2))]
    plans = [plan(model, mmproj=file) for file in files]
    (digest,) = {each.model.identity(each.vocabulary()).digest for each in plans}
    assert len({each.with_encoder(digest) for each in plans}) == 3


def test_the_memory_for_the_largest_image_is_counted():
    def needs(tokens):
        return plan(tower_folder("qwen3_vl"), image_max_tokens=tokens).capacity.costs[0].weights

    # For each of a token's four patches, at least the stream, the queries, keys and values.
    assert needs(2000) - needs(1000) > 1000 * 4 * 4 * 96 * 4


def test_a_repositorys_mmproj_is_downloaded_and_then_serves_without_the_hub(processes, model):
    def answer(*flags, env):
        server = processes.bellpull("serve", "-m", REPO, *flags, env=env)
        return Api(server.ready()).post(H, **QUESTION)

    mmproj = write_mmproj(model.with_name("mmproj")).read_bytes()
    with Hub(model.parent / "home") as hub:
        hub.files = {model.name: model.read_bytes(), "mmproj-F32.gguf": b"not for us"}
        hub.files["mmproj-F16.gguf"] = mmproj
        assert "takes no images" in answer("--no-mmproj", env=hub.env).text
        assert set(hub.sent) == {model.name}
        choices = answer(env=hub.env).json()["choices"]
        assert set(hub.sent) == {model.name, "mmproj-F16.gguf"}
    assert answer(env=hub.env | {"HF_HUB_OFFLINE": "1"}).json()["choices"] == choices


@pytest.mark.parametrize(("projector", "files"), [("idefics3", 2), ("pixtral", 1)])
def test_pull_takes_an_mmproj_only_if_it_can_be_used(processes, model, projector, files):
    mmproj, models = write_mmproj(model.with_name("x"), projector=projector), model.parent / "all"
    with Hub(model.parent / "home") as hub:
        hub.files = {model.name: model.read_bytes(), "mmproj.gguf": mmproj.read_bytes()}
        pull = processes.bellpull("pull", REPO, "--models-dir", models, env=hub.env)
        assert pull.popen.wait(60) == 0
    assert len(list((models / REPO).glob("*.gguf"))) == files
    assert (plan(models / REPO / model.name).encoder is not None) == (files == 2)
