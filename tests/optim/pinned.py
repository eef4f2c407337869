"""Short runs of both interfaces whose results are the same on every machine.

The model is elementwise, and SGD's settings are powers of two, so neither the order of a sum nor a fused
multiply-add can change a bit. `python -m tests.optim.pinned` records them: see tests/data/step-0.1.0.md.
"""

import copy
import functools
import itertools
import json
import math
from pathlib import Path

import torch
from torch import nn

import precision_kit as pk
from precision_kit import amp

DATA = Path(__file__).parent.parent / "data"
RUNS, PICKLE = DATA / "step-0.1.0-runs.json", DATA / "step-0.1.0-pickle.pt"
STEPS, OVERFLOW_AT, RESUME_AT = 8, 2, 5

sgd = functools.partial(torch.optim.SGD, lr=2**-6, momentum=0.5)


def values(seed):
    return torch.tensor([(seed * 37 + index * 101) % 199 / 128 - 0.75 for index in range(3)])


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(values(1)), nn.Parameter(values(2))

    def forward(self, x):
        return self.weight * x.to(self.weight.dtype) + self.bias


def loss_of(model, step, part):
    error = model(values(3 * step + part)).float() - values(step + 50)
    return (error * error).sum() * (math.inf if (step, part) == (OVERFLOW_AT, 0) else 0.125)


def observe(model, optimizer, scale):
    tensors = [*optimizer.param_groups[0]["params"], *model.parameters()]
    return [scale, *torch.cat([tensor.detach().double() for tensor in tensors]).tolist()]


def resumed(build, *parts):
    states, fresh = copy.deepcopy([part.state_dict() for part in parts]), build()
    for part, state in zip(fresh, states, strict=True):
        part.load_state_dict(state)
    return fresh


def native_run(weights, scaled, fused, how, make=sgd):
    def build():
        model = Affine().to(getattr(torch, weights))
        scale = pk.LossScaler(1000, growth_interval=2) if scaled else 1
        inner = make(model.parameters(), fused=fused)
        return model, pk.AmpOptimizer(inner, model, loss_scale=scale, max_grad_norm=0.4)

    def passes(step):
        optimizer.zero_grad()
        for part in range(2):
            optimizer.backward(loss_of(model, step, part))

    model, optimizer = build()
    history = []
    for step in range(STEPS):
        if step == RESUME_AT:
            model, optimizer = resumed(build, model, optimizer)
        if how == "closure":
            optimizer.step(functools.partial(passes, step))
        else:
            passes(step)
            if how == "unscale":
                optimizer.unscale_()
                optimizer.clip_grad_norm_(0.3)
            optimizer.step()
        history.append(observe(model, optimizer, optimizer.loss_scale))
    return history


def apex_run(level, how, make=sgd):
    def build():
        model = Affine()
        return amp.initialize(model, make(model.parameters()), opt_level=level, verbosity=0)

    def passes(step):
        optimizer.zero_grad()
        for part in range(2):
            delay = how == "delayed" and part == 0
            with amp.scale_loss(loss_of(model, step, part), optimizer, delay_unscale=delay) as scaled:
                scaled.backward()

    model, optimizer = build()
    history = []
    for step in range(STEPS):
        if step == RESUME_AT:
            model, optimizer = resumed(build, model, optimizer)
        if how == "closure":
            optimizer.step(functools.partial(passes, step))
        else:
            passes(step)
            optimizer.step()
        history.append(observe(model, optimizer, amp.state_dict()["loss_scaler0"]["loss_scale"]))
    return history


def cases():
    """Each run, by name."""
    found = {}
    for weights, fused in itertools.product(["float32", "float16", "bfloat16"], [False, True]):
        for scaled, how in [(True, "plain"), (True, "unscale"), (False, "closure")]:
            name = f"{weights}, {how}{', fused' * fused}"
            found[name] = functools.partial(native_run, weights, scaled, fused, how)
    for level, how in itertools.product(["O0", "O1", "O2", "O3"], ["plain", "delayed", "closure"]):
        found[f"{level}, {how}"] = functools.partial(apex_run, level, how)
    return found


def train(model, optimizer, steps):
    for step in steps:
        optimizer.backward(loss_of(model[0], step, 0))
        optimizer.step()
        optimizer.zero_grad()
    return observe(model[0], optimizer, optimizer.loss_scale)


def record():
    model = nn.ModuleList([Affine().half(), nn.BatchNorm1d(2)])
    pk.mark_experts(model[0])
    scaler = pk.LossScaler(1000, growth_interval=2)
    optimizer = pk.AmpOptimizer(sgd(model[0].parameters()), model, loss_scale=scaler, max_grad_norm=0.4)
    train(model, optimizer, range(OVERFLOW_AT + 1))
    torch.save({"model": model, "optimizer": optimizer}, PICKLE)
    runs = {name: run() for name, run in cases().items()}
    runs["after the pickle"] = train(model, optimizer, range(OVERFLOW_AT + 1, STEPS))
    lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    RUNS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.optim import pinned  # Under this name the pickle can find `Affine` again.

    pinned.record()
