"""Whatever moves the weights gets the same check, skip, scale update and report, or is refused by name."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

import precision_kit as pk
from precision_kit import amp

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


class Run:
    """One weight of 1 under either interface, with a dynamic scale that starts from 8."""

    def __init__(self, interface, dtype, make, **options):
        self.model = nn.ParameterDict({"w": torch.ones(1)})
        self.native = interface == "native"
        if self.native:
            self.inner = make(self.model.to(dtype).parameters())
            self.optimizer = pk.AmpOptimizer(self.inner, self.model, loss_scale=pk.LossScaler(8), **options)
        else:
            level = "O1" if dtype == torch.float32 else "O2"
            self.inner = self.optimizer = make(self.model.parameters())
            amp.initialize(self.model, self.inner, opt_level=level, max_loss_scale=8, verbosity=0)

    def backward(self, gradient):
        loss = self.model.w.float().sum() * gradient
        if self.native:
            self.optimizer.backward(loss)
        else:
            with amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()

    @property
    def weight(self):
        return self.model.w.item()

    @property
    def scale(self):
        return self.optimizer.loss_scale if self.native else amp.state_dict()["loss_scaler0"]["loss_scale"]


@pytest.fixture(params=[(i, d) for i in ("native", "apex") for d in (torch.float32, torch.float16)], ids=str)
def start(request):
    yield lambda make, **options: Run(*request.param, make, **options)
    amp._amp_state.__init__()


class Versatile(SGD):
    def __init__(self, params):
        super().__init__(params, lr=1.0, momentum=0.5)

    def step(self, metric=None, *, factor=1):
        super().step()
        return metric

    def through_torch(self):
        super().step()

    def by_hand(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                momentum = state["momentum_buffer"] = state.get("momentum_buffer", 0) * 0.5 + param.grad
                param.data.sub_(group["lr"] * momentum)

    def largest_gradient(self):
        return self.param_groups[0]["params"][0].grad.max().item()


WAYS = {
    "argument": lambda run: run.inner.step(0.5),
    "keyword": lambda run: run.optimizer.step(factor=2),
    "method": lambda run: run.optimizer.through_torch(),
    "by hand": lambda run: run.inner.by_hand(),
    "step": lambda run: run.optimizer.step(),
}


@pytest.mark.parametrize("first", WAYS)
@pytest.mark.parametrize("second", WAYS)
def test_each_way_skips_an_overflow_and_lowers_the_scale(start, first, second):
    run = start(Versatile)
    for way, gradient, weight in [(first, 1.0, 0), (second, math.inf, 0), (first, 1.0, -1.5)]:
        run.backward(gradient)
        assert run.optimizer.largest_gradient() == gradient
        WAYS[way](run)
        run.optimizer.zero_grad()
        assert run.weight == weight
        assert not run.native or run.optimizer.step_was_skipped == (gradient == math.inf)
    assert run.scale == 4 and (not run.native or run.optimizer.overflow_report().parameters == ["w"])


@pytest.mark.parametrize("way", WAYS)
def test_each_way_clips(way):
    run = Run("native", torch.float16, Versatile, max_grad_norm=0.5)
    run.backward(2.0)
    run.optimizer.largest_gradient()
    run.backward(2.0)
    WAYS[way](run)
    assert run.weight == 0.5 and run.optimizer.grad_norm.item() == pytest.approx(4)


def test_a_step_returns_what_the_optimizer_does(start):
    run = start(Versatile)
    run.backward(1.0)
    assert run.optimizer.step(0.5) == 0.5


class Sharpness(Optimizer):
    """Climbs by 0.25 in the gradient's direction, and then steps from where it came from."""

    def __init__(self, params):
        super().__init__(params, {})
        self.base = SGD(self.param_groups, 1.0, momentum=0.5)

    @torch.no_grad()
    def first_step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["origin"] = param.clone()
            param.add_(0.25 * param.grad / param.grad.norm())
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in self.param_groups[0]["params"]:
            param.data = self.state[param]["origin"]
        self.base.step()
        self.zero_grad()

    def step(self):
        self.second_step()


