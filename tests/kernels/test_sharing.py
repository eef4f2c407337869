"""In a compiled graph, one input is quantized once, and no other input ever gets its codes."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx

import precision_kit as pk
from precision_kit.kernels import ops

pytestmark = pytest.mark.slow


@pytest.fixture
def layers():
    torch.compiler.reset()
    layers = nn.ModuleList(nn.Linear(96, 96) for _ in range(3))
    pk.convert_to_int8(layers)
    with torch.no_grad():
        yield pk.convert_int8_model_to_inference_mode(layers)


def quantizers_in(graph):
    graph.eliminate_dead_code()
    return [node.target for node in graph.nodes].count(ops.quantize)


def compiled(function, **options):
    """The function, and a list that gets the number of quantizers in each of its graphs."""
    counts = []
    backend = aot_autograd(fw_compiler=lambda module, _: counts.append(quantizers_in(module.graph)) or module)
    return torch.compile(function, backend=backend, fullgraph=True, **options), counts


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "shape", [lambda x: x, lambda x: x[0], lambda x: x.transpose(0, 1)], ids=["3d", "2d", "strided"]
)
def test_layers_share_the_codes_of_one_input_within_a_call(layers, shape, dynamic):
    def function(x):
        return [layer(x) for layer in layers]

    (run, counts), x = compiled(function, dynamic=dynamic), shape(torch.randn(3, 5, 96))
    for _ in range(2):
        assert all(map(torch.equal, run(x), function(x)))
        x.data.normal_()
    assert counts == [1]


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x[1].zero_(), lambda x: x.data.add_(1)])
def test_an_input_that_changes_is_quantized_again(layers, change):
    def function(x):
        x = x + 1
        first = layers[0](x)
        change(x)
        return first, layers[1](x), layers[2](x)

    (run, counts), x = compiled(function), torch.randn(3, 5, 96)
    assert all(map(torch.equal, run(x), function(x))) and counts == [2]
    traced = make_fx(function)(x)  # This graph keeps the op that writes.
    assert all(map(torch.equal, traced(x), function(x))) and quantizers_in(traced.graph) == 2


def test_inputs_that_were_equal_only_while_compiling_stay_apart(layers):
    def function(a, b):
        return layers[0](a), layers[1](b), layers[2](a[:, :2])

    (run, counts), (a, b) = compiled(function), torch.randn(2, 3, 5, 96)
    run(a, a.view_as(a))
    assert all(map(torch.equal, run(a, b), function(a, b))) and set(counts) == {3}


def test_layers_with_other_recipes_share_nothing(layers):
    plain = nn.Sequential(nn.Linear(96, 96))
    pk.convert_to_int8(plain, config=pk.Int8Config(rotate=False))
    pk.convert_int8_model_to_inference_mode(plain)
    (run, counts), x = compiled(lambda x: (layers[0](x), plain(x))), torch.randn(5, 96)
    assert torch.equal(run(x)[1], plain(x)) and counts == [2]


def test_inductor_runs_one_quantizer_for_q_k_and_v(layers):
    run, x = torch.compile(lambda x: [layer(x) for layer in layers], fullgraph=True), torch.randn(3, 5, 96)
    assert all(torch.equal(out, layer(x)) for out, layer in zip(run(x), layers, strict=True))
    with torch.profiler.profile() as profile:
        run(x)
    assert [event.name for event in profile.events()].count("precision_kit::quantize") == 1
