"""Exported int8 models run in onnxruntime, with all its optimizations, and agree with PyTorch.

An export takes seconds, so each covers several cases. docs/int8-export.md exports a whole language model.
"""

import functools

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import precision_kit as pk
from tests.helpers import relative_error

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

DYNAMIC = torch.export.Dim.DYNAMIC
OPERANDS = {"portable": ("UINT8", "UINT8"), "vnni": ("UINT8", "INT8"), "cuda": ("INT8", "INT8")}


@pytest.fixture(scope="module", autouse=True)
def _one_table_of_operators():
    """torch builds the same table for each export, which takes longer than exporting a layer."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry  # It imports onnxscript.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        )
        yield


@pytest.fixture(autouse=True)
def _reference_arithmetic():
    """The graph rotates as the reference does. The C kernels sum in another order, and move a rare code."""
    with pk.int8_backend("reference"):
        yield


def inference(model, calibrate=None, **options):
    pk.convert_to_int8(model.eval(), **options)
    return pk.convert_int8_model_to_inference_mode(model, calibrate=calibrate)


def operand_types(proto):
    graph = onnx.shape_inference.infer_shapes(proto).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type == "MatMulInteger"]
    return {
        tuple(onnx.TensorProto.DataType.Name(types[name]) for name in node.input[:2]) for node in products
    }


def exported(model, x, dynamic=(0,), products=None):
    """A function that runs the model in onnxruntime."""
    shapes = (dict.fromkeys(dynamic, DYNAMIC),)
    proto = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False).model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    assert sum(node.op_type == "MatMulInteger" for node in proto.graph.node) == products
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if ("UINT8", "INT8") in operand_types(proto):  # This CPU may lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(x):
        return [torch.from_numpy(y) for y in session.run(None, {session.get_inputs()[0].name: x.numpy()})]

    run.proto = proto
    return run


class Recipes(nn.Module):
    """One layer for each way to compute, side by side, so that no rounding feeds another."""

    def __init__(self, x):
        super().__init__()

        def layer(bias=True):
            return nn.Linear(100, 24, bias)

        self.layers = nn.ModuleList(
            [
                inference(layer()),
                inference(layer(False), config=pk.Int8Config(rotate=False)),
                inference(layer(), config=pk.Int8Config(weight_scale="tensor")),
                inference(layer(), calibrate=lambda layer: layer(x)),
                inference(layer(), config=pk.Int8Config(rotate="convrot16")),
                inference(tf.pytorch_utils.Conv1D(24, 100)),
                pk.Int8Linear(100, 24, config=pk.Int8Config(weight_scale="tensor")),  # It still trains.
            ]
        )

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "dtype", "tolerance"),
    [("portable", torch.float32, 1e-6), ("vnni", torch.float16, 3e-4), ("cuda", torch.float32, 1e-6)],
)
def test_each_recipe_gives_pytorchs_codes(target, dtype, tolerance):
    def sample(*shape):  # Rows and channels of very different sizes.
        return torch.randn(*shape, 100) * torch.logspace(-1, 1, 100) * torch.randn(*shape, 1).exp()

    model = Recipes(sample(64)).to(dtype).eval()
    with pk.int8_onnx_target(target):
        run = exported(model, sample(2, 5).to(dtype), (0, 1), products=7)
    assert operand_types(run.proto) == {OPERANDS[target]}
    assert sum(len(t.raw_data) == 24 * 128 for t in run.proto.graph.initializer) >= 5  # A byte for each code.
    for shape in (1, 1), (3, 7):
        x = sample(*shape).to(dtype)
        for actual, expected in zip(run(x), model(x), strict=True):
            assert actual.dtype == dtype and relative_error(actual, expected) < tolerance

    x[0, 0], x[0, 1, 70], x[0, 2, 3] = 0, torch.nan, torch.inf
    for actual, expected in zip(run(x), model(x), strict=True):
        assert torch.equal(actual[0, 0], expected[0, 0]) and torch.equal(
            actual.isfinite(), expected.isfinite()
        )


@pytest.mark.slow
def test_the_largest_codes_do_not_saturate_or_overflow():
    layer = nn.Linear(140_000, 2, bias=False)  # 127 * 127 * 140,000 is more than an int32 holds.
    nn.init.ones_(layer.weight)
    x = torch.ones(2, 140_000)
    (out,) = exported(inference(layer, config=pk.Int8Config(rotate=False)), x, products=2)(x)
    torch.testing.assert_close(out, torch.full((2, 2), 140_000.0))


class Projections(nn.Module):
    """Three layers on one input, and then two on that input after a change in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, width) for width in (40, 40, 1, 40, 40))

    def forward(self, x):
        x = x.relu()
        first = [layer(x) for layer in self.layers[:3]]
        x.sub_(1)
        return first + [layer(x) for layer in self.layers[3:]]


