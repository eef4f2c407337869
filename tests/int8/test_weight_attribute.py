"""Inside a forward pass too, an int8 layer's weight acts as the float layer's, which is the oracle."""

import copy
import io
import pickle
import random
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import precision_kit as pk
from tests.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::precision_kit.PrecisionKitWarning")


class Parent(nn.Module):
    def __init__(self, body, layer=None):
        super().__init__()
        self.fc, self.body = layer or nn.Linear(64, 64), body

    def forward(self, x):
        return self.body(self.fc, x)


def converted(model, inference=False, **recipe):
    model = copy.deepcopy(model)
    pk.convert_to_int8(model, config=pk.Int8Config(**recipe))
    return pk.convert_int8_model_to_inference_mode(model) if inference else model


def without_grad(operation):
    return lambda w: torch.no_grad()(operation)(w)


def doubling_its_gradient(w):
    if w.requires_grad:
        w.register_hook(lambda grad: grad * 2)
    return w


def zeroing_rows(w):
    w[:2] = 0
    return w


def scaling_its_data(w):
    w.data.mul_(-2)
    return w


READS = {
    "T": lambda w: w.T,
    "t": lambda w: w.t(),
    "transpose": lambda w: w.transpose(-1, -2),
    "rows": lambda w: w[3:],
    "columns": lambda w: w[:, 2:],
    "chunk": lambda w: w.chunk(2)[1],
    "split": lambda w: w.split([1, w.shape[1] - 1], dim=1)[1],
    "float": lambda w: w.float(),
    "bfloat16": lambda w: w.bfloat16(),
    "to": lambda w: w.to("cpu", w.dtype),
    "copy": lambda w: w.to(w.dtype, copy=True),
    "type_as": lambda w: w.type_as(torch.ones(1)),
    "contiguous": lambda w: w.contiguous(),
    "clone": lambda w: w.clone(),
    "detach": lambda w: w.detach(),
    "times": lambda w: w * 3,
    "view": lambda w: w.contiguous().view(-1).view(w.shape),
    "float without grad": without_grad(lambda w: w.float()),
    "hook": doubling_its_gradient,
}
WRITES = {
    "mul_": lambda w: w.mul_(0.25),
    "div_ without grad": without_grad(lambda w: w.div_(4)),
    "neg_ without grad": without_grad(lambda w: w.neg_()),
    "setitem without grad": without_grad(zeroing_rows),
    "data": scaling_its_data,
}
PRODUCTS = [
    lambda x, w: F.linear(x[:, : w.shape[1]], w),
    lambda x, w: x[:, : w.shape[0]] @ w,
    lambda x, w: w @ x[:, : w.shape[1]].T,
    lambda x, w: torch.addmm(x[0, : w.shape[1]], x[:, : w.shape[0]], w),
]


def outcome(model, x):
    """The outputs, the gradients and the weight afterwards, or the error."""
    x = x.clone().requires_grad_()
    try:
        out = model(x)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)))
    except RuntimeError as error:
        return error
    weight = model.fc.weight
    return {"out": out, "input's gradient": x.grad, "weight": weight.clone(), "gradient": weight.grad}


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_random_chains_of_operations_on_a_weight(inference):
    compared = in_int8 = 0
    for seed in range(400):
        rng, operations = random.Random(seed), READS | WRITES
        names = rng.choices(list(operations), k=rng.randint(0, 4))
        product, earlier = rng.choice(PRODUCTS), rng.randint(0, len(names))

        def body(layer, x, names=names, product=product, earlier=earlier, operations=operations):
            chain = [layer.weight]
            for name in names:
                chain.append(operations[name](chain[-1]))
            # An earlier tensor and the layer itself show how far the writes have reached.
            outputs = [product(x.to(w.dtype), w) for w in (chain[-1], chain[earlier])]
            return torch.cat([out.flatten().float() for out in (*outputs, layer(x.to(chain[0].dtype)))])

        torch.manual_seed(seed)
        layer = rng.choice([nn.Linear, Conv1D])(64, 64).to(rng.choice([torch.float32, torch.bfloat16]))
        exact, x = Parent(body, layer).requires_grad_(not inference), torch.randn(16, 64)
        model = converted(exact, inference, weight_scale=rng.choice(["row", "tensor"]))
        before = exact.fc.weight.clone()
        expected, actual = outcome(exact, x), outcome(model, x)
        if inference and "read-only" in str(actual):  # Only a write that would reach the weight is refused.
            assert not torch.equal(exact.fc.weight, before), (seed, names)
            continue
        assert type(actual) is type(expected), (seed, names, actual, expected)
        if isinstance(expected, dict):
            for key, value in expected.items():
                assert (value is None) == (actual[key] is None), (seed, names, key)
                assert value is None or relative_error(actual[key], value) < 0.04, (seed, names, key)
            assert inference or torch.equal(actual["weight"], expected["weight"]), (seed, names)
            compared += 1
            in_int8 += not set(names) & set(WRITES) and pk.int8_error_report(model, x).layers[0].calls > 1
        assert inference or type(model.fc.weight) is nn.Parameter
    assert compared > 250 and in_int8 > 60


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_a_copy_is_used_and_leaves_the_layer_alone(inference):
    def body(layer, x):
        weight = layer.weight.float()
        weight /= 8
        return F.linear(x, weight) + x @ layer.weight.t().contiguous().neg_().float()

    exact, x = Parent(body).bfloat16(), torch.randn(8, 64)
    model = converted(exact, inference)
    before = model.fc.weight.clone()
    assert relative_error(model(x), exact(x)) < 0.02 and torch.equal(model.fc.weight, before)
    assert pk.int8_error_report(model, x).layers[0].calls == 2


