"""Stacked experts in int8, against transformers' own loop over experts in float64."""

import copy
import io
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import precision_kit as pk
from tests.kernels.backends import backend_device  # noqa: F401

# ruff: noqa: F811

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
FAMILIES = {
    "mixtral": {"intermediate_size": 96, "num_key_value_heads": 2, "num_local_experts": 8},
    "qwen3_moe": {"moe_intermediate_size": 96, "num_key_value_heads": 2, "num_experts": 8},
    "gpt_oss": {"intermediate_size": 96, "num_key_value_heads": 2, "num_local_experts": 8, "head_dim": 32},
    "deepseek_v3": {
        "moe_intermediate_size": 96, "n_routed_experts": 8, "n_group": 2, "topk_group": 1,
        "first_k_dense_replace": 0, "num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32,
        "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16,
    },
}  # fmt: skip
IDS = torch.arange(32).view(2, 16)
RECIPES = [
    {},
    {"grad_weight": True},
    {"grad_input": False, "save_int8_input": True},
    {"rotate": False, "weight_scale": "tensor"},
]
both_layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])


def build(family, **sizes):
    sizes = SIZES | FAMILIES[family] | sizes
    config = transformers.AutoConfig.for_model(family, **sizes, num_experts_per_tok=2)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


def experts_of(family, **sizes):
    experts = build(family, **sizes).model.layers[0].mlp.experts
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.1)
    return experts


def routed(tokens=40, device="cpu"):
    """Inputs that leave the first and the last expert without a token."""
    weights, index = torch.rand(tokens, 6, device=device).topk(2)
    return torch.randn(tokens, 64, device=device), index + 1, weights


def results(experts, x, index, weights):
    """The output, and the gradients of the input, the routing weights and each parameter."""
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    out = experts(x, index, weights)
    grad = torch.arange(out.numel(), device=x.device).sin().view_as(out).to(out.dtype)
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    return out, *torch.autograd.grad(out, (x, weights, *trained), grad)


def exact_results(experts, x, index, weights):
    return results(
        copy.deepcopy(experts).cpu().double(), x.cpu().double(), index.cpu(), weights.cpu().double()
    )


def error(actual, expected):
    return float((actual.detach().cpu() - expected.detach()).norm() / expected.detach().norm())


def for_inference(model, **options):
    pk.convert_to_int8(model, **options)
    return pk.convert_int8_model_to_inference_mode(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_converts_trains_and_reloads_on_meta(family, tmp_path):
    model = build(family)
    keys, parameters = list(model.state_dict()), list(model.parameters())
    report = pk.convert_to_int8(model)
    assert report.share > 0.9 and "model.layers.0.mlp.experts" in report.converted
    assert set(report.skipped.values()) == {"MoE router", "output head"}
    assert list(model.state_dict()) == keys and all(
        map(torch.Tensor.is_set_to, model.parameters(), parameters)
    )
    errors = {layer.name: layer for layer in pk.int8_error_report(model, IDS)}
    assert errors["model.layers.0.mlp.experts"].calls == 2
    assert all(0 < layer.error < 0.02 for layer in errors.values())

    optimizer, losses = torch.optim.Adam(model.model.layers[0].mlp.experts.parameters(), 1e-2), []
    for _ in range(8):
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.3

    expected = model(IDS).logits
    pk.save_int8(model, tmp_path / "model.safetensors")
    pk.convert_int8_model_to_inference_mode(model)
    with torch.device("meta"):
        empty = build(family)
    for served in (model, pk.load_int8(empty, tmp_path / "model.safetensors")):
        assert torch.equal(served(IDS).logits, expected)
        assert (
            sum(tensor.nbytes for tensor in (*served.parameters(), *served.buffers())) == report.bytes_after
        )


@pytest.mark.slow
def test_the_size_of_mixtral():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.MixtralConfig(), dtype=torch.bfloat16
        )
    report = pk.convert_to_int8(model)
    assert report.bytes_before > 93e9 and report.bytes_after < 49e9


