"""The model suite, on tiny models in folders. Nothing here asserts a time."""

import pytest
import torch

import precision_kit as pk
from precision_kit.cli.bench import workloads
from tests.cli.test_bench import run, statuses  # noqa: F401
from tests.helpers import relative_error

# ruff: noqa: F811

transformers = pytest.importorskip("transformers")

OURS_AND_TORCH = "--skip", "torchao", "onnxruntime"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(kind, folder, **sizes):
    kind = getattr(transformers, kind)
    kind(kind.config_class(**SIZES, **sizes)).save_pretrained(folder)
    return str(folder)


def by_name(case):
    return {record["name"]: record for record in case["contenders"]}


def test_an_encoder_is_served_and_trained_and_its_figures_are_its_own(run, device, tmp_path, capsys):
    folder = saved("BertModel", tmp_path / "my model $1$ é", vocab_size=50, max_position_embeddings=24)
    status, stored = run(*OURS_AND_TORCH, "--model", folder, device=device, plot=True)
    assert status == 0, capsys.readouterr().out
    single, batch, training = stored["cases"]
    assert single["case"] == f"{folder}, 1 x 24 random tokens" and "training step" in training["case"]
    assert all(set(statuses(case).values()) == {"ok"} for case in stored["cases"])
    assert list(by_name(training))[1:] == ["int8", "int8 grad_weight"]
    assert 0 < by_name(training)["int8"]["error"] < 0.05
    if device.type == "cuda":
        return

    model, (_, job, _) = workloads.load(folder, gpu=False)
    with torch.no_grad():
        exact, float_bytes = model(*job.inputs), sum(t.nbytes for t in model.state_dict().values())
        pk.convert_to_int8(model)
        error = relative_error(pk.convert_int8_model_to_inference_mode(model)(*job.inputs), exact)
    records, int8_bytes = by_name(batch), sum(t.nbytes for t in model.state_dict().values())
    assert list(records) == ["fp32", "int8", "torch dynamic"]
    assert records["fp32"]["error"] == 0 and records["int8"]["error"] == pytest.approx(error, rel=1e-3)
    for name, size in (("fp32", float_bytes), ("int8", int8_bytes)):
        assert size < records[name]["size_bytes"] < size + 20_000  # A file also has names and headers.


def test_a_language_model_is_timed_in_prefill_and_decoding_with_and_without_its_head(run, device, tmp_path):
    folder = saved("LlamaForCausalLM", tmp_path / "llama", vocab_size=99, tie_word_embeddings=True)
    status, stored = run(*OURS_AND_TORCH, "--model", folder, device=device)
    assert status == 0 and ["decoding" in case["case"] for case in stored["cases"]] == [False, True]
    for case in stored["cases"]:
        assert 0 < by_name(case)["int8"]["error"] < by_name(case)["int8 with the head"]["error"] < 0.05


@pytest.mark.slow
def test_a_timm_folder_and_a_home_folder_as_typed(run, tmp_path, monkeypatch):
    timm = pytest.importorskip("timm")
    pytest.importorskip("sklearn")
    monkeypatch.setenv("HOME", str(tmp_path))
    timm.models._hub.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "resnet", safe_serialization=True
    )
    saved("ViTForImageClassification", tmp_path / "vit", image_size=32, patch_size=8)
    status, stored = run(*OURS_AND_TORCH, "--model", "resnet/", "~/vit")
    assert status == 0
    assert [list(statuses(case))[1:-1] for case in stored["cases"]] == [
        ["int8 convolutions"],
        ["int8", "int8 convolutions"],
    ]


def test_a_missing_model_is_reported_and_the_rest_go_on(run, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    folder = saved("BertModel", tmp_path / "bert", vocab_size=50, max_position_embeddings=8)
    status, stored = run(*OURS_AND_TORCH, "--model", "./absent", "empty", folder)
    assert status == 0 and [case["status"] for case in stored["cases"]] == ["missing"] * 2 + ["ok"] * 3
    assert "./absent is no folder" in capsys.readouterr().out
    assert run(*OURS_AND_TORCH, "--model", "empty")[0] == 1  # Nothing was measured.


def test_a_model_that_needs_other_inputs_is_reported_and_the_rest_go_on(run, tmp_path, capsys):
    image = {"image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config={**SIZES, "vocab_size": 50}, vision_config=SIZES | image)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    saved("ViTModel", tmp_path / "infrared", num_channels=4, **image)
    status, stored = run(*OURS_AND_TORCH, "--model", "clip", "infrared")
    *of_clip, of_vit = [case["status"] for case in stored["cases"]]
    assert status == 0 and set(of_clip) == {"missing"} and of_vit == "ok"
    assert "does not run on this input alone" in capsys.readouterr().out


@pytest.mark.slow
def test_a_pretrained_model_beside_every_peer(run):
    for peer in ("onnxruntime", "onnxscript", "torchao"):
        pytest.importorskip(peer)
    name, load = workloads.DEFAULT_MODELS[0], workloads.load
    with pytest.MonkeyPatch.context() as patch:  # Only the first job, which is the quickest.
        patch.setattr(workloads, "load", lambda *args: (lambda model, jobs: (model, jobs[:1]))(*load(*args)))
        status, stored = run("--suite", "model", "--quick")
    (case,) = stored["cases"]
    errors = {record["name"]: record["error"] for record in case["contenders"]}
    assert status == 0 and case["case"] == f"{name}, 1 x 128 tokens"
    assert list(errors) == ["fp32", "int8", "torchao", "torch dynamic", "onnxruntime dynamic"]
    assert 0 < errors["int8"] < 0.035 < min(list(errors.values())[2:])
