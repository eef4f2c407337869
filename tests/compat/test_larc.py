import copy
import math

import pytest
import torch
from timm.optim import Lars
from torch import nn

import precision_kit as pk
from precision_kit import amp
from precision_kit.amp.larc import LARC
from precision_kit.compat.fp16_optimizer import FP16_Optimizer
from tests.amp.toys import Weight, backward, batch, masters, network

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("clip", [True, False])
def test_against_timm(device, clip):
    """At this rate, clipping takes the group's rate for some parameters and the local one for others."""
    models = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)]
    models.append(copy.deepcopy(models[0]).cpu().double())
    options = {"lr": 0.03, "momentum": 0.9, "weight_decay": 0.1}
    ours = LARC(torch.optim.SGD(models[0].parameters(), **options), clip=clip)
    theirs = Lars(models[1].parameters(), trust_coeff=0.02, trust_clip=clip, **options)
    for model, optimizer in zip(models, (ours, theirs), strict=True):
        for step in range(5):
            optimizer.zero_grad()
            (model(batch(step).to(model[0].weight)) - 1).pow(2).mean().backward()
            optimizer.step()
    torch.testing.assert_close(masters(ours), masters(theirs), atol=1e-6, rtol=0)
    assert ours.optim.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize(("start", "gradient", "lr", "end"), [(0, 2, 0.5, -1), (3, 0, 0.5, 3), (3, 2, 0, 3)])
def test_a_zero_weight_gradient_or_rate(start, gradient, lr, end):
    param = torch.tensor([float(start)], requires_grad=True)
    optimizer = LARC(torch.optim.SGD([param], lr, weight_decay=0.1))
    optimizer.step(lambda: (param * gradient).sum().backward())
    assert param.item() == end


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("wrap_first", [True, False])
def test_with_amp_as_swav_uses_it(device, level, wrap_first):
    """Each step takes 2% off the weight, also off one that the script has just set."""
    model = Weight().to(device)
    given = torch.optim.SGD(model.parameters(), 5.0)
    given = LARC(optimizer=given, clip=False) if wrap_first else given
    model, optimizer = amp.initialize(model, given, opt_level=level)
    assert optimizer is given
    optimizer = optimizer if wrap_first else LARC(optimizer, clip=False)
    optimizer.param_groups[0]["lr"] = 1.0
    for _ in range(2):
        optimizer.zero_grad()
        backward(model(0.125), optimizer)
        with torch.no_grad():
            model.weight.fill_(0.5)
        optimizer.step()
        assert masters(optimizer).item() == pytest.approx(0.49, abs=1e-6)
    assert optimizer.optim.param_groups[0]["lr"] == 1.0


@pytest.mark.parametrize("fused", [False, True])
def test_under_grad_scaler(device, fused):
    """The first step overflows. In the second, the local rate of 0.16 is above `lr`, so it is SGD's."""
    model, scaler = Weight().to(device), torch.amp.GradScaler(device.type)
    optimizer = LARC(torch.optim.SGD(model.parameters(), 0.125, fused=fused))
    for gradient in (math.inf, 0.125):
        optimizer.zero_grad()
        scaler.scale(model(gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (model.weight.item(), scaler.get_scale()) == (1 - 0.125**2, 2**15)


def test_inside_fp16_optimizer():
    model = Weight().half()
    optimizer = FP16_Optimizer(LARC(torch.optim.SGD(model.parameters(), 1.0), clip=False), 128.0)
    optimizer.backward(model(0.125))
    optimizer.step()
    assert masters(optimizer).item() == pytest.approx(0.98, abs=1e-6)


def test_a_copy_has_its_own_optimizer():
    optimizer = LARC(torch.optim.SGD(network().parameters(), 1.0), 0.5)
    twin = copy.deepcopy(optimizer)
    assert twin.optim is not optimizer.optim and twin.trust_coefficient == 0.5
    assert not isinstance(twin, torch.optim.Optimizer)


def test_refusals():
    model = network()
    with pytest.raises(TypeError, match="stay scaled"):
        LARC(pk.AmpOptimizer(torch.optim.SGD(model.parameters(), 1.0)))
    with pytest.raises(TypeError, match="got generator"):
        LARC(model.parameters())
    with pytest.raises(ValueError, match="trust_coefficient"):
        LARC(torch.optim.SGD(model.parameters(), 1.0), 0)
    _, optimizer = amp.initialize(model, LARC(torch.optim.SGD(model.parameters(), 1.0)))
    with pytest.raises(RuntimeError, match="only once"):
        amp.initialize(model, optimizer)