def test_a_lent_weight_is_the_parameter_to_optimizers_and_to_tying():
    def body(layer, x):
        weight, tied.weight = layer.weight, layer.weight
        assert weight is parameter and isinstance(weight, nn.Parameter) and weight.note == "mine"
        assert optimizer.master(weight).dtype == torch.float32 and "exp_avg" in optimizer.state[weight]
        assert type(copy.deepcopy(weight)) is type(pickle.loads(pickle.dumps(weight))) is nn.Parameter
        return F.linear(x, weight)

    model, tied, x = (
        converted(Parent(lambda layer, x: layer(x)).bfloat16()),
        nn.Linear(64, 64),
        torch.ones(2, 64),
    )
    parameter = model.fc.weight
    parameter.note = "mine"
    optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters()), model, dtype=torch.bfloat16)
    for step in (model.body, body):
        model.body = step
        optimizer.backward(model(x.bfloat16()).sum())
        optimizer.step()
        optimizer.zero_grad()
    assert tied.weight is parameter and type(parameter) is nn.Parameter and optimizer.state_dict()["state"]


def test_the_name_of_the_calling_function_does_not_matter():
    class Step(nn.Module):
        def forward(self):
            return layer.weight

    def forward():
        return F.linear(x, layer.weight)

    def linear(x, weight):
        if torch.overrides.has_torch_function((x, weight)):
            return torch.overrides.handle_torch_function(linear, (x, weight), x, weight)
        return x @ weight

    layer, x = pk.Int8Linear(64, 64), torch.randn(8, 64)
    assert torch.equal(forward(), x @ layer.weight.T) and type(Step()()) is nn.Parameter
    model = converted(exact := Parent(lambda layer, x: linear(x, layer.weight)))
    assert torch.equal(model(x), exact(x))
    model.body = lambda layer, x: F.linear(x, layer.weight)
    assert torch.equal(model.forward(x), model(x)) and not torch.equal(model(x), model.body(model.fc, x))


class OnlyLooks(Parent):
    def forward(self, x):
        assert isinstance(self.fc.weight, torch.Tensor)
        return self.fc(x.to(self.fc.weight.dtype))


def test_a_parent_that_only_calls_or_looks_keeps_its_class_and_meets_no_operand():
    model = converted(nn.Sequential(OnlyLooks(None), nn.TransformerEncoderLayer(64, 2, 64)))
    assert type(model[0]) is OnlyLooks and type(model[1]) is nn.TransformerEncoderLayer
    assert not any(getattr(module, "lends_weights", False) for module in model.modules())


def multiply_by(block, x):
    return F.linear(x, block.fc.weight)


class Grandparent(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.ModuleDict({"fc": nn.Linear(64, 64)})])

    def forward(self, x):
        return F.linear(x, self.blocks[0].fc.weight)


class ThroughAFunction(Grandparent):
    def forward(self, x):
        return multiply_by(self.blocks[0], x)


class ThroughAProperty(Grandparent):
    @property
    def matrix(self):
        return self.blocks[0].fc.weight

    def forward(self, x):
        return x @ self.matrix.T


