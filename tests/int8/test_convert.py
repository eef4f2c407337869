import copy
import itertools
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode

import precision_kit as pk
from precision_kit.clipping.experts import module_mark
from tests.helpers import lines_run, relative_error


def mlp(**kwargs):
    return nn.Sequential(nn.Linear(16, 32, **kwargs), nn.ReLU(), nn.Linear(32, 8, **kwargs))


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        setattr(module, name, child)
    return module


class ZeroInit(nn.Linear):
    def reset_parameters(self):
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)


def test_a_sequential_converts_to_its_last_layer(device):
    model, x = mlp(device=device), torch.randn(9, 16, device=device)
    expected, keys = model(x), list(model.state_dict())
    config = pk.Int8Config(grad_weight=True)
    report = pk.convert_to_int8(model, config=config)
    assert (report.converted, report.skipped, report.share) == (["0", "2"], {}, 1)
    assert type(model[2]) is pk.Int8Linear and model[2].config == config
    assert 0 < relative_error(model(x), expected) < 0.02 and list(model.state_dict()) == keys


def test_the_model_may_be_the_layer():
    layer = nn.Linear(8, 8)
    assert pk.convert_to_int8(layer).converted == [""] and type(layer) is pk.Int8Linear


def test_conversion_keeps_everything_else():
    shared, calls = nn.Linear(8, 8, dtype=torch.bfloat16), []
    model = nn.Sequential(shared, shared, nn.Linear(8, 8, dtype=torch.bfloat16).requires_grad_(False)).eval()
    handle = shared.register_forward_hook(lambda *args: calls.append(1))
    optimizer = torch.optim.SGD(shared.parameters(), lr=1)
    parameters, before, rng = list(model.parameters()), shared.weight.clone(), torch.get_rng_state()

    assert pk.convert_to_int8(model).converted == ["0", "2"]
    assert torch.equal(torch.get_rng_state(), rng)
    assert model[0] is model[1] and isinstance(model[1], pk.Int8Linear)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert not model[0].training and not model[2].weight.requires_grad
    out = model(torch.randn(4, 8, dtype=torch.bfloat16))
    out.sum().backward()
    optimizer.step()
    assert out.dtype == torch.bfloat16 and calls == [1, 1] and not torch.equal(model[0].weight, before)
    handle.remove()
    model(out)
    assert calls == [1, 1]


def test_meta_models_convert_both_ways():
    model = mlp(device="meta")
    pk.convert_to_int8(model)
    pk.convert_int8_model_to_inference_mode(model)
    assert model[0].weight_int8.is_meta and model(torch.empty(3, 16, device="meta")).shape == (3, 8)
    assert pk.convert_to_float(model)[0].weight.is_meta


@pytest.mark.parametrize("inference", [False, True])
def test_a_subclass_keeps_its_class_through_copies_and_back(inference):
    model, x = nn.Sequential(ZeroInit(8, 8), nn.Linear(8, 8)), torch.randn(3, 8)
    pk.convert_to_int8(model)
    if inference:
        pk.convert_int8_model_to_inference_mode(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(other[0], ZeroInit) and isinstance(other[0], pk.Int8Linear)
        assert torch.equal(other(x), model(x))
        assert [type(layer) for layer in pk.convert_to_float(other)] == [ZeroInit, nn.Linear]
    assert isinstance(model[0], pk.Int8Linear)


def test_layers_with_behaviour_of_their_own_are_skipped_even_if_included():
    class Masked(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * self.weight.gt(0), self.bias)

    patched = nn.Linear(8, 8)
    patched.forward = torch.neg
    model = holder(
        masked=Masked(8, 8),
        patched=patched,
        normed=parametrizations.weight_norm(nn.Linear(8, 8)),
        pruned=prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5),
        lazy=nn.LazyLinear(8),
        wide=nn.Linear(8, 8, dtype=torch.float64),
        plain=nn.Linear(8, 8),
    )
    report = pk.convert_to_int8(model, include="*")
    assert report.converted == ["plain"]
    assert report.skipped == {
        "masked": "Masked has its own forward",
        "patched": "its forward has been replaced",
        "normed": "parametrized or pruned weight",
        "pruned": "parametrized or pruned weight",
        "lazy": "lazy layer that has not run yet",
        "wide": "its weight is torch.float64",
    }


