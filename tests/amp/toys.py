"""Small models and loops for the amp tests."""

import torch
from torch import nn

from precision_kit import amp

LEVELS = ["O0", "O1", "O2", "O3"]


def network(device="cpu", seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(device)


def batch(step, device="cpu"):
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(step)).to(device)


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps, factor=0.05, **options):
    device = next(model.parameters()).device
    for step in steps:
        optimizer.zero_grad()
        backward((model(batch(step, device)) - 1).pow(2).mean() * factor, optimizer, **options)
        optimizer.step()


class Weight(nn.Module):
    """One weight of 1, whose gradient is the input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, gradient):
        return (self.weight * (4 * gradient)).float().sum() / 4  # fp16 cannot hold the first scale itself.


def one_weight(level, device="cpu", **options):
    """With SGD at rate 1, so that a step subtracts the true gradient."""
    model = Weight().to(device)
    return amp.initialize(model, torch.optim.SGD(model.parameters(), 1.0), opt_level=level, **options)


def masters(optimizer):
    return torch.cat([param.detach().reshape(-1).double().cpu() for param in amp.master_params(optimizer)])


def scale(index=0):
    return amp.state_dict()[f"loss_scaler{index}"]["loss_scale"]
