"""Converted models under torch.compile and torch.export."""

import io

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import precision_kit as pk
from tests.helpers import ROOT, relative_error


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = Conv1D(32, 20), nn.Linear(32, 8)
        self.block = nn.TransformerEncoderLayer(32, 2, 48, dropout=0, batch_first=True)

    def forward(self, x):
        return self.linear(self.block(self.conv(x)).to(self.linear.weight.device, self.linear.weight.dtype))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def converted(device, inference):
    model = Model().to(device)
    pk.convert_to_int8(model)
    return pk.convert_int8_model_to_inference_mode(model).eval() if inference else model


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True])
def test_one_whole_graph_serves_every_batch_size(inference, device):
    model = converted(device, inference)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for batch in (3, 7, 18):
        x = torch.randn(batch, 5, 20, device=device, requires_grad=True)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            inputs, outputs = [x, *model.parameters()], (compiled(x), model(x))
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outputs))


@pytest.mark.slow
def test_inductor(device):
    model = nn.Sequential(nn.Linear(20, 32), nn.Linear(32, 8)).to(device)
    pk.convert_to_int8(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for batch in (3, 18):
        x = torch.randn(batch, 20, device=device)
        outputs = compiled(x), model(x)
        assert torch.equal(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(o.sum(), list(model.parameters())) for o in outputs))


@pytest.mark.slow
def test_a_compiled_model_follows_the_inference_conversion(device):
    model, x = converted(device, False).eval(), torch.randn(3, 5, 20, device=device)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        before = compiled(x)
        pk.convert_int8_model_to_inference_mode(compiled)
        assert torch.equal(compiled(x), before)
        model.linear.weight_scale *= 2
        assert relative_error(compiled(x), before) > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_inference_model_exports(strict, device):
    model = converted(device, True)
    x, shapes = torch.randn(3, 5, 20, device=device), ({0: torch.export.Dim("batch")},)
    program, file = torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict), io.BytesIO()
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.precision_kit.linear.default) == 6
    assert strict or torch.ops.precision_kit.dequantize.default not in targets  # Dynamo keeps dead nodes.
    torch.export.save(program, file)
    x = torch.randn(9, 5, 20, device=device)
    torch.testing.assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


@pytest.mark.skipif(
    torch.__version__ < "2.14", reason="torch 2.14 wrote them, and older ones cannot read them"
)
@pytest.mark.parametrize("name", ["linear", "decomposed"])
def test_a_program_that_release_0_1_exported_gives_its_results(name):
    folder = ROOT / "tests" / "data" / "exported-0.1"
    values, program = load_file(folder / "values.safetensors"), torch.export.load(folder / f"{name}.pt2")
    x = values["input"].requires_grad_()
    out = program.module()(x)
    torch.testing.assert_close(out, values["output"])
    if name == "linear":
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0], values["grad_input"])
