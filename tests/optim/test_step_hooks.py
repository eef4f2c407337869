"""Code that runs inside the wrapped optimizer's step sees and edits what it would in a plain float64 run."""

import functools

import pytest
import torch
from torch import nn
from torch.optim import AdamW

import precision_kit as pk
from precision_kit import amp

OPTIONS = {"lr": 0.25, "eps": 1.0}  # With this eps, the update follows the gradient's size.
MAKERS = {"plain": AdamW, "fused": functools.partial(AdamW, fused=True), "compact": pk.CompactAdamW}


def clamp_gradients(optimizer):
    optimizer.param_groups[0]["params"][0].grad.clamp_(max=1.0)


def clip_in_a_hook(optimizer, weight, seen):
    optimizer.register_step_pre_hook(lambda *_: clamp_gradients(optimizer))


def clip_in_a_wrapper(optimizer, weight, seen):
    step = optimizer.step
    optimizer.step = lambda closure=None: clamp_gradients(optimizer) or step(closure)


def read_afterwards(optimizer, weight, seen):
    def hook(*_):
        seen.extend([*weight.tolist(), *optimizer.param_groups[0]["params"][0].grad.tolist()])

    optimizer.register_step_post_hook(hook)


def edit_the_model(optimizer, weight, seen):
    def shrink(*_):
        weight.data.mul_(0.5)

    optimizer.register_step_pre_hook(shrink)
    optimizer.register_step_post_hook(lambda *_: weight.data.clamp_(min=0.2))


def edit_the_groups(optimizer, weight, seen):
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0]["params"][0].data.clamp_(min=0.7))


def run(make, prepare, dtype, interface=None):
    model, seen = nn.ParameterDict({"w": torch.ones(2, dtype=dtype)}), []
    optimizer = make(model.parameters(), **OPTIONS)
    prepare(optimizer, model.w, seen)
    if interface == "native":
        optimizer = pk.AmpOptimizer(optimizer, model, loss_scale=1024)
    elif interface == "apex":
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=1024, verbosity=0)
    for _ in range(3):
        loss = (model.w * torch.tensor([0.25, 4.0])).sum()
        if interface == "apex":
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
        else:
            optimizer.backward(loss) if interface else loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    amp._amp_state.__init__()
    return [*model.w.tolist(), *seen]


@pytest.mark.parametrize(
    "prepare", [clip_in_a_hook, clip_in_a_wrapper, read_afterwards, edit_the_model, edit_the_groups]
)
@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    ("interface", "dtype"), [("native", torch.float32), ("native", torch.float16), ("apex", torch.float32)]
)
def test_hooks_and_wrappers_act_as_in_float64(prepare, kind, interface, dtype):
    expected = run(AdamW, prepare, torch.float64)
    assert run(MAKERS[kind], prepare, dtype, interface) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_subclass_of_compact_adamw_gets_true_gradients(dtype):
    class Clipping(pk.CompactAdamW):
        def step(self, closure=None):
            clamp_gradients(self)
            return super().step(closure)

    expected = run(AdamW, clip_in_a_hook, torch.float64)
    assert run(Clipping, lambda *_: None, dtype, "native") == pytest.approx(expected, abs=2e-3)


def test_a_hook_edits_the_model_in_a_step_with_a_closure():
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    inner = torch.optim.LBFGS([weight])
    optimizer = pk.AmpOptimizer(inner)
    inner.register_step_post_hook(lambda *_: weight.data.clamp_(min=0.5))

    def closure():
        optimizer.zero_grad()
        optimizer.backward(loss := weight.float().square().sum())
        return loss

    optimizer.step(closure)
    assert weight.item() == optimizer.master(weight).item() == 0.5


def test_a_hook_edits_the_model_in_a_step_on_temporary_copies():
    weight = nn.Parameter(torch.ones(1, dtype=torch.float16))
    inner = AdamW([weight], lr=0.25, weight_decay=0)
    optimizer = pk.AmpOptimizer(inner, loss_scale=8, master_weights=False)
    inner.register_step_post_hook(lambda *_: weight.data.mul_(0.5))
    optimizer.backward(weight.sum())
    optimizer.step()
    assert weight.item() == 0.375
