import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import precision_kit as pk


class Apply(nn.Module):
    def __init__(self, function, *children):
        super().__init__()
        self.function, self.parts = function, nn.Sequential(*children)

    def forward(self, x):
        return self.parts(self.function(x))


def trace(model, x, factor=1.0, forward=lambda model, x: model(x)):
    with pk.trace_nonfinite(model) as result:
        (forward(model, x).sum() * factor).backward()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    return result.first and (result.first.module, result.first.direction, result.first.inherited)


def network(function, device):
    block = Apply(function, nn.Linear(4, 4), nn.ReLU(inplace=True))
    return nn.Sequential(nn.Linear(4, 4), block, nn.Linear(4, 4)).to(device)


def test_a_healthy_pass_finds_nothing(device):
    assert trace(network(torch.tanh, device), torch.ones(2, 4, device=device)) is None


def test_the_innermost_module_is_named(device):
    model = network(torch.tanh, device)
    model[1].parts[0].weight.data[0, 0] = torch.nan
    assert trace(model, torch.ones(2, 4, device=device)) == ("1.parts.0", "forward", False)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_nan_is_laid_to_the_module_whose_own_code_made_it(device, checkpointed):
    model = network(lambda x: (x * 0).sqrt(), device)
    forward = (lambda m, x: checkpoint(m, x, use_reentrant=False)) if checkpointed else (lambda m, x: m(x))
    assert trace(model, torch.ones(2, 4, device=device), forward=forward) == ("1", "backward", False)


def test_an_overflow_in_a_weight_gradient_alone(device):
    model = nn.Sequential(nn.Linear(4, 4)).to(device, torch.float16)
    x = torch.full((2, 4), 1e3, device=device, dtype=torch.float16)
    assert trace(model, x, factor=1e3) == ("0", "backward", False)


def test_a_bad_batch_and_a_bad_loss_are_inherited(device):
    model, x = network(torch.tanh, device), torch.ones(2, 4, device=device)
    assert trace(model, x * torch.nan) == ("0", "forward", True)
    assert trace(model, x, factor=torch.inf) == ("2", "backward", True)


def test_nothing_is_recorded_after_the_block():
    model = network(torch.tanh, "cpu")
    with pk.trace_nonfinite(model) as result:
        loss = model(torch.ones(2, 4)).sum()
    (loss * torch.inf).backward()
    assert result.first is None
