"""Seeded sequences of right and wrong calls. Each step must be float64's, or be refused for a cause.

Gradients are multiples of 1/8, and so are the results of the edits, so half precision holds them exactly.
"""

import contextlib
import math
import random

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from precision_kit import amp
from precision_kit._tensors import local_shard

EDITS = [
    lambda grads: torch._foreach_clamp_max_(grads, 0.25),
    lambda grads: torch._foreach_neg_(grads),
    lambda grads: [grad.clamp_(min=-0.125) for grad in grads],
]


class Momentum(torch.optim.SGD):
    def step(self, metric=None):
        super().step()

    def through_torch(self):
        super().step()

    @torch.no_grad()
    def by_hand(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                buffer = self.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
                param.sub_(buffer.mul_(0.5).add_(param.grad), alpha=self.param_groups[0]["lr"])


class Weights(nn.Module):
    def __init__(self, dtypes, device):
        super().__init__()
        self.weights = nn.ParameterList(
            [torch.full((2,), 0.5, dtype=dtype, device=device) for dtype in dtypes]
        )

    def forward(self, gradients, how=None):
        def add(x, index):
            return x + self.weights[index].double().sum() * gradients[index]

        x = torch.zeros((), dtype=torch.float64, device=self.weights[0].device, requires_grad=True) * 1
        if how == "failing":
            x.register_hook(lambda _: 1 / 0)
        for index in range(len(gradients)):
            x = checkpoint(add, x, index, use_reentrant=True) if how == "nested" else add(x, index)
        return x


def _gradients(params):
    return [param.grad for param in params if param.grad is not None]


class Sequence:
    """`risky` says whether a call since the last `zero_grad` was one that may be refused."""

    def __init__(self, seed, layout, interface, device):
        rng = self.rng = random.Random(f"{seed} {layout} {interface}")
        self.layout, self.native = layout, interface == "native"
        dtypes = rng.choices([torch.float32, torch.float16, torch.bfloat16], k=3)
        dtypes = [torch.float32] * 3 if not self.native else dtypes[:1] * 3 if layout == "fsdp" else dtypes
        self.model = self.parallel = Weights(dtypes, device)
        self.exact = Weights([torch.float64] * 3, device)
        if layout == "fsdp":
            fully_shard(self.model, mesh=init_device_mesh(device.type, (pk.get_world_size(),)))
        elif layout:
            self.parallel = nn.parallel.DistributedDataParallel(
                self.model, gradient_as_bucket_view=layout == "views"
            )
        self.inner, self.reference = (Momentum(m.parameters(), 2**-4, 0.5) for m in (self.model, self.exact))
        self.scaling, self.risky = rng.random() < 0.6, False
        if self.native:
            scale = pk.LossScaler(16, growth_interval=2, min_scale=2, max_scale=64) if self.scaling else 1
            self.optimizer = pk.AmpOptimizer(self.inner, self.model, loss_scale=scale)
        else:
            options = {"opt_level": rng.choice(["O0", "O1", "O2"]), "max_loss_scale": 64, "verbosity": 0}
            self.optimizer = amp.initialize(self.model, self.inner, loss_scale="dynamic", **options)[1]

    def backward(self, kinds=("ours", "scaled", "nested", "plain", "failing")):
        how = self.rng.choices(kinds, [4, 4, 3, 1, 0 if self.layout else 1][: len(kinds)])[0]
        gradients = [self.rng.randint(-4, 4) / 8 for _ in range(3)]
        spread = (2 * pk.get_rank() + 1 - pk.get_world_size()) / 8
        loss = self.parallel([gradient + spread for gradient in gradients], how)
        self.risky |= how == "failing" or (how == "plain" and (self.scaling or not self.native))
        with contextlib.suppress(ZeroDivisionError):
            self.run_pass(loss, how)
            self.exact(gradients).backward()

    def run_pass(self, loss, how):
        if how == "plain" or (how == "nested" and self.native and not self.scaling):
            loss.backward()
        elif self.native:
            self.optimizer.scale(loss).backward() if how == "scaled" else self.optimizer.backward(loss)
        else:
            with amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()

    def edit(self):
        edit, side = self.rng.choice(EDITS), self.rng.choice(["masters", "weights", "careless", "accepted"])
        side = "careless" if side == "accepted" and self.risky else side  # It would accept that one too.
        if not self.native:
            self.risky |= side == "careless"
            side = side if side == "careless" else "masters"
        elif side == "accepted":
            edit = EDITS[1]
            self.risky = True  # After unscale_, a half weight's gradient no longer counts.
        elif side == "careless":
            self.risky = True
        else:
            self.optimizer.unscale_(weights=side == "weights")
        if grads := _gradients(
            self.inner.param_groups[0]["params"] if side == "masters" else self.model.parameters()
        ):
            edit(grads)
            edit(_gradients(self.exact.parameters()))
        if side == "accepted":
            self.optimizer.accept_gradient_edits()

    def step(self):
        if overflows := self.rng.random() < 0.15:
            self.run_pass(self.parallel([math.inf if pk.get_rank() == 0 else 0, 0, 0]), "ours")
        name, args = self.rng.choice([("step", ()), ("step", (0.5,)), ("through_torch", ()), ("by_hand", ())])
        step = getattr(self.rng.choice([self.inner, self.optimizer]), name)
        if name == "step" and self.rng.random() < 0.3:
            with self.inner.register_step_pre_hook(lambda *_: 1 / 0), contextlib.suppress(ZeroDivisionError):
                step(*args)  # If it is skipped, it never gets to the hook.
                return
        step(*args)
        if not overflows:
            self.reference.step()

    def take_step(self):
        """Returns whether it was not refused."""
        try:
            self.backward(("ours", "scaled", "nested"))
            for _ in range(self.rng.randint(0, 4)):
                self.backward() if self.rng.random() < 0.6 else self.edit()
            self.step()
        except RuntimeError as error:
            if not self.risky or not any(
                word in str(error) for word in ("zero_grad", "unscale_", "master_params")
            ):
                raise
            if self.layout == "fsdp":  # A forward pass leaves the whole weights in the model.
                self.model.reshard()
            return False
        finally:
            self.rng.choice([self.model, self.optimizer]).zero_grad(set_to_none=self.rng.random() < 0.5)
            self.reference.zero_grad()
            self.risky = False
        return True


def random_calls_of_any_kind(seed, layout=None, interface="native", device=None):
    """Returns how many of its steps were not refused."""
    run, taken = Sequence(seed, layout, interface, device or torch.device("cpu")), 0
    for step in range(8):
        taken += run.take_step()
        rows = zip(
            run.inner.param_groups[0]["params"], run.model.parameters(), run.exact.parameters(), strict=True
        )
        for ours, weight, theirs in rows:
            assert local_shard(ours)[0].item() == pytest.approx(theirs[0].item(), abs=2e-6), (
                seed,
                layout,
                step,
            )
            assert torch.equal(local_shard(weight), local_shard(ours).to(weight.dtype))
    return taken
