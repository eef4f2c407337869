"""The number of ops in a step does not grow with the number of tensors."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils._python_dispatch import TorchDispatchMode

import precision_kit as pk
from precision_kit import _tensors, amp


class Ops(TorchDispatchMode):
    """Counts the ops that compute. A foreach op is one."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view and "empty" not in func.__name__
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def _packing_on_a_cpu_too(monkeypatch):
    monkeypatch.setattr(_tensors, "_is_worth_packing", lambda tensor: tensor.numel() < 1000)


def ops_in(what, device, tensors):
    model = nn.ParameterList([torch.zeros(shape, device=device) for shape in [(8,), (4, 4)] * tensors])
    if what == "apex":
        _, optimizer = amp.initialize(
            model, AdamW(model.parameters(), fused=True), opt_level="O2", loss_scale=1
        )
    else:
        params = model.bfloat16().parameters()
        inner = SGD(params, foreach=True) if what == "sgd" else AdamW(params, fused=True)
        optimizer = pk.AmpOptimizer(inner, dtype=torch.bfloat16, max_grad_norm=1.0)
    for _ in range(2):
        optimizer.zero_grad()
        loss = sum(param.sum() for param in model)
        if what == "apex":
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            optimizer.backward(loss)
        with Ops() as ops:
            pk.clip_grad_norm_(model, 1.0) if what == "clip" else optimizer.step()
    amp._amp_state.__init__()
    return ops.count


@pytest.mark.parametrize("what", ["adamw", "sgd", "apex", "clip"])
def test_more_tensors_take_no_more_ops(device, what):
    assert ops_in(what, device, 2) == ops_in(what, device, 12) <= 70


def test_packed_tensors_of_any_layout_get_their_own_values(device):
    wide = [torch.randn(shape, device=device) for shape in [(), (0,), (5,), (2, 3, 4, 5), (6, 8), (40, 40)]]
    wide[3], wide[4] = wide[3].to(memory_format=torch.channels_last), wide[4][:, ::2]
    narrow = [torch.where(tensor > 0.5, 7.0, tensor).half().contiguous() for tensor in wide]
    expected = [torch.where(tensor > 0.5, 7.0, tensor) for tensor in wide]
    _tensors.take_changes_(wide, narrow)
    assert all(map(torch.equal, wide, expected))
    _tensors.multiply_(narrow, torch.tensor(1e-3, device=device))
    assert all(
        torch.equal(a, (b.half().float() * 1e-3).half()) for a, b in zip(narrow, expected, strict=True)
    )
