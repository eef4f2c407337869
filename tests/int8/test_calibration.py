import copy
import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import precision_kit as pk
from tests.helpers import relative_error


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.unused, self.dropout = nn.Linear(70, 32), nn.Linear(70, 32), nn.Dropout()
        self.fc.weight.data[:, :3] /= 60  # Trained weights are small where the activations are large.

    def forward(self, x):
        return self.fc(self.dropout(x))


def batch(device="cpu"):
    return torch.randn(64, 70, device=device) * torch.tensor([60.0] * 3 + [1.0] * 67, device=device)


def converted(model, x=None):
    pk.convert_to_int8(model := copy.deepcopy(model))
    return pk.convert_int8_model_to_inference_mode(model, calibrate=None if x is None else lambda m: m(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_it_lowers_the_error_on_another_batch(dtype, device):
    model, x = Model().to(device, dtype).eval(), batch(device).to(dtype).requires_grad_()
    exact, calibrated = copy.deepcopy(model).double(), converted(model, batch(device).to(dtype))
    out, expected = calibrated(x), exact(x.double())
    assert relative_error(out, expected) < 0.015 and out.dtype == dtype
    assert relative_error(out, expected) * 5 < relative_error(converted(model)(x), expected)
    grad = torch.randn_like(out)
    grads = torch.autograd.grad(out, x, grad)[0], torch.autograd.grad(expected, x, grad.double())[0]
    assert relative_error(*grads) < 0.02 and relative_error(calibrated.fc.weight, model.fc.weight) < 0.01


def test_the_scales_are_those_of_the_formula_in_eval_mode():
    model, x = Model(), batch()
    x[:, 9], x[:, 10] = 0, x[:, 10] / 100
    calibrated = converted(model, x)
    assert calibrated.training and calibrated.dropout.training
    rms = x.double().square().mean(0).sqrt()
    s = (rms.hypot(rms.mean()) / model.fc.weight.double().square().mean(0).sqrt()).sqrt()
    torch.testing.assert_close(calibrated.fc.weight_input_scale, (s.median() / s).float())
    assert not hasattr(calibrated.unused, "weight_input_scale")
    assert torch.equal(calibrated.unused(x), converted(model).unused(x))


def test_channels_that_were_quiet_in_the_batch_may_wake_up():
    layer, x, narrow = nn.Linear(128, 64), torch.randn(64, 128), torch.randn(64, 128)
    narrow[:, torch.arange(128) % 4 > 0] /= 1000
    errors = [relative_error(converted(layer, seen)(x), layer(x)) for seen in (narrow, None)]
    assert errors[0] < 1.5 * errors[1]


def test_zero_weights_and_inputs_give_finite_scales():
    layer = nn.Linear(70, 8)
    layer.weight.data[:, :50] = 0
    for x in (torch.zeros(4, 70), batch().relu()):
        assert relative_error(converted(layer, x)(x), layer(x)) < 0.05
    assert torch.equal(converted(layer.apply(lambda m: m.weight.data.zero_()), x)(x), layer(x))


def test_the_scales_survive_files_casts_and_tracing(tmp_path):
    model, x = Model().eval(), batch()
    calibrated, plain = converted(model, batch()), converted(model)
    expected, training = calibrated(x), copy.deepcopy(model)
    pk.convert_to_int8(training)

    pk.save_int8(calibrated, tmp_path / "model.safetensors")
    pk.save_checkpoint(tmp_path / "checkpoint.pt", model=calibrated)
    with torch.device("meta"):
        empty = Model().eval()
    assert torch.equal(pk.load_int8(empty, tmp_path / "model.safetensors")(x), expected)
    for target in (training, plain):
        (loaded := copy.deepcopy(target)).load_state_dict(calibrated.state_dict())
        pk.load_checkpoint(tmp_path / "checkpoint.pt", model=(resumed := copy.deepcopy(target)))
        assert torch.equal(loaded(x), expected) and torch.equal(resumed(x), expected)
    loaded.load_state_dict(model.state_dict())  # Float weights are quantized with the layer's scales.
    assert torch.equal(loaded(x), expected)
    loaded.load_state_dict(plain.state_dict())
    assert torch.equal(loaded(x), plain(x)) and loaded.state_dict().keys() == plain.state_dict().keys()

    torch.export.save(torch.export.export(calibrated, (x,)), file := io.BytesIO())
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), expected)
    assert torch.equal(torch.compile(calibrated, fullgraph=True, backend="aot_eager")(x), expected)
    assert calibrated.half().fc.weight_input_scale.dtype == torch.float32
    assert pk.convert_to_float(calibrated).state_dict().keys() == model.state_dict().keys()