def risky_model():
    class Model(nn.Module):
        def get_classifier(self):
            return self.fc

        def get_output_embeddings(self):
            raise NotImplementedError

    model = Model()
    model.embed, model.decode = nn.Embedding(16, 8), nn.Linear(8, 16)
    model.decode.weight = model.embed.weight
    model.fc, model.score = nn.Linear(8, 8), nn.Linear(8, 1)
    model.moe = holder(gate=nn.Linear(8, 8), experts=nn.ModuleList([nn.Linear(8, 8)]))
    model.noisy = holder(gate=nn.Linear(8, 4), noise=nn.Linear(8, 4), router=nn.Linear(8, 4))
    model.glu = holder(gate=nn.Linear(8, 4), up=nn.Linear(8, 4), down=nn.Linear(4, 8))
    return model


def test_heads_routers_and_tied_weights_stay_in_float():
    report = pk.convert_to_int8(risky_model())
    assert report.skipped == {
        "decode": "tied to embed.weight",
        "fc": "output head",
        "score": "output head",
        "moe.gate": "MoE router",
        "noisy.gate": "MoE router",
        "noisy.router": "MoE router",
    }
    assert report.converted == ["moe.experts.0", "noisy.noise", "glu.gate", "glu.up", "glu.down"]


def test_include_overrides_the_defaults_and_exclude_wins():
    model = risky_model()
    report = pk.convert_to_int8(model, include=["decode", "fc", "*.gate"], exclude=["glu.*", "embed"])
    assert report.converted == ["decode", "fc", "moe.gate", "noisy.gate"]
    assert (report.skipped["glu.gate"], report.skipped["score"]) == ("excluded", "not included")
    assert model.decode.weight is model.embed.weight


def test_selectors():
    def converted(**kwargs):
        return pk.convert_to_int8(
            holder(fc=nn.Linear(8, 8), fc1=nn.Linear(8, 64), c=mlp()), **kwargs
        ).converted

    assert converted(include="fc1") == ["fc1"]  # One name: not its letters, and not its substrings.
    assert converted(include=iter(["c.*"])) == ["c.0", "c.2"]
    assert converted(include=lambda module, name: module.out_features == 8 and name != "fc") == ["c.2"]
    assert converted(exclude=lambda module, name: "." in name) == ["fc", "fc1"]
    assert converted(min_features=16) == ["c.0"]


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({"include": ["fc", "glu.upp"]}, ValueError, "'glu.upp' matches no.*Did you mean 'glu.up'"),
        ({"include": "down"}, ValueError, "Did you mean 'glu.down'"),
        ({"exclude": "scor"}, ValueError, "Did you mean 'score'"),
        ({"exclude": "glu"}, ValueError, r"use 'glu\.\*'"),
        ({"include": "embed"}, ValueError, "matches no linear"),
        ({"include": [nn.Linear]}, TypeError, "list of names"),
        ({"include": nn.Linear}, TypeError, "list of names"),
        ({"exclude": 3}, TypeError, "exclude is 3"),
        ({"config": "row"}, TypeError, "Int8Config"),
        ({"min_features": 1.5}, TypeError, "1.5"),
        ({"min_features": -1}, ValueError, "-1"),
    ],
)
def test_bad_arguments_change_nothing(kwargs, error, message):
    model = risky_model()
    with pytest.raises(error, match=message):
        pk.convert_to_int8(model, **kwargs)
    assert not any(isinstance(module, pk.Int8Linear) for module in model.modules())


@pytest.mark.parametrize(
    "function", [pk.convert_to_int8, pk.convert_int8_model_to_inference_mode, pk.convert_to_float]
)
def test_doing_nothing_is_never_silent(function):
    with pytest.warns(UserWarning, match="no (Linear|int8 layer)"):
        function(nn.ReLU())
    with pytest.raises(TypeError, match="got dict"):
        function({})


@pytest.mark.parametrize("pattern", ["{}.0", "{}.*"])
def test_the_cost_of_naming_every_layer_grows_with_the_layers(pattern):
    def cost(count):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1)) for _ in range(count)))
        return lines_run(lambda: pk.convert_to_int8(model, include=map(pattern.format, range(count))))

    cost(200)  # Source and patterns are parsed once, here.
    assert cost(200) < 4.4 * cost(50)


