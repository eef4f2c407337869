"""`amp.init`, `applier`, `apex.contrib`, `FP16Model`, and the warning about rounded frequencies."""

import collections
import math
import warnings

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit import amp
from precision_kit.compat.contrib import SoftmaxCrossEntropyLoss, clip_grad_norm_
from precision_kit.compat.fp16_utils import FP16Model
from tests.amp.toys import Weight, batch, network, one_weight, scale

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


def test_init_when_disabled():
    handle, model = amp.init(enabled=False, verbose=False), Weight()
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters(), 1.0), num_loss=2)
    with handle._disable_casts():
        first, second = model(0.125), model(0.25)
    with handle.scale_loss(first, optimizer) as one, optimizer.scale_loss(second) as other:
        assert one is first and other is second
        (one + other).backward()
    handle._clear_cache()
    optimizer.step()
    assert model.weight.item() == 0.625 and not handle.is_active()


def test_init_after_o1_gives_a_handle_that_scales():
    model, optimizer = one_weight("O1", verbosity=0)
    handle = amp.init()
    optimizer = handle.wrap_optimizer(optimizer)
    for gradient in (math.inf, 0.125):
        optimizer.zero_grad()
        with optimizer.scale_loss(model(gradient)) as scaled:
            scaled.backward()
        optimizer.step()
    assert (scaled.item(), scale(), model.weight.item(), handle.is_active()) == (2**12, 2**15, 0.875, True)


@pytest.mark.parametrize("level", [None, "O2", "O1"])
def test_init_otherwise_says_what_to_write(level):
    if level:
        one_weight(level, loss_scale=8.0 if level == "O1" else None)
    with pytest.raises(
        RuntimeError, match=r"amp\.initialize\(model, optimizer, opt_level='O1', loss_scale='d"
    ):
        amp.init(enable_caching=True)


def test_applier_reaches_tensors_and_batch_objects():
    class Batch:
        def to(self, dtype):
            return dtype

    pair = collections.namedtuple("pair", "x name")(torch.ones(1), "a")
    result = amp._initialize.applier({"pair": pair, "rest": [Batch(), 3]}, lambda x: x.to(torch.float16))
    assert (result["pair"].x.dtype, result["pair"].name) == (torch.float16, "a")
    assert result["rest"] == [torch.float16, 3]


def test_the_workaround_for_data_parallel_at_o2():
    model = network()
    expected = model(batch(0))
    inner = amp.initialize(nn.Sequential(model), opt_level="O2")[0]
    dtype, applier = amp._amp_state.opt_properties.options["cast_model_type"], amp._initialize.applier
    output = applier(inner(*applier((batch(0),), lambda t: t.to(dtype))), torch.Tensor.float)
    torch.testing.assert_close(output, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("arguments", "smoothing", "padding"), [((), 0, 0), ((0.1, 2, True), 0.1, 2)])
def test_xentropy(device, dtype, arguments, smoothing, padding):
    logits, labels = torch.randn(5, 7).to(device, dtype).requires_grad_(), torch.tensor([0, 2, 6, 2, 1])
    wide = logits.detach().cpu().double().requires_grad_()
    surprise = wide.logsumexp(1, keepdim=True) - wide
    expected = ((1 - smoothing) * surprise[range(5), labels] + smoothing * surprise.mean(1)) * (
        labels != padding
    )
    losses = SoftmaxCrossEntropyLoss.apply(logits, labels.to(device), *arguments)
    losses.sum().backward(), expected.sum().backward()
    torch.testing.assert_close(losses.cpu(), expected.float())
    torch.testing.assert_close(logits.grad.cpu(), wide.grad.to(dtype))
    with pytest.raises(ValueError, match=r"\(1, 5, 7\)"):
        SoftmaxCrossEntropyLoss.apply(logits[None], labels[None])


def test_clip_grad_takes_the_order_of_the_norm_third():
    param = torch.zeros(2, requires_grad=True)
    param.grad = torch.tensor([3.0, -5.0])
    assert clip_grad_norm_([param], 2.0, 1).item() == 8
    assert param.grad.tolist() == pytest.approx([0.75, -1.25])


def test_fp16_model(device):
    model, x = network(device), batch(0, device)
    expected, half = model(x), FP16Model(model)
    torch.testing.assert_close(half(x), expected.half(), atol=5e-3, rtol=0)
    assert [half.state_dict()[f"network.{i}.weight"].dtype for i in (0, 1)] == [torch.float16, torch.float32]
    assert FP16Model(nn.Embedding(5000, 1))(torch.tensor([4097])).dtype == torch.float16


def with_buffer(name, values):
    model = nn.Sequential(nn.Linear(2, 2), nn.Module())
    model[1].register_buffer(name, values, persistent=False)
    return model


FREQUENCIES = 1e4 ** -torch.linspace(0, 1, 32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["inv_freq", "sinusoid_freqs", "div_term"])
def test_rounding_frequencies_warns_with_their_name(dtype, name):
    model = with_buffer(name, FREQUENCIES)
    with pytest.warns(pk.PrecisionKitWarning, match=rf"{dtype} rounds 1\.{name}\.") as caught:
        amp.initialize(model, opt_level="O2", cast_model_type=dtype)
    assert [warning.filename for warning in caught] == [__file__]


class Rotary(nn.Module):
    def __init__(self, theta):
        super().__init__()
        self.register_buffer("theta", theta.clone())


class RotaryInFp32(Rotary):
    def _apply(self, fn, recurse=True):
        return self


def test_a_rotary_layer_is_known_by_its_class():
    with pytest.warns(pk.PrecisionKitWarning, match=r"rounds 0\.theta\."):
        amp.initialize(nn.Sequential(Rotary(FREQUENCIES)), opt_level="O2", cast_model_type=torch.bfloat16)


def test_a_table_or_a_layer_that_keeps_fp32_does_not_warn():
    model = nn.Sequential(
        Rotary(torch.outer(torch.arange(8.0), FREQUENCIES).cos()), RotaryInFp32(FREQUENCIES)
    )
    amp.initialize(model, opt_level="O2")
    assert [layer.theta.dtype for layer in model] == [torch.float16, torch.float32]


def test_frequencies_in_a_frozen_parameter_are_named_too():
    model = with_buffer("inv_freq", FREQUENCIES)
    model[1].freqs = nn.Parameter(FREQUENCIES.clone(), requires_grad=False)
    with pytest.warns(pk.PrecisionKitWarning, match="inv_freq and 1 more"):
        FP16Model(model)


@pytest.mark.parametrize(
    ("name", "values", "level"),
    [
        ("inv_freq", FREQUENCIES, "O1"),
        ("inv_freq", torch.tensor([1, 0.5]), "O2"),
        ("freqs_cos", FREQUENCIES, "O2"),
        ("running_mean", FREQUENCIES, "O2"),
    ],
)
def test_harmless_casts_do_not_warn(name, values, level):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        amp.initialize(with_buffer(name, values), opt_level=level, cast_model_type=torch.bfloat16)
    assert caught == []