def test_a_state_dict_that_lost_its_scales_is_refused():
    model = converted(Model(), batch())
    state = model.state_dict()
    assert state["fc.weight_rotation"] == 65  # Release 0.1 refuses all but 0 and 64.
    del state["fc.weight_input_scale"]
    with pytest.raises(RuntimeError, match=r"fc\.weight_input_scale is missing"):
        model.load_state_dict(state, strict=False)


def test_attention_convolutions_and_bypassed_layers_are_calibrated():
    class Kinds(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.fc = nn.Conv1d(70, 16, 2, 2), nn.Linear(16, 16)
            self.attention = nn.MultiheadAttention(16, 2)

        def forward(self, x):
            x = F.linear(self.patches(x.t()).t(), self.fc.weight)
            return self.attention(x[:4], x, x)[0]

    model, x = Kinds(), torch.randn(64, 70)
    expected = model(x)
    pk.convert_to_int8(model, convolutions=True)
    pk.convert_int8_model_to_inference_mode(model, calibrate=lambda model: model(x))
    assert sum(key.endswith("_input_scale") for key in model.state_dict()) == 4
    assert relative_error(model(x), expected) < 0.03


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])  # The second stores its experts transposed.
def test_stacked_experts_share_the_scales_of_their_input(kind):
    sizes = {"hidden_size": 70, "intermediate_size": 32, "num_local_experts": 4, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=8, num_attention_heads=1, num_key_value_heads=1, **sizes
    )
    experts = transformers.AutoModel.from_config(config, experts_implementation="eager").layers[0].mlp.experts
    (experts.gate_up_proj.data if experts.is_transposed else experts.gate_up_proj.data.mT)[:, :3] /= 60
    routing, x = (torch.randint(4, (64, 1)), torch.ones(64, 1)), batch().requires_grad_()
    expected, plain = experts(x, *routing), converted(experts)
    pk.convert_to_int8(experts)
    pk.convert_int8_model_to_inference_mode(experts, calibrate=lambda m: m(batch(), *routing))
    out = experts(x, *routing)
    assert [key for key in experts.state_dict() if "input_scale" in key] == ["gate_up_proj_input_scale"]
    assert relative_error(out, expected) * 4 < relative_error(plain(x, *routing), expected)
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (out, expected))) < 0.04
    assert torch.equal(torch.export.export(experts, (x, *routing)).module()(x, *routing), out)


def test_bad_calibration_changes_nothing():
    model = Model()
    pk.convert_to_int8(model)
    for calibrate, error, message in (
        (batch(), TypeError, "pass a function"),
        (lambda m: m(batch() / 0), ValueError, "'fc' holds an inf"),
        (lambda m: m(batch()[:, 1:]), ValueError, "last size"),
    ):
        with pytest.raises(error, match=message):
            pk.convert_int8_model_to_inference_mode(model, calibrate=calibrate)
        assert "fc.weight" in model.state_dict() and model.training
    with pytest.warns(pk.PrecisionKitWarning, match="reached no int8 layer"):
        pk.convert_int8_model_to_inference_mode(model, calibrate=lambda m: None)
    with pytest.raises(ValueError, match="needs float weights"):
        pk.convert_int8_model_to_inference_mode(model, calibrate=lambda m: m(batch()))
