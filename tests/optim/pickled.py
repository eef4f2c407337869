"""Whole pickles of optimizers and initialized models. tests/data/step-0.1.0.md says who wrote them."""

import copy

import torch
from torch import nn

import precision_kit as pk
from precision_kit import amp
from precision_kit.compat import fp16_optimizer, fused_fp16_optimizer
from tests.optim.pinned import DATA, Affine, loss_of, sgd

FILE = DATA / "step-f53458d-pickles.pt"


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for part in range(2):
            optimizer.backward(loss_of(model, step, part))
        optimizer.step()
    return [param.tolist() for group in optimizer.param_groups for param in group["params"]]


def record():
    wrappers = {
        "one": lambda model: pk.AmpOptimizer(sgd(model.parameters()), model, loss_scale=pk.LossScaler(64)),
        "several": lambda model: pk.AmpOptimizer([sgd([model.weight]), sgd([model.bias])], loss_scale=64),
        "fp16_utils": lambda model: fp16_optimizer.FP16_Optimizer(sgd(model.parameters()), 64),
        "optimizers": lambda model: fused_fp16_optimizer.FP16_Optimizer(sgd(model.parameters()), 64),
    }
    models = {name: Affine().half() for name in wrappers}
    runs = {name: (model, wrappers[name](model)) for name, model in models.items()}
    for run in runs.values():
        train(*run, range(2))
    at_o2 = amp.initialize(nn.Linear(2, 1), opt_level="O2")
    later = {name: train(*run, range(3, 6)) for name, run in copy.deepcopy(runs).items()}
    torch.save({"runs": runs, "at_o2": at_o2, "later": later}, FILE)


if __name__ == "__main__":
    record()