@both_layouts
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: "-".join(recipe) or "default")
def test_outputs_and_gradients(device, family, recipe):
    experts, inputs = experts_of(family).to(device), routed(device=device)
    expected = exact_results(experts, *inputs)
    pk.convert_to_int8(experts, config=pk.Int8Config(**recipe))
    actual = results(experts, *inputs)
    assert all(1e-4 < error(*pair) < 0.035 for pair in zip(actual[:4], expected, strict=False))
    assert all(error(*pair) < 0.035 for pair in zip(actual, expected, strict=True))
    assert not any(grad[[0, 7]].any() for grad in actual[3:])

    pk.convert_int8_model_to_inference_mode(experts)
    frozen = results(experts, *inputs)
    assert torch.equal(frozen[0], actual[0]) and error(frozen[1], expected[1]) < 0.035


@pytest.mark.parametrize(("family", "recipe"), [("mixtral", RECIPES[1]), ("gpt_oss", RECIPES[2])])
def test_every_backend_and_its_plans(backend_device, family, recipe):
    experts = experts_of(family, num_local_experts=2, intermediate_size=32).to(backend_device)
    x, weights = torch.randn(5, 64, device=backend_device), torch.rand(5, 1, device=backend_device)
    index = torch.tensor([[1], [0], [1], [1], [0]], device=backend_device)
    expected = exact_results(experts, x, index, weights)
    pk.convert_to_int8(experts, config=pk.Int8Config(**recipe))
    first = results(experts, x, index, weights)
    assert all(error(*pair) < 0.035 for pair in zip(first, expected, strict=True))
    results(experts, x, 0 * index, weights)  # The plans are recorded on another routing.
    assert all(map(torch.equal, results(experts, x, index, weights), first))
    assert torch.equal(pk.convert_int8_model_to_inference_mode(experts)(x, index, weights), first[0])


@pytest.mark.parametrize("count", [4, 64])
def test_the_launches_do_not_depend_on_the_number_of_experts(count):
    pytest.importorskip("triton")
    from precision_kit.kernels.triton.compile_only import compile_only

    experts, (x, index, weights) = experts_of("mixtral", num_local_experts=count).bfloat16(), routed(8)
    pk.convert_to_int8(experts)
    with compile_only(90) as launches, pk.int8_backend("triton"):
        results(experts, x.bfloat16(), index % count, weights)
    forward, backward = (
        "quantize_rows quantize_rows grouped_gemm",
        "columns quantize_rows grouped_gemm outer_float",
    )
    names = " ".join(launch.kernel.removesuffix("_kernel") for launch in launches)
    assert names == f"{forward} {forward} {backward} {backward}"