class OwnLayer(pk.Int8Linear):
    def forward(self, x):
        return F.linear(x, self.weight)


@pytest.mark.parametrize("cls", [Grandparent, ThroughAFunction, ThroughAProperty, lambda: OwnLayer(64, 64)])
def test_a_product_runs_in_int8_however_the_weight_is_reached(cls):
    model, x = converted(original := cls()), torch.randn(8, 64)
    torch.save(model, file := io.BytesIO())
    for same in (model, copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert pk.int8_error_report(same, x).never_called == [] and isinstance(same, type(original))
    assert repr(type(model)) == repr(type(original))
    if cls in (Grandparent, ThroughAFunction, ThroughAProperty):
        assert type(pk.convert_to_float(model)) is cls


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("take", [lambda w: w, lambda w: w[:32]])
def test_a_checkpoint_recomputes_with_a_weight_that_was_read_before_it(take, inference):
    model = converted(Parent(lambda layer, x: F.linear(x, take(layer.weight)).sin()), inference)
    x = torch.randn(8, 64, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)

    def body(layer, x):
        weight = take(layer.weight)
        return checkpoint(lambda x: F.linear(x, weight).sin(), x, use_reentrant=False)

    model.body = body
    loss = model(x).sum()
    for retain in (True, False):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=retain)[0], expected)
    assert inference or type(model.fc.weight) is nn.Parameter


def test_an_interrupt_and_other_threads_leave_each_loan_right():
    def interrupted(layer, x):
        layer.weight.sum()
        raise KeyboardInterrupt

    def waiting(layer, x):
        weight = layer.weight
        if threading.current_thread() is threading.main_thread():
            (thread := threading.Thread(target=model, args=(x,))).start()
            thread.join()
        return F.linear(x, weight)

    model, x = converted(Parent(interrupted)), torch.randn(8, 64)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert type(model.fc.weight) is nn.Parameter
    model.body = waiting
    assert (
        torch.equal(model(x), model.fc.multiply(x, "weight", None)) and type(model.fc.weight) is nn.Parameter
    )


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_a_parent_may_call_the_layer_too_with_its_own_weight_or_compiled(inference):
    def body(layer, x):
        return torch.func.functional_call(layer, {"weight": layer.weight}, (x,)) + compiled(x)

    model, x = converted(Parent(body), inference), torch.randn(8, 64)
    compiled = torch.compile(model.fc, backend="eager")
    assert torch.equal(model(x), 2 * model.fc(x))


@pytest.mark.parametrize(("inference", "most"), [(False, 2), (True, 8)])
def test_reading_the_dtype_takes_few_python_calls(inference, most):
    layer, events = converted(nn.Linear(64, 64), inference), []
    sys.setprofile(lambda frame, event, _: events.append(event))
    dtype = layer.weight.dtype
    sys.setprofile(None)
    assert dtype == torch.float32 and events.count("call") <= most


@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
def test_scaling_an_inference_weight_by_an_augmented_assignment_does_not_warn():
    @torch.no_grad()
    def body(layer, x):
        layer.weight /= 2
        return layer(x)

    exact, x = Parent(body), torch.randn(8, 64)
    assert relative_error(converted(exact, inference=True)(x), exact(x)) < 0.02


class Block(nn.Sequential):
    def project(self, x):
        return F.linear(x, self[0].weight)

    @staticmethod
    def product(block, x):
        return F.linear(x, block[0].weight)


def through_a_second_function(block, x):
    return Block.product(block, x)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block(nn.Linear(64, 64))


class CallsAMethod(Holder):
    def forward(self, x):
        return self.block.project(x)


class CallsAnotherOwnersFunction(Holder):
    def forward(self, x):
        return Block.product(self.block, x)


class CallsTwoFunctions(Holder):
    def forward(self, x):
        return through_a_second_function(self.block, x)


@pytest.mark.parametrize("cls", [CallsAMethod, CallsAnotherOwnersFunction, CallsTwoFunctions])
def test_a_product_runs_in_int8_when_a_block_is_handed_to_other_code(cls):
    exact, x = cls(), torch.randn(8, 64)
    model = converted(exact)
    assert 0 < relative_error(model(x), exact(x)) < 0.02
    assert torch.equal(converted(exact, inference=True)(x), model(x))
