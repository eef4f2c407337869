"""What commit f53458d wrote, in tests/data/int8-f53458d, still gives the outputs that it gave then."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import precision_kit as pk
import precision_kit.integrations.transformers
from tests.helpers import ROOT, relative_error
from tests.int8.format_model import SIGNAL, NewKindsModel

FOLDER = ROOT / "tests/data/int8-f53458d"
IDS = torch.arange(3, 13).view(2, 5)
needs_torch_2_14 = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="older ones cannot read its programs"
)


def assert_gives(out, name):
    # A code may round the other way on another CPU.
    assert relative_error(out, load_file(FOLDER / "outputs.safetensors")[name]) < 1e-3


@pytest.mark.parametrize("form", ["training", "inference"])
def test_pickled_models(form):
    saved = torch.load(FOLDER / f"{form}.pt", weights_only=False)
    model = saved["model"]
    if form == "training":  # The pickle's root multiplies by a weight, and has not been told of it yet.
        assert relative_error(model(SIGNAL), load_file(FOLDER / "outputs.safetensors")[form]) < 0.01
        assert pk.convert_to_int8(model).converted == []
    assert_gives(model(SIGNAL), form)
    assert_gives(saved["attention"](SIGNAL), f"{form} attention")
    if form == "training":
        assert "Converted 5, skipped 0" in repr(saved["report"]) and saved["errors"].never_called == []
        assert saved["optimizer"].param_groups[0]["params"][0] is model.patches.weight
    expected = model(SIGNAL)
    assert relative_error(pk.convert_to_float(model)(SIGNAL), expected) < 0.03
    assert model.plain.weight.requires_grad == (form == "training")


def test_a_pickled_model_of_transformers(tmp_path):
    model = torch.load(FOLDER / "mixtral.pt", weights_only=False)
    assert_gives(model(IDS).logits, "mixtral")
    assert len(model.config.to_dict()["quantization_config"]["layers"]) == 2
    model.save_pretrained(tmp_path)
    assert_gives(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, "mixtral")


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "load",
    [
        lambda model: model.load_state_dict(torch.load(FOLDER / "state_dict.pt")),
        lambda model: pk.load_int8(model, FOLDER / "state_dict.pt"),
        lambda model: pk.load_checkpoint(FOLDER / "checkpoint.pt", model=model),
    ],
)
def test_state_dicts_and_checkpoints(load, inference):
    model = NewKindsModel()
    pk.convert_to_int8(model, convolutions=True)
    load(pk.convert_int8_model_to_inference_mode(model) if inference else model)
    assert_gives(model(SIGNAL), "inference")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("reader", ["torch's", "ours"])
def test_a_distributed_checkpoint_without_placeholders(tmp_path, reader):
    dcp.save({"model": torch.load(FOLDER / "state_dict.pt")}, checkpoint_id=tmp_path)
    model = NewKindsModel()
    pk.convert_to_int8(model, convolutions=True)
    pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(SIGNAL * 2))
    if reader == "ours":
        pk.load_checkpoint(tmp_path, model=model, trusted=True)
    else:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({"model": model}, checkpoint_id=tmp_path, planner=planner)
    assert_gives(model(SIGNAL), "inference")


@pytest.mark.parametrize("name", ["mixtral.safetensors", "accelerate", "pretrained"])
def test_files_and_folders(name):
    model = transformers.MixtralForCausalLM(transformers.AutoConfig.from_pretrained(FOLDER / "accelerate"))
    assert_gives(pk.load_int8(model.eval(), FOLDER / name)(IDS).logits, "mixtral")
    if name == "pretrained":
        assert_gives(type(model).from_pretrained(FOLDER / name)(IDS).logits, "mixtral")
    elif name == "accelerate":  # It has no placeholders.
        with pytest.raises(ValueError, match="call load_int8"):
            type(model).from_pretrained(FOLDER / name)


@needs_torch_2_14
def test_exported_programs():
    assert_gives(torch.export.load(FOLDER / "kinds.pt2").module()(SIGNAL), "inference")
    routing = torch.tensor([[0, 1], [1, 0], [0, 1]]), torch.full((3, 2), 0.5)
    assert_gives(torch.export.load(FOLDER / "experts.pt2").module()(SIGNAL[0], *routing), "experts")
