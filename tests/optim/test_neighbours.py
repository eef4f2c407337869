"""Optimizers leave each other alone."""

import concurrent.futures
import sys
import threading

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from tests.helpers import run_python
from tests.optim.toys import backward, ones


def calls_in(function, package=""):
    count = 0

    def profile(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_globals.get("__name__", "").startswith(package)

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


def test_a_step_costs_the_same_beside_other_optimizers():
    (model, optimizer), plain = ones("cpu", torch.float16), SGD([nn.Parameter(torch.ones(1))])

    def step():
        backward(model, optimizer, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        plain.step()

    step()
    alone = calls_in(step, "precision_kit")
    others = [ones("cpu") for _ in range(30)]
    for other in others:
        backward(*other, 1.0)
    assert calls_in(step, "precision_kit") == pytest.approx(alone, abs=40)  # Garbage may be collected.


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_makes_few_python_calls_for_each_weight(fused):
    model = nn.ParameterList([torch.ones(8).bfloat16() for _ in range(200)])
    optimizer = pk.AmpOptimizer(AdamW(model.parameters(), fused=fused), model, max_grad_norm=1.0)

    def step():
        with optimizer.autocast():
            loss = sum(weight.sum() for weight in model)
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    assert calls_in(step, "precision_kit") < 30 * 200


def test_a_pass_on_another_thread_is_not_taken_for_a_scaled_one():
    (a, first), (b, second) = ones("cpu", loss_scale=1), ones("cpu")
    began, may_end = threading.Event(), threading.Event()
    b.w.register_hook(lambda _: began.set() or (may_end.wait(10) and None))
    thread = threading.Thread(target=backward, args=(b, second, 1.0))
    thread.start()
    began.wait(10)
    a.w.sum().backward()
    may_end.set()
    thread.join()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(first.step), pool.submit(second.step)]:
            future.result()
    assert (a.w.item(), b.w.item()) == (0, 0)


@pytest.mark.parametrize("known_by", ["model", "checkpoint"])
def test_weights_inside_a_reentrant_checkpoint_are_marked(known_by):
    model = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    optimizer = pk.AmpOptimizer(SGD(model[0].parameters()), model if known_by == "model" else None)
    hidden = model[1] if known_by == "checkpoint" else lambda x: model[1](x)
    optimizer.backward(checkpoint(hidden, model[0](torch.ones(1)), use_reentrant=True))
    with pytest.raises(RuntimeError, match="another optimizer's loss scale"):
        SGD(model[1].parameters()).step()


def test_an_optimizer_that_is_no_longer_used_does_not_get_in_the_way():
    model, old = ones("cpu", torch.bfloat16, loss_scale=1)
    model.w.data = torch.ones(2, dtype=torch.float16)
    optimizer = pk.AmpOptimizer(SGD(model.parameters(), 1.0), loss_scale=8)
    for _ in range(3):
        backward(model, optimizer, [1.0, 2.0])
    optimizer.step()
    assert model.w.tolist() == [-2, -5] and old.grad_norm == 0


@pytest.mark.slow
def test_no_hook_outlives_the_last_optimizer():
    run_python(
        "-c",
        """
import gc, torch, precision_kit as pk
from precision_kit._torch_private import step_hooks
model = torch.nn.Linear(1, 1)
plain = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
for _ in range(2):
    optimizer = pk.AmpOptimizer(torch.optim.SGD(model.parameters()), model)
    optimizer.zero_grad()
    optimizer.backward(model(torch.ones(1)))
    assert len(step_hooks(plain)) == 1
    del optimizer
    gc.collect()
    assert not step_hooks(plain) and not model.weight._backward_hooks
""",
    )