def test_a_second_conversion_says_why_it_did_nothing():
    model = mlp()
    pk.convert_to_int8(model)
    with pytest.warns(UserWarning, match=r"already int8 \(2\)"):
        assert pk.convert_to_int8(model).share == 1


def test_a_layer_that_its_parent_bypasses_is_not_reported_as_int8():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.bypassed, self.both, self.described = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = x.to(self.described.weight.dtype) @ self.bypassed.weight @ self.both.weight
            return self.finish(x)

        def finish(self, x):
            return self.described(self.both(x))

    assert pk.convert_to_int8(Parent()).skipped == {
        "bypassed": "its parent uses its weight and never calls it"
    }
    with pytest.warns(UserWarning, match="1 layer.*'bypassed'.*stay in float"):
        assert len(pk.convert_to_int8(Parent(), include="*").converted) == 3
    with pytest.warns(UserWarning, match=r"bypassed \(its parent uses"):
        assert type(pk.replace_linear(Parent(), pk.Int8Linear, ["bypassed", "both"]).bypassed) is nn.Linear


def test_a_bypass_is_found_in_helpers_and_base_classes_but_not_in_initialisers():
    class Base(nn.Module):
        def forward(self, x):
            return self.project(self.get_submodule("called")(x))

        def project(self, x):
            return F.linear(x, self.bypassed.weight.tanh()) if isinstance(self.bypassed, nn.Linear) else x

        def reset_parameters(self):
            nn.init.eye_(self.called.weight)

    class Child(Base):
        def forward(self, x):
            return super().forward(x).relu()

    model = Child()
    model.called, model.bypassed = nn.Linear(8, 8), nn.Linear(8, 8)
    assert pk.convert_to_int8(model).converted == ["called"]


def test_the_report_is_a_table_with_true_sizes():
    def size(model):
        return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))

    blocks = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
    model = holder(stem=nn.Conv2d(10, 10, 10), blocks=blocks, head=nn.Linear(100, 100))
    before, report = size(model), pk.convert_to_int8(model)
    assert report.bytes_before == before
    assert report.bytes_after == size(pk.convert_int8_model_to_inference_mode(model))
    assert str(report).splitlines() == [
        "Layer     Count  Weights  Result",
        "stem          1   10,000  skipped: convolution",
        "blocks.*      2   20,000  int8",
        "head          1   10,000  skipped: output head",
        "Converted 2, skipped 2: 50.0% of the matmul weights are in int8 layers.",
        "Size: 161.2 kB now, 107.6 kB once converted for inference.",
    ]


@pytest.mark.parametrize("shape", [(768, 768), (768, 3072), (3072, 768), (4096, 14336)])
def test_matrices_take_little_over_half_their_fp16_bytes(shape):
    layer = pk.Int8Linear(*shape, bias=False, device="meta", dtype=torch.float16)
    before = layer.weight.nbytes
    layer.prepare_for_eval()
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) <= 0.52 * before


def test_inference_conversion_frees_each_weight_before_the_next():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))
    pk.convert_to_int8(model)
    model(torch.randn(2, 64)).sum().backward()
    floats = [weakref.ref(t.untyped_storage()) for layer in model for t in (layer.weight, layer.weight.grad)]
    alive = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.precision_kit.quantize.default:
                alive.append(sum(ref() is not None for ref in floats))
            return func(*args, **(kwargs or {}))

    with Watch():
        assert pk.convert_int8_model_to_inference_mode(model) is model
    assert alive == [8, 6, 4, 2] and not any(ref() for ref in floats)


def test_a_layer_that_cannot_be_frozen_stops_the_conversion_before_it_starts():
    model = mlp()
    pk.convert_to_int8(model)
    parametrizations.weight_norm(model[2])
    with pytest.raises(ValueError, match="'2' has a sharded or parametrized weight"):
        pk.convert_int8_model_to_inference_mode(model)
    with pytest.raises(ValueError, match=r"'2' .* parametrized"):
        pk.convert_to_float(model)
    assert type(model[0]) is pk.Int8Linear and "0.weight" in model.state_dict()


def test_convert_to_float_undoes_the_training_conversion_exactly():
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    expected, weight, attributes = layer(x), layer.weight, set(vars(layer))
    pk.convert_to_int8(layer)
    assert pk.convert_to_float(layer) is layer and type(layer) is nn.Linear
    assert layer.weight is weight and torch.equal(layer(x), expected)
    assert set(vars(layer)) == attributes and not layer._forward_pre_hooks