@pytest.mark.cuda
def test_a_cuda_graph_follows_the_routing():
    if pk.int8_backend_for("cuda") != "triton":
        pytest.skip("needs the Triton backend")
    experts, inputs = for_inference(experts_of("mixtral").cuda()), routed(device="cuda")
    experts(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = experts(*inputs)
    for old, new in zip(inputs, routed(device="cuda"), strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(out, experts(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits(device, dtype, autocast):
    experts, (x, index, weights) = experts_of("gpt_oss").to(device), routed(device=device)
    expected = exact_results(experts, x, index, weights)
    if not autocast:
        experts, x = experts.to(dtype), x.to(dtype)
    pk.convert_to_int8(experts)
    with torch.autocast(x.device.type, dtype, enabled=autocast):
        actual = results(experts, x, index, weights)
    assert actual[0].dtype == x.dtype
    assert all(error(*pair) < 0.035 for pair in zip(actual, expected, strict=True))


@both_layouts
def test_experts_of_other_ranks_add_nothing(family):
    experts, (x, index, weights) = experts_of(family), routed()
    elsewhere = torch.rand(index.shape) < 0.4
    expected = exact_results(experts, x, index, weights * ~elsewhere)
    pk.convert_to_int8(experts)
    marks = torch.tensor([8, -1, 100])[torch.randint(3, index.shape)]
    out, grad_x, grad_weights, *grads = results(experts, x, torch.where(elsewhere, marks, index), weights)
    assert not grad_weights[elsewhere].any()
    assert all(
        error(*p) < 0.035 for p in zip((out, grad_x, *grads), (*expected[:2], *expected[3:]), strict=True)
    )


@both_layouts
def test_no_tokens_give_every_parameter_a_gradient_of_zeros(family):
    experts = experts_of(family)
    pk.convert_to_int8(experts)
    out, _, _, *grads = results(experts, *routed(0))
    assert out.shape == (0, 64) and all(grad.numel() and not grad.any() for grad in grads)


@use_experts_implementation(has_gate=False, is_transposed=True)
class Ungated(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(8, 64, 50) / 8)
        self.down_proj = nn.Parameter(torch.randn(8, 50, 64) / 8)
        self.act_fn, self.norm = nn.GELU(), nn.LayerNorm(64)
        nn.init.normal_(self.norm.bias)

    def _apply_post_expert_norm(self, rows, experts):
        return self.norm(rows) * (1 + experts[:, None])

    def forward(self, x, index, weights):
        rows = self.act_fn(torch.einsum("ti,tkio->tko", x, self.up_proj[index]))
        rows = torch.einsum("tki,tkio->tko", rows, self.down_proj[index])
        rows = self._apply_post_expert_norm(rows.flatten(0, 1), index.flatten()).view_as(rows)
        return (rows * weights[..., None]).sum(1)


def test_a_class_of_ones_own_with_no_gate_and_a_norm():
    experts, inputs = Ungated(transformers.PretrainedConfig(experts_implementation="eager")), routed()
    experts.has_post_expert_norm = True
    expected = exact_results(experts, *inputs)
    assert pk.convert_to_int8(experts).share == 1
    assert all(error(*pair) < 0.035 for pair in zip(results(experts, *inputs), expected, strict=True))
    assert not experts(inputs[0], inputs[1] + 8, inputs[2]).any()


def test_a_subclass_with_its_own_forward_stays_in_float():
    class Doubled(Ungated):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    model = nn.ModuleList([nn.Linear(4, 4), Doubled(transformers.PretrainedConfig())])
    reason = "Doubled has its own forward, which can call int8_grouped_mm"
    assert pk.convert_to_int8(model).skipped == {"1": reason}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"experts": False}, "stacked experts"),
        ({"exclude": "*.experts"}, "excluded"),
        ({"include": "*.q_proj"}, "not included"),
    ],
)
def test_leaving_them_in_float(options, reason):
    model = build("mixtral")
    experts, inputs = model.model.layers[0].mlp.experts, routed()
    expected = experts(*inputs)
    skipped = pk.convert_to_int8(model, **options).skipped
    reasons = [why for name, why in skipped.items() if ".experts" in name]
    assert reasons and all(reason in why for why in reasons)
    assert torch.equal(experts(*inputs), expected)


