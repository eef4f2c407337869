"""Seeded random sequences of calls to either interface, against plain torch in float64."""

import concurrent.futures
import copy
import functools
import math
import random

import pytest
import torch
from torch import nn, optim

import precision_kit as pk
from precision_kit import amp
from tests.optim.sequences import random_calls_of_any_kind

pytestmark = pytest.mark.filterwarnings("error")

OPTIMIZERS = [
    (functools.partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01), False),
    (functools.partial(optim.SGD, lr=0.05), True),
    (functools.partial(optim.AdamW, lr=0.01, eps=1e-3), True),
    (functools.partial(optim.Adam, lr=0.01, eps=1e-3, amsgrad=True), False),
    (functools.partial(optim.Adagrad, lr=0.05, eps=1e-3), False),
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
COUNT = 3


class Linear(nn.Module):
    """Its gradients are its arguments. They are multiples of 1/8, so half precision holds their sums."""

    def __init__(self, dtypes):
        super().__init__()
        self.weights = nn.ParameterList([torch.tensor([0.5, -0.25], dtype=dtype) for dtype in dtypes])

    def forward(self, gradients):
        terms = [self.weights[index].double() * torch.tensor(value) for index, value in gradients.items()]
        return torch.stack(terms).sum()


class Native:
    def __init__(self, rng):
        self.make, self.fused = rng.choice(OPTIMIZERS)
        self.dtypes, self.dynamic = rng.choices(DTYPES, k=COUNT), rng.random() < 0.7
        self.build()

    def build(self):
        self.model = Linear(self.dtypes)
        scale = pk.LossScaler(16, growth_interval=2, min_scale=1, max_scale=256) if self.dynamic else 1
        inner = self.make(self.model.parameters(), fused=self.fused)
        self.optimizer = pk.AmpOptimizer(inner, self.model, loss_scale=scale)

    def backward(self, gradients, last):
        self.optimizer.backward(self.model(gradients))

    def true_gradients(self):
        self.optimizer.unscale_()

    def clip(self, limit):
        return self.optimizer.clip_grad_norm_(limit)


class Apex:
    def __init__(self, rng):
        self.make, self.fused = rng.choice(OPTIMIZERS)
        self.level, self.rng = rng.choice(["O0", "O1", "O2", "O2"]), rng
        self.build()

    def build(self):
        model = Linear([torch.float32] * COUNT)
        options = {"loss_scale": "dynamic", "max_loss_scale": 256, "num_losses": 2, "verbosity": 0}
        inner = self.make(model.parameters(), fused=self.fused)
        self.model, self.optimizer = amp.initialize(model, inner, opt_level=self.level, **options)

    def backward(self, gradients, last):
        options = {"loss_id": self.rng.randrange(2), "delay_unscale": not last and self.rng.random() < 0.6}
        with amp.scale_loss(self.model(gradients), self.optimizer, **options) as scaled:
            scaled.backward()

    def true_gradients(self):
        pass

    def clip(self, limit):
        return pk.clip_grad_norm_(amp.master_params(self.optimizer), limit)


def some_gradients(rng, overflow):
    used = rng.sample(range(COUNT), rng.randint(1, COUNT))
    gradients = {index: [rng.randint(-4, 4) / 8, rng.randint(1, 4) / 8] for index in used}
    if overflow:
        gradients[used[0]][0] = rng.choice([math.inf, math.nan])
    return gradients


def held(run):
    return run.optimizer.param_groups[0]["params"]


@pytest.mark.parametrize("interface", [Native, Apex])
@pytest.mark.parametrize("seed", range(25))
def test_against_float64(interface, seed):
    rng = random.Random(seed)
    run, exact = interface(rng), Linear([torch.float64] * COUNT)
    reference = run.make(exact.parameters())
    for _ in range(8):
        if rng.random() < 0.2:  # A batch that is thrown away.
            run.backward(some_gradients(rng, False), last=rng.random() < 0.5)
            rng.choice([run.model, run.optimizer]).zero_grad()
        passes, overflow = rng.randint(1, 4), rng.random() < 0.15
        for number in range(1, passes + 1):
            gradients, look = some_gradients(rng, overflow and number == 1), rng.random() < 0.3
            run.backward(gradients, last=look or number == passes)
            exact(gradients).backward()
            if look and not overflow:
                run.true_gradients()
                for ours, theirs in zip(held(run), exact.parameters(), strict=True):
                    if theirs.grad is not None:
                        assert ours.grad.mul_(0.5).tolist() == theirs.grad.mul_(0.5).tolist()
        if rng.random() < 0.4 and not overflow:
            expected = nn.utils.clip_grad_norm_(exact.parameters(), 0.5)
            assert run.clip(0.5).item() == pytest.approx(expected.item(), rel=1e-6)
        run.optimizer.step()
        if not overflow:
            reference.step()
        rng.choice([run.model, run.optimizer]).zero_grad()
        reference.zero_grad()
        for ours, weight, theirs in zip(held(run), run.model.parameters(), exact.parameters(), strict=True):
            assert ours.tolist() == pytest.approx(theirs.tolist(), abs=2e-6)
            assert torch.equal(weight, ours.to(weight.dtype))
        if rng.random() < 0.2:
            states = copy.deepcopy({name: getattr(run, name).state_dict() for name in ("model", "optimizer")})
            run.build()
            for name in rng.sample(list(states), 2):
                getattr(run, name).load_state_dict(states[name])
    amp._amp_state.__init__()


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["native", "apex"])
def test_any_call_gives_the_right_update_or_an_error(interface):
    steps = [random_calls_of_any_kind(seed, interface=interface) for seed in range(60)]
    amp._amp_state.__init__()
    assert sum(steps) > 200


@pytest.mark.slow
def test_runs_in_threads_do_not_meet():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(random_calls_of_any_kind, range(100, 124))) > 80
