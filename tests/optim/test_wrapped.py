"""Code that holds the model's Parameters, or calls the wrapped optimizer directly."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

import precision_kit as pk
from precision_kit import amp
from tests.optim.toys import assert_identical, backward, ones

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


@pytest.fixture(params=["native", "apex"])
def wrap(request):
    """`wrap(model, make)` gives an fp32 model half weights. It returns the optimizer and its backward."""

    def native(model, make):
        optimizer = pk.AmpOptimizer(make(model.half()), model, loss_scale=8)
        return optimizer, optimizer.backward

    def apex(model, make):
        _, optimizer = amp.initialize(model, make(model), opt_level="O2", loss_scale=8)

        def run(loss):
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()

        return optimizer, run

    yield native if request.param == "native" else apex
    amp._amp_state.__init__()


def pair():
    return nn.ParameterDict({"a": torch.ones(2), "b": torch.ones(2)})


def total(model):
    return sum(param.float().sum() for param in model.parameters())


def test_state_is_found_by_weight(wrap):
    model = pair()
    optimizer, run = wrap(model, lambda model: AdamW(model.parameters()))
    assert model.a not in optimizer.state
    run(total(model))
    optimizer.step()
    for _ in ("as built", "after a load"):
        assert model.a in optimizer.state and optimizer.state.get(model.a) is optimizer.state[model.a]
        optimizer.state[model.a]["exp_avg"].fill_(5)
        assert optimizer.state_dict()["state"][0]["exp_avg"].tolist() == [5, 5]
        optimizer.state[model.b] = optimizer.state.pop(model.b)
        assert len(optimizer.state) == 2
        optimizer.load_state_dict(optimizer.state_dict())
    del optimizer.state[model.a]
    assert list(optimizer.state_dict()["state"]) == [1]


class Averaging(SGD):
    """Like a schedule-free optimizer, it moves the parameters outside `step`."""

    @torch.no_grad()
    def eval(self):
        self.shift(1.0)
        return "evaluating"

    def shift(self, amount):
        for param in self.param_groups[0]["params"]:
            param.add_(amount)


def test_the_weights_follow_the_wrapped_optimizers_methods(wrap):
    model = pair()
    optimizer, run = wrap(model, lambda model: Averaging(model.parameters(), 1.0))
    model.b.data.fill_(5)
    assert optimizer.eval() == getattr(optimizer, "optimizer", optimizer).eval() == "evaluating"
    assert (model.a[0], model.b[0]) == (3, 7) and not hasattr(optimizer, "train")
    run(total(model))
    optimizer.step()
    assert (model.a[0], model.b[0]) == (2, 6)


class Parent(Optimizer):
    def __init__(self, model, share):
        self.parts = {"all": [SGD([model.a], 0.25), SGD([model.b], 0.5)]}
        groups = [group for part in self.parts["all"] for group in part.param_groups]
        super().__init__(groups if share else model.parameters(), {})

    def step(self, closure=None):
        for part in self.parts["all"]:
            part.step()


def test_nested_optimizers_work_if_they_share_their_groups_and_else_are_refused(wrap):
    model = pair()
    optimizer, run = wrap(model, lambda model: Parent(model, share=True))
    run(total(model))
    optimizer.step()
    assert (model.a[0], model.b[0]) == (0.75, 0.5)
    with pytest.raises(ValueError, match="Parent updates its parameters through another"):
        wrap(pair(), lambda model: Parent(model, share=False))


@pytest.mark.parametrize("key", [lambda param: param, id], ids=["by parameter", "by id"])
def test_settings_that_an_optimizer_keeps_for_each_parameter(wrap, key):
    class Rated(SGD):
        def __init__(self, model):
            super().__init__(model.parameters())
            self.rates = {key(model.b): 0.5}

        @torch.no_grad()
        def step(self):
            for param in self.param_groups[0]["params"]:
                param -= self.rates.get(key(param), 0.25) * param.grad

    model = pair()
    optimizer, run = wrap(model, Rated)
    run(total(model))
    optimizer.step()
    assert (model.a[0], model.b[0]) == (0.75, 0.5)


@pytest.mark.parametrize("how", ["module", "parameter"])
def test_bitsandbytes_overrides_reach_the_masters(how):
    bnb = pytest.importorskip("bitsandbytes")
    manager = bnb.optim.GlobalOptimManager.get_instance()
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)).half()
    optimizer = pk.AmpOptimizer(bnb.optim.AdamW8bit(model.parameters()), loss_scale=8)
    if how == "module":
        manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    else:
        manager.override_config(model[0].weight, "optim_bits", 32)
    optimizer.backward(total(model))
    optimizer.step()
    manager.initialize()
    assert [optimizer.state[layer.weight]["state1"].dtype for layer in model] == [torch.float32, torch.uint8]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.b, "data", torch.ones(3).half()), r"b is now .* shape \(3,\)"),
        (lambda model: model.double(), "a is now torch.float64"),
        (lambda model: setattr(model.b, "data", model.a.data), "a and b are two Parameters that share"),
    ],
)
def test_a_weight_that_its_master_cannot_follow_is_refused_by_name(wrap, change, message):
    model = pair()
    optimizer, run = wrap(model, lambda model: SGD(model.parameters(), 1.0))
    change(model)
    with pytest.raises(ValueError, match=message):
        run(total(model))
    assert model.a.grad is None and optimizer.param_groups[0]["params"][0].tolist() == [1, 1]


def test_overlapping_weights_are_refused_before_any_master_is_made():
    flat = torch.ones(6).half()
    inner = SGD([nn.Parameter(flat[:2]), nn.Parameter(flat[2:5]), nn.Parameter(flat[4:])])
    with pytest.raises(ValueError, match=r"\[0\]\[1\] and param_groups\[0\]\[2\]"):
        pk.AmpOptimizer(inner)
    assert all(param.dtype == torch.float16 for param in inner.param_groups[0]["params"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_that_is_cast_later_trains_on(dtype):
    model, optimizer = ones("cpu", torch.float16)
    model.to(dtype)
    for _ in range(3):
        backward(model, optimizer, 0.25)
    optimizer.step()
    assert (model.w.item(), model.w.dtype) == (0.25, dtype)


@pytest.mark.parametrize("route", ["state_dict", "checkpoint"])
@pytest.mark.parametrize("kind", [AdamW, SGD])
def test_a_layer_that_was_unfrozen_later_resumes(wrap, route, kind, tmp_path):
    def build():
        model = pair()
        model.a.requires_grad_(False)
        return model, *wrap(model, lambda model: kind(model.parameters(), 1e-4))

    def train(model, optimizer, run):
        model.a.requires_grad_(True)
        for _ in range(3):
            run(total(model) * 1e-3)
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy(
            [optimizer.param_groups[0]["params"][0].detach(), optimizer.state_dict()["state"]]
        )

    unbroken, resumed = build(), build()
    train(*unbroken)
    if route == "checkpoint":
        pk.save_checkpoint(tmp_path / "run.pt", model=unbroken[0], optimizer=unbroken[1])
        pk.load_checkpoint(tmp_path / "run.pt", model=resumed[0], optimizer=resumed[1])
    else:
        for old, new in zip(unbroken[:2], resumed, strict=False):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert_identical(train(*resumed), train(*unbroken))


def test_master_is_up_to_date_and_is_the_parameter_where_there_is_none():
    model, optimizer = ones("cpu", torch.float16, lr=1e-4)
    backward(model, optimizer, 1.0)
    optimizer.step()
    assert optimizer.master(model.w).item() == pytest.approx(0.9999, abs=1e-7)
    model.load_state_dict({"w": torch.tensor([3.0])})
    assert optimizer.master(model.w).item() == 3
    model, optimizer = ones("cpu")
    assert optimizer.master(model.w) is model.w
    with pytest.raises(TypeError, match="one parameter"):
        optimizer.master(model)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("unscale", [False, True])
def test_the_wrapped_optimizers_step_is_the_wrappers(device, weights, unscale):
    model, optimizer = ones(device, weights, max_grad_norm=0.5)
    for gradient in (torch.inf, 4.0):
        backward(model, optimizer, gradient)
        if unscale:
            optimizer.unscale_()
        optimizer.optimizer.step()
        optimizer.optimizer.zero_grad()
    assert model.w.item() == pytest.approx(0.5) and optimizer.loss_scale == 512


def test_the_wrapped_optimizer_alone_stays_plain_without_masters():
    model, optimizer = ones("cpu")
    model.w.sum().backward()
    optimizer.optimizer.step()
    assert model.w.item() == 0


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_wrapped_optimizers_zero_grad_drops_a_batch_and_its_clip(device, weights, set_to_none):
    model, optimizer = ones(device, weights, fused=True)
    backward(model, optimizer, 7.0)
    optimizer.clip_grad_norm_(0.01)
    optimizer.optimizer.zero_grad(set_to_none=set_to_none)
    backward(model, optimizer, 2.0)
    optimizer.step()
    assert model.w.item() == -1


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_a_step_inside_another_method_gets_true_and_clipped_gradients(weights):
    class TwoPhase(SGD):
        def second_step(self):
            self.step()

    model = nn.ParameterDict({"w": torch.ones(1, dtype=weights)})
    optimizer = pk.AmpOptimizer(TwoPhase(model.parameters(), 1.0), loss_scale=8, max_grad_norm=0.5)
    backward(model, optimizer, 4.0)
    optimizer.second_step()
    assert model.w.item() == pytest.approx(0.5)


@pytest.mark.parametrize("in_model", [True, False])
def test_a_second_optimizer_never_steps_on_scaled_gradients(wrap, in_model):
    model = pair()
    optimizer, run = wrap(model, lambda model: SGD([model.a], 1.0))
    weight = model.b if in_model else nn.Parameter(torch.ones(1))
    second = SGD([weight], 1.0)
    run(total(model) + weight.sum())
    for _ in ("as they are", "after a clip"):
        with pytest.raises(RuntimeError, match=r"AmpOptimizer\(\[first, second\]"):
            second.step()
        nn.utils.clip_grad_norm_(weight, 1.0)
    assert weight[0] == 1
    optimizer.step()
    for set_to_none in (True, False):  # As in a GAN, which throws those gradients away.
        run(total(model) + weight.sum())
        second.zero_grad(set_to_none)
        weight.sum().backward()
        second.step()
    assert weight[0] == -1


def test_an_unscaled_optimizer_refuses_anothers_scaled_gradients():
    (a, first), (b, second) = ones("cpu"), ones("cpu", torch.bfloat16, loss_scale=1)
    first.backward(a.w + b.w)
    second.zero_grad()
    backward(b, second, 1.0)
    second.step()
    first.backward(a.w + b.w)
    with pytest.raises(RuntimeError, match="another AmpOptimizer"):
        second.step()
    assert b.w.item() == 0


@pytest.mark.parametrize("plain_backward", [False, True])
def test_a_clip_through_param_groups_works_without_loss_scaling(device, plain_backward):
    model, optimizer = ones(device, torch.bfloat16, loss_scale=1)
    params = list(optimizer.param_groups[0]["params"])
    for expected in (0.5, 0):
        for _ in range(2):
            (model.w * 2).sum().backward() if plain_backward else backward(model, optimizer, 2.0)
        assert nn.utils.clip_grad_norm_(params, 0.5).item() == 4
        optimizer.step()
        assert model.w.item() == pytest.approx(expected, abs=1e-6)


def test_saving_and_copying_between_backward_and_step():
    model, optimizer = ones("cpu", torch.float16)
    backward(model, optimizer, 1.0)
    torch.save([optimizer.state_dict(), model.w.grad, optimizer.master(model.w) * 1], file := io.BytesIO())
    file.seek(0)
    assert torch.load(file, weights_only=True)[1].item() == 1024
    assert type(copy.deepcopy(optimizer).param_groups[0]["params"][0]) is torch.Tensor
    optimizer.step()
    assert model.w.item() == 0 and type(optimizer.master(model.w)) is torch.Tensor


def test_deleting_the_optimizer_frees_its_masters_at_once():
    ones("cpu")  # torch's first optimizer imports the compiler, which keeps the frames of that call.
    gc.disable()
    try:
        model, optimizer = ones("cpu", torch.bfloat16, loss_scale=1)
        backward(model, optimizer, 1.0)
        master = weakref.ref(optimizer.master(model.w))
        del optimizer
        assert master() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_a_compiled_loop_equals_an_eager_one(weights):
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Linear(8, 8).to(weights)
        optimizer = pk.AmpOptimizer(AdamW(model.parameters(), fused=True), loss_scale=8, max_grad_norm=1.0)

        def forward(x):
            with optimizer.autocast():
                return model(x)

        def step(output):
            optimizer.backward(output.float().square().mean())
            optimizer.step()
            optimizer.zero_grad()

        forward, step = wrap(forward, fullgraph=True, backend="eager"), wrap(step, backend="eager")
        for _ in range(3):
            step(output := forward(torch.ones(2, 8)))
        assert output.dtype == (torch.float16 if weights == torch.float32 else weights)
        return model.state_dict()

    assert_identical(run(torch.compile), run(lambda function, **_: function))


def test_a_model_that_holds_its_optimizer_can_be_copied():
    model, optimizer = ones("cpu", torch.float16)
    model.trainer = [optimizer]
    twin = copy.deepcopy(model)
    backward(twin, twin.trainer[0], 1.0)
    twin.trainer[0].optimizer.step()
    assert (model.w.item(), twin.w.item()) == (1, 0)