@pytest.mark.slow
@pytest.mark.parametrize("rotate", [True, "convrot"])
def test_layers_with_one_input_share_a_quantizer(rotate, tmp_path):
    model, x = inference(Projections(), config=pk.Int8Config(rotate=rotate)), torch.randn(3, 2, 256)
    run = exported(model, torch.randn(2, 5, 256), (0, 1), products=5)
    assert operand_types(run.proto) == {OPERANDS["portable"]}
    kinds = [node.op_type for node in run.proto.graph.node]
    assert kinds.count("QuantizeLinear") == kinds.count("MatMul") == 2
    for actual, expected in zip(run(x), model(x), strict=True):
        assert relative_error(actual, expected) < 1e-6

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    onnxruntime.InferenceSession(run.proto.SerializeToString(), options, ["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in nodes) == 5


@pytest.mark.slow
def test_patch_embeddings_and_weights_with_either_rotation():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(
                inference(nn.Conv2d(3, 16, 4, 4), convolutions=True, config=pk.Int8Config(rotate=rotate))
                for rotate in (True, "convrot")
            )

        def forward(self, x):
            return [y for layer in self.layers for y in (layer(x), layer.weight.sin())]

    model, x = Patches().eval(), torch.randn(3, 3, 8, 12) + 20 * torch.randn(3, 3, 1, 1)
    run = exported(model, torch.randn(2, 3, 8, 12), products=4)
    for actual, expected in zip(run(x), model(x), strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.slow
def test_int8_grouped_mm_exports():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(3, 32, 24))
            self.register_buffer("ends", torch.tensor([2, 2, 5], dtype=torch.int32))

        def forward(self, x):
            return pk.int8_grouped_mm(x, self.weight, self.ends)

    model, x = Experts().eval(), torch.randn(7, 32)
    with pk.int8_onnx_target("vnni"):
        run = exported(model, torch.randn(6, 32), products=3)
    assert operand_types(run.proto) == {OPERANDS["vnni"]}
    assert relative_error(run(x)[0], model(x)) < 1e-6


@pytest.mark.parametrize("name", ["VNNI", None, ["vnni"]])
def test_an_unknown_target_is_refused(name):
    with pytest.raises(ValueError, match="'portable', 'vnni', 'cuda'"), pk.int8_onnx_target(name):
        pass


class OtherKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 32, 2, stride=2)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.uncalled = nn.Linear(32, 32)
        self.raw = nn.Parameter(torch.randn(16, 32))

    def forward(self, x):
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        x = nn.functional.linear(x, self.uncalled.weight) / self.uncalled.weight.norm()
        return nn.functional.linear(x, self.raw)


@pytest.mark.slow
def test_convolutions_attention_and_weights_that_other_code_uses():
    x = torch.randn(3, 3, 4, 6)
    model = inference(OtherKinds(), lambda model: model(x), convolutions=True)
    (out,) = exported(model, torch.randn(2, 3, 4, 6), products=5)(x)
    assert relative_error(out, model(x)) < 1e-3  # int8 itself costs 1e-2.


class Routed(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts
        for weight in experts.parameters():
            nn.init.normal_(weight, std=0.2)

    def forward(self, x):
        weights, index = x[:, :3].topk(2)
        return self.experts(x, index, weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["calibrated", "training, transposed, with biases"])
def test_stacked_experts(kind):
    sizes, x = {"hidden_size": 32, "intermediate_size": 40, "num_local_experts": 2}, torch.randn(9, 32)
    if kind == "calibrated":
        model = inference(Routed(MixtralExperts(tf.MixtralConfig(**sizes))), lambda model: model(x))
    else:
        model = Routed(GptOssExperts(tf.GptOssConfig(**sizes))).eval()
        pk.convert_to_int8(model)
    run = exported(model, torch.randn(5, 32), products=4)
    # Alone, this token leaves the first expert idle. It also chooses a third, which is not there.
    x[0, :3] = torch.tensor([-1, 1, 2])
    for rows in x, x[:1]:
        assert relative_error(run(rows)[0], model(rows)) < 1e-3
    if kind == "calibrated":
        with pytest.raises(torch.onnx.OnnxExporterError, match="the model itself"):
            torch.onnx.export(torch.export.export(model, (x,)), verbose=False)


@pytest.mark.slow
def test_an_exported_program_is_taken_too():
    model, x = inference(nn.Sequential(nn.Linear(64, 8))), torch.randn(4, 64)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: DYNAMIC},))
    assert relative_error(exported(program, x, products=1)(x)[0], model(x)) < 1e-6
    assert torch.equal(program.module()(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_torchscript_exporter_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(
            inference(nn.Linear(64, 8)), (torch.randn(4, 64),), tmp_path / "a.onnx", dynamo=False
        )