def test_convert_to_float_dequantizes_inference_layers(device):
    model = mlp(device=device, dtype=torch.bfloat16)
    model[0].requires_grad_(False)
    original = copy.deepcopy(model)
    pk.convert_to_int8(model)
    pk.convert_to_float(pk.convert_int8_model_to_inference_mode(model))
    assert list(model.state_dict()) == list(original.state_dict()) and type(model[0]) is nn.Linear
    for new, old in zip(model.parameters(), original.parameters(), strict=True):
        assert (new.dtype, new.device, new.requires_grad) == (old.dtype, old.device, old.requires_grad)
        assert relative_error(new, old) < 0.01


@pytest.mark.parametrize("name", ["config", "weight_scale", "_inference_weights", "multiply"])
def test_an_attribute_that_the_int8_layer_needs_is_never_overwritten(name):
    model = mlp()
    model[0].register_buffer(name, torch.ones(()))
    assert pk.convert_to_int8(model).skipped == {"0": f"it has an attribute of its own named {name}"}


@pytest.mark.parametrize("wrap", [torch.compile, checkpoint_wrapper])
def test_a_wrapped_head_is_still_a_head(wrap):
    report = pk.convert_to_int8(holder(body=wrap(nn.Linear(8, 8)), head=wrap(nn.Linear(8, 8))))
    assert len(report.converted) == 1 and list(report.skipped.values()) == ["output head"]


def test_the_report_says_that_it_is_not_the_model():
    report = pk.convert_to_int8(nn.Linear(8, 8))
    with pytest.raises(TypeError, match="in place"):
        report(torch.ones(8))
    with pytest.raises(AttributeError, match="in place"):
        report.eval()
    assert copy.deepcopy(report) == report


@pytest.mark.parametrize("failing", range(5))
@pytest.mark.parametrize("kernel", ["quantize", "dequantize"])
def test_a_conversion_that_fails_halfway_can_be_tried_again(kernel, failing, monkeypatch):
    def steps(model):
        yield lambda: pk.convert_int8_model_to_inference_mode(model)
        yield lambda: pk.convert_to_float(model)

    def fail_once(*args):
        if next(calls) == failing:
            raise torch.OutOfMemoryError
        return original(*args)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = holder(cross=nn.MultiheadAttention(8, 2, kdim=4, vdim=4), encoder=encoder)
    pk.convert_to_int8(model)
    expected, calls, original, failures = (
        copy.deepcopy(model),
        itertools.count(),
        getattr(pk.kernels, kernel),
        0,
    )
    for step in steps(expected):
        step()
    monkeypatch.setattr(pk.kernels, kernel, fail_once)
    for step in steps(model):
        try:
            step()
        except torch.OutOfMemoryError:
            failures += 1
            step()
    assert (
        failures == 1
        and repr(model) == repr(expected)
        and list(model.state_dict()) == list(expected.state_dict())
    )
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert encoder.use_nested_tensor and not any(m._forward_pre_hooks for m in model.modules())


MARKS = {
    "module": pk.mark_experts,
    "parameters": lambda layer: pk.mark_experts(layer.parameters()),
    "DeepSpeed": lambda layer: [setattr(p, "allreduce", False) for p in layer.parameters()],
}


@pytest.mark.parametrize("mark", MARKS)
def test_expert_marks_survive_every_conversion(mark, tmp_path):
    def marked():
        model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8))
        MARKS[mark](model[0])
        return model

    def through_codes(model):
        pk.convert_int8_model_to_inference_mode(model)
        assert module_mark(model[0]) and not module_mark(model[1])  # So ranks keep their own codes.
        return pk.convert_to_float(copy.deepcopy(model).to(torch.bfloat16))

    pk.convert_to_int8(model := marked())
    pk.save_int8(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = marked()
    for result in (
        through_codes(model),
        through_codes(pk.load_int8(empty, tmp_path / "model.safetensors")),
        pk.replace_linear(marked(), pk.Int8Linear, ["0", "1"], copy_weights=False),
    ):
        assert [pk.is_expert(p) for p in result.parameters()] == [True, False, False]