def test_they_stay_in_int8_whichever_implementation_the_model_asks_for():
    model = build("mixtral")
    pk.convert_to_int8(model)
    expected = model(IDS).logits
    model.set_experts_implementation("batched_mm")
    assert torch.equal(model(IDS).logits, expected)
    assert model.generate(IDS, max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (2, 18)


@both_layouts
def test_copies_state_dicts_and_the_way_back(family):
    original, inputs = experts_of(family), routed()
    experts = for_inference(copy.deepcopy(original))
    expected = experts(*inputs)
    from_codes, from_floats = copy.deepcopy(original), for_inference(experts_of(family))
    pk.convert_to_int8(from_codes)
    from_codes.load_state_dict(experts.state_dict())
    from_floats.load_state_dict(original.state_dict())
    for other in (pickle.loads(pickle.dumps(experts)), copy.deepcopy(experts), from_codes, from_floats):
        assert torch.equal(other(*inputs), expected)

    pk.convert_to_float(experts)
    assert type(experts) is type(original) and not experts._buffers
    assert experts.state_dict().keys() == original.state_dict().keys()
    assert all(error(value, original.state_dict()[key]) < 0.01 for key, value in experts.state_dict().items())


def test_a_function_written_for_linear_layers_leaves_them_in_float():
    report = pk.convert_to_int8(build("mixtral"), include=lambda layer, name: layer.in_features >= 64)
    assert "in_features" in report.skipped["model.layers.0.mlp.experts"]


def test_a_file_with_float_experts_still_loads(tmp_path):
    model = for_inference(build("mixtral"), experts=False)
    pk.save_int8(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = build("mixtral")
    assert torch.equal(pk.load_int8(empty, tmp_path / "model.safetensors")(IDS).logits, model(IDS).logits)
    converted = for_inference(build("mixtral"))
    converted.load_state_dict(model.state_dict())
    assert error(converted(IDS).logits, model(IDS).logits) < 0.02


@both_layouts
@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
@pytest.mark.parametrize("convert", [pk.convert_to_int8, for_inference])
def test_peft_trains_their_adapters(family, convert):
    config = peft.LoraConfig(
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        init_lora_weights=False,
    )
    base, grads = nn.ModuleDict({"experts": experts_of(family), "norm": nn.LayerNorm(1)}), []
    inputs, int8_base = routed(), copy.deepcopy(base)
    convert(int8_base)
    before = int8_base.experts(*inputs)
    for model in (base, int8_base):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, copy.deepcopy(config))
        keys = set(model.state_dict())
        grads.append(results(model.experts, *inputs))
        assert set(model.state_dict()) == keys
    assert len(grads[0]) == 3 + 4
    assert all(1e-4 < error(actual, expected) < 0.035 for expected, actual in zip(*grads, strict=True))
    with model.disable_adapter():
        assert torch.equal(model.experts(*inputs), before)
    if convert is for_inference:
        assert not any(tensor.dim() == 3 for tensor in model.state_dict().values())
        with pytest.raises(RuntimeError, match="convert_to_float"):
            model.merge_adapter()
    merged = pk.convert_to_float(model).merge_and_unload()
    assert error(merged.experts(*inputs), grads[0][0]) < 0.02


@both_layouts
def test_an_update_far_below_one_step_of_the_codes_reaches_the_output(family):
    model = for_inference(build(family))
    experts, inputs = model.model.layers[0].mlp.experts, routed()
    before = experts(*inputs)
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    model, changes = peft.get_peft_model(model, config), []
    assert torch.equal(model.get_submodule("model.model.layers.0.mlp.experts")(*inputs), before)
    for adapted in (model, pk.convert_to_float(copy.deepcopy(model))):
        wrapper = adapted.get_submodule("model.model.layers.0.mlp.experts")
        before = wrapper(*inputs)
        nn.init.constant_(wrapper.lora_B["default"].weight, 1e-5)
        changes.append(wrapper(*inputs) - before)
    assert error(*changes) < 0.05
    assert all(layer.error < 0.02 for layer in pk.int8_error_report(model, IDS))


def test_marks_clipping_and_checkpoints(tmp_path):
    model = build("mixtral")
    experts = model.model.layers[0].mlp.experts
    pk.convert_to_int8(model)
    model(IDS, labels=IDS).loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double().norm()
    pk.mark_experts(experts)
    assert pk.is_expert(experts.down_proj) and not pk.is_expert(model.lm_head.weight)
    torch.testing.assert_close(pk.clip_grad_norm_(model.parameters(), 1.0).double(), norm, rtol=1e-5, atol=0)
    pk.save_checkpoint(tmp_path / "checkpoint", model=model)
    other = build("mixtral")
    pk.convert_to_int8(other)
    pk.load_checkpoint(tmp_path / "checkpoint", model=other)
    assert torch.equal(other(IDS).logits, model(IDS).logits)


@pytest.mark.slow
def test_compiled_exported_and_checkpointed():
    experts, inputs = experts_of("gpt_oss"), routed()
    pk.convert_to_int8(experts)
    expected = results(experts, *inputs)
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(experts, inputs), buffer)
    buffer.seek(0)
    checkpointed = nn.ModuleList([experts])
    checkpointed.forward = lambda *args: torch.utils.checkpoint.checkpoint(
        experts, *args, use_reentrant=False
    )
    compiled = torch.compile(experts, backend="aot_eager", fullgraph=True)
    for module in (compiled, torch.export.load(buffer).module(), checkpointed):
        torch.testing.assert_close(results(module, *inputs), expected)
    pk.convert_int8_model_to_inference_mode(experts)
    torch.testing.assert_close(compiled(*inputs), expected[0])


def test_bad_input():
    experts, (x, index, weights) = experts_of("mixtral"), routed()
    with pytest.raises(TypeError, match="experts is 'no'"):
        pk.convert_to_int8(experts, experts="no")
    for_inference(experts)
    with pytest.raises(ValueError, match="has 63 features: it must have 64"):
        experts(x[:, 1:], index, weights)
    with pytest.raises(ValueError, match=r"\(40, 2\) and \(40, 1\)"):
        experts(x, index, weights[:, :1])
    with pytest.raises(TypeError, match=r"top_k_index is torch\.float32"):
        experts(x, weights, index)
    with pytest.raises(TypeError, match=r"input is torch\.float64"):
        experts(x.double(), index, weights)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(experts(x.requires_grad_(), index, weights).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="read-only"):
        experts.down_proj.zero_()
