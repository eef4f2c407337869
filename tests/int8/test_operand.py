"""Weights that a parent, or a layer's own forward, multiplies without calling the int8 layer."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from tests.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


class Parent(nn.Module):
    """Its source does not say what `use` does, so only the run can tell."""

    def __init__(self, use):
        super().__init__()
        self.fc, self.use = nn.Linear(70, 24), use

    def forward(self, x):
        return self.use(x, self.fc)


class Raw(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = "its own"
        self.in_proj_weight = nn.Parameter(torch.randn(24, 70) / 8)
        self.mix, self.positions = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(5, 8))

    def forward(self, x):
        q, k, v = self.in_proj_weight.chunk(3, dim=0)
        return (F.linear(x, q) * F.linear(x, k) + F.linear(x, weight=v)) @ self.mix + self.positions


class OwnForward(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ChunksInAComprehension(Parent):
    def forward(self, x):
        return torch.cat([F.linear(x, rows) for rows in self.fc.weight.chunk(3)], -1)


class ChunksInALoop(Parent):
    def forward(self, x):
        total = 0
        for rows in self.fc.weight.split(8):
            total = total + F.linear(x, rows)
        return total


PRODUCTS = {
    "linear": lambda x, fc: F.linear(x, fc.weight, fc.bias),
    "keywords": lambda x, fc: F.linear(input=x, bias=fc.bias[None], weight=fc.weight),
    "right": lambda x, fc: x @ fc.weight.T,
    "left": lambda x, fc: (fc.weight @ x.transpose(1, 2)).view(-1),
    "vector": lambda x, fc: torch.matmul(fc.weight, x[0, 0]),
    "addmm": lambda x, fc: torch.addmm(fc.bias, x[0], fc.weight.t()),
    "cast": lambda x, fc: x.bfloat16().matmul(fc.weight.to(torch.bfloat16).transpose(0, 1)),
    "slice": lambda x, fc: F.linear(x, fc.weight[4:][:-3], fc.bias[4:-3]),
    "split": lambda x, fc: torch.cat([x @ part for part in fc.weight.T.split([5, 19], -1)], -1),
    "checkpoint": lambda x, fc: checkpoint(lambda x: F.linear(x, fc.weight), x, use_reentrant=False),
    "reentrant": lambda x, fc: checkpoint(lambda x: F.linear(x, fc.weight), x, use_reentrant=True),
}


def assert_runs_in_int8(model, device, copies=False, **recipe):
    exact, x = copy.deepcopy(model.to(device)), torch.randn(2, 5, 70, device=device, requires_grad=True)
    report = pk.convert_to_int8(model, config=pk.Int8Config(**recipe))
    results = []
    for module in (model, exact):
        x.grad, out = None, module(x)
        out.square().sum().backward()
        results.append([out, x.grad, next(module.parameters()).grad])
    assert type(results[0][0]) is torch.Tensor and results[0][0].dtype == results[1][0].dtype
    assert all(1e-3 < relative_error(*pair) < 0.03 for pair in zip(*results, strict=True))
    assert pk.int8_error_report(model, x).never_called == []
    assert type(next(model.parameters())) is nn.Parameter
    served = pk.convert_int8_model_to_inference_mode(model)(x)
    # A copy of an inference weight is made from its codes, and is rounded again for the product.
    assert relative_error(served, results[0][0]) <= (0.01 if copies else 0)
    return report


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("weight_scale", ["row", "tensor"])
@pytest.mark.parametrize("product", PRODUCTS)
def test_a_parents_product_runs_in_int8(product, weight_scale, device):
    assert_runs_in_int8(Parent(PRODUCTS[product]), device, product == "cast", weight_scale=weight_scale)


@pytest.mark.parametrize("cls", [ChunksInAComprehension, ChunksInALoop])
def test_a_parent_may_loop_over_the_chunks_of_a_weight(cls, device):
    assert_runs_in_int8(cls(None), device)


@pytest.mark.parametrize("cls", [OwnForward, Doubled])
def test_a_subclass_keeps_its_own_forward(cls, device):
    layer, x = cls(70, 24), torch.randn(3, 70, device=device)
    assert_runs_in_int8(layer, device)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))
    assert type(pk.convert_to_float(layer)) is cls


def test_only_the_raw_parameters_that_go_to_linear_convert(device, tmp_path):
    model, x = Raw(), torch.randn(2, 5, 70, device=device)
    report = assert_runs_in_int8(model, device)
    assert report.converted == [""] and list(report.skipped) == ["mix"] and model.config == "its own"
    assert [name for name, _ in model.named_parameters()] == ["mix", "positions"]
    pk.save_int8(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = Raw()
    assert torch.equal(pk.load_int8(empty, tmp_path / "model.safetensors", device=device)(x), model(x))


def test_classes_without_source_convert_too():
    namespace = {"nn": nn, "__name__": "typed_at_a_prompt"}
    exec("class Own(nn.Linear):\n def forward(self, x): return x @ self.weight.T", namespace)
    assert_runs_in_int8(namespace["Own"](70, 24), "cpu")


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (lambda x, fc: torch.einsum("ti,oi->to", x, fc.weight), "einsum"),
        (lambda x, fc: F.linear(x, fc.weight * 2), "mul"),
        (lambda x, fc: x[:, :24] @ fc.weight, "matmul"),
        (lambda x, fc: F.linear(x[:, :8], fc.weight[:, :8]), "__getitem__"),
    ],
)
def test_a_product_that_stays_in_float_is_right_and_is_told(use, operation, inference):
    model, x = nn.Sequential(Parent(use)), torch.randn(5, 70)
    expected = model(x)
    pk.convert_to_int8(model)
    if inference:
        pk.convert_int8_model_to_inference_mode(model)
    with pytest.warns(pk.PrecisionKitWarning, match=rf"\*\.fc\.weight.*{operation}.*exclude='\*\.fc'"):
        assert relative_error(model(x), expected) <= (0.01 if inference else 0)


def test_an_autograd_function_trains_the_weight_that_it_is_given():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.address = x, weight.data_ptr()
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad, ctx.x[:24]

    model, x = Parent(lambda x, fc: Fused.apply(x, fc.weight)), torch.randn(30, 70)
    pk.convert_to_int8(model)
    with pytest.warns(pk.PrecisionKitWarning, match="data_ptr"):
        model(x).sum().backward()
    assert torch.equal(model.fc.weight.grad, x[:24])


def test_looking_at_a_weight_is_silent_and_hooks_get_the_parameter():
    def use(x, fc):
        return fc(x.to(fc.weight) + fc.weight.new_zeros(fc.weight.shape[1])) / fc.weight.norm()

    model, seen = Parent(use), []
    pk.convert_to_int8(model)
    model.fc.register_forward_hook(lambda layer, *_: seen.append(layer.weight))
    model(torch.randn(3, 70))
    assert seen[0] is model.fc.weight is next(model.parameters())


def test_a_forward_pass_can_look_a_weight_up_and_differentiate_by_it():
    def use(x, fc):
        return state[fc.weight], torch.autograd.grad(fc(x).sum(), fc.weight)[0]

    model, x = Parent(use), torch.randn(3, 70)
    state = {model.fc.weight: "found"}
    pk.convert_to_int8(model)
    found, grad = model(x)
    assert found == "found" and torch.allclose(grad, x.sum(0), atol=1e-6)


def test_a_forward_of_any_name_counts_with_hooks_or_without():
    class Renamed(Parent):
        def run(self, x):
            return F.linear(x, self.fc.weight)

        forward = run

    model, x = Renamed(None), torch.randn(3, 70)
    pk.convert_to_int8(model)
    assert torch.equal(model(x), out := model.fc.multiply(x, "weight", None))
    model.register_forward_hook(lambda *_: None)
    assert torch.equal(model(x), out)


def test_a_write_to_an_inference_weight_names_the_layer():
    model = nn.Sequential(Parent(lambda x, fc: fc.weight.add_(1)))
    pk.convert_to_int8(model)
    with pytest.raises(RuntimeError, match=r"0\.fc\.weight is read-only"):
        pk.convert_int8_model_to_inference_mode(model)(None)


class Every(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.raw, self.fc = OwnForward(70, 70), Raw(), nn.Linear(8, 8)

    def forward(self, x):
        return F.linear(self.raw(self.own(x)).to(self.fc.weight.dtype), self.fc.weight, self.fc.bias)


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_compiled_and_exported_parents_run_in_int8(inference):
    model, x = Every(), torch.randn(2, 5, 70)
    pk.convert_to_int8(model)
    if inference:
        pk.convert_int8_model_to_inference_mode(model)
    expected, out = model(x), torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(out, expected)
    grads = (torch.autograd.grad(y.sum(), list(model.parameters())) for y in (out, expected))
    torch.testing.assert_close(*grads)
    for strict in (False, True):
        program = torch.export.export(model, (x,), strict=strict)
        assert torch.equal(program.module()(x), expected)
        assert program.state_dict.keys() >= dict(model.named_parameters()).keys()


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_a_weight_that_is_held_across_a_graph_break_runs_in_int8(inference):
    def use(x, fc):
        weight = fc.weight[2:]
        torch._dynamo.graph_break()
        return F.linear(x, weight)

    model, x = Parent(use), torch.randn(5, 70)
    pk.convert_to_int8(model)
    if inference:
        pk.convert_int8_model_to_inference_mode(model)
    assert torch.equal(torch.compile(model, backend="aot_eager")(x), model(x))


def test_a_compiled_float_product_is_told():
    model, x = Parent(lambda x, fc: F.linear(x, fc.weight * 2)), torch.randn(5, 70)
    expected = model(x)
    pk.convert_to_int8(model)
    with pytest.warns(pk.PrecisionKitWarning, match="mul"):
        assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), expected)


def compiled_parent(use, inference, **options):
    warnings.simplefilter("ignore", pk.PrecisionKitWarning)  # Of uses in float.
    model = Parent(use)
    pk.convert_to_int8(model)
    torch._dynamo.reset()
    model = pk.convert_int8_model_to_inference_mode(model) if inference else model
    return model, torch.compile(model, backend="aot_eager", **options)


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_methods_that_torch_writes_in_python_compile(inference):
    def use(x, fc):
        first, second = (F.linear(x, part) for part in fc.weight.split(12))
        copy = fc.weight[torch.arange(5)]
        copy *= 2  # It is no view, so it may be written to.
        norms = fc.weight.unflatten(0, (2, 12)).norm(dim=2)[0] + fc.weight.data.view(-1).norm()
        return first * second * norms + copy[:, :12]

    (model, compiled), x = compiled_parent(use, inference, fullgraph=True), torch.randn(5, 70)
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.clamp_(-0.01, 0.01),
        lambda w: w.detach().mul_(2),
        lambda w: w.T[:20].mul_(2),
        lambda w: w.flatten().unbind()[0].add_(1),
        lambda w: torch.mul(w, 3, out=w),
        lambda w: F.relu(w, inplace=True),
        lambda w: F.embedding(torch.arange(2), w, max_norm=0.1),
    ],
)
def test_a_compiled_write_to_an_inference_weight_is_refused(write):
    def use(x, fc):
        write(fc.weight)
        return fc(x)

    with pytest.raises(RuntimeError, match="read-only"):
        compiled_parent(use, True)[1](torch.randn(5, 70))