@pytest.mark.parametrize("second", ["second_step", "step"])
@pytest.mark.parametrize("overflow", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_step_in_two_parts_is_taken_or_skipped_whole(start, overflow, second):
    run, expected = start(Sharpness), [0.0, -1.5]
    weight = 1.0
    for step in range(3):
        run.backward(math.inf if (step, 0) == overflow else 2.0)
        run.optimizer.first_step()
        assert run.weight == weight + (0 if (step, 0) == overflow else 0.25)
        run.backward(math.inf if (step, 1) == overflow else 1.0)
        getattr(run.optimizer, second)()
        run.optimizer.zero_grad()
        weight = weight if step == overflow[0] else expected.pop(0)
        assert run.weight == weight
    assert run.scale == 4


def test_a_nested_optimizers_step_is_checked_too(start):
    run = start(Sharpness)
    for gradient in (math.inf, 1.0):
        run.backward(gradient)
        run.inner.base.step()
        run.optimizer.zero_grad()
    assert run.weight == 0


def test_a_method_cannot_step_one_of_several_optimizers():
    first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = pk.AmpOptimizer([Versatile([first]), SGD([second], 1.0)], loss_scale=8)
    optimizer.backward(first + second)
    with pytest.raises(RuntimeError, match=r"by_hand\(\) moves the weights of one of several"):
        optimizer.by_hand()
    optimizer.step()
    assert (first.item(), second.item()) == (0, 0)


def test_a_method_with_a_closure_is_a_step_with_a_closure():
    class Twice(SGD):
        def twice(self, closure):
            for _ in range(2):
                closure()
                self.step()

    def closure():
        model.zero_grad()
        optimizer.backward(model.w.float().sum() * gradients.pop(0))

    model, gradients = nn.ParameterDict({"w": torch.ones(1).bfloat16()}), [1, math.inf, 1, 2]
    optimizer = pk.AmpOptimizer(Twice(model.parameters(), 1.0))
    for expected in (1, -2):
        optimizer.twice(closure)
        assert model.w.item() == expected
    optimizer.scaler = pk.LossScaler()
    with pytest.raises(ValueError, match="closure"):
        optimizer.twice(closure)


@pytest.mark.parametrize("holds", ["inner", "optimizer"])
def test_a_container_may_call_the_wrapped_optimizer(start, holds):
    class Container(Optimizer):
        def __init__(self, parts):
            super().__init__(run.model.parameters(), {})
            self.parts = parts

        def step(self):
            for part in self.parts:
                part.step()

    run = start(Versatile)
    for gradient in (math.inf, 1.0):
        run.backward(gradient)
        Container([getattr(run, holds)]).step()
        run.model.zero_grad()
    assert (run.weight, run.scale) == (0, 4)


@pytest.mark.parametrize("who", ["step", "method", "another optimizer"])
def test_a_step_inside_backward_is_refused(start, who):
    run = start(Versatile)
    call = {"step": run.inner.step, "method": run.inner.by_hand}.get(who) or SGD([run.model.w], 1.0).step
    run.model.w.register_post_accumulate_grad_hook(lambda _: call())
    with pytest.raises(RuntimeError, match=r"during (a|the) backward pass"):
        run.backward(1.0)
    assert run.weight == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [SGD, AdamW])
@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_step_that_failed_is_taken_once_or_refused(start, kind, fused, when):
    def fail(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    runs = [start(lambda params: kind(params, 0.125, fused=fused)) for _ in range(2)]
    for _ in ("without state", "with state"):
        hook = getattr(runs[0].inner, f"register_step_{when}_hook")(fail)
        for run in runs:
            run.backward(2.0)
        with pytest.raises(torch.OutOfMemoryError):
            runs[0].optimizer.step()
        if when == "pre":
            runs[0].optimizer.step()
        else:
            with pytest.raises(RuntimeError, match="a part of the update twice"):
                runs[0].optimizer.step()
        runs[1].optimizer.step()
        assert runs[0].weight == runs[1].weight < 1
        for run in runs:
            run.model.zero_grad()


def test_state_that_a_failed_step_had_begun_to_make_is_dropped(start):
    class Hungry(AdamW):
        hungry = True

        def step(self):
            if self.hungry:
                self.hungry = False
                self.state[self.param_groups[0]["params"][0]]["step"] = torch.zeros(())
                raise torch.OutOfMemoryError
            super().step()

    run = start(lambda params: Hungry(params, 0.25, weight_decay=0))
    run.backward(2.0)
    with pytest.raises(torch.OutOfMemoryError):
        run.optimizer.step()
    run.optimizer.step()
    assert run.weight == pytest.approx(0.75)


@pytest.mark.parametrize("how", ["backward", "scale", "plain"])
def test_a_pass_that_failed_midway_is_never_stepped_on(how):
    early, late = (nn.Parameter(torch.ones(1).bfloat16()) for _ in range(2))
    optimizer = pk.AmpOptimizer(SGD([early, late], 1.0), loss_scale=1 if how == "plain" else 8)
    (doomed := late.float()).register_hook(lambda _: 1 / 0)
    loss = doomed + early.float()
    with pytest.raises(ZeroDivisionError):
        optimizer.backward(loss) if how == "backward" else (
            optimizer.scale(loss) if how == "scale" else loss
        ).backward()
    with pytest.raises(RuntimeError, match="earlier backward pass raised"):
        optimizer.step()
    early.grad = None
    optimizer.backward(early + late)
    optimizer.step()
    assert (early.item(), late.item()) == (0, 0)


def test_a_closure_is_refused_when_its_pass_runs_in_another_thread_as_on_cuda():
    class Evaluating(torch.optim.SGD):
        def evaluate_and_move(self, evaluate):
            evaluate()
            self.step()

    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = pk.AmpOptimizer(Evaluating([weight], lr=1.0), loss_scale=128)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="closure"):
        optimizer.evaluate_and_move(lambda: pool.submit(optimizer.scale(weight.sum()).backward).result())
    assert weight.tolist() == [1, 1]
