"""Models that diffusers loaded from ComfyUI's files, and diffusers' own features on int8 models."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from safetensors.torch import save_file

import precision_kit as pk
from tests.helpers import relative_error
from tests.int8.test_comfy_files import as_tensor, their_state

diffusers = pytest.importorskip("diffusers")
Flux = diffusers.FluxTransformer2DModel
CONVROT = pk.Int8Config(rotate="convrot")
GROUPS = {
    "transformer_blocks.0.attn.to_q": 64,
    "transformer_blocks.0.attn.to_k": 16,
    "transformer_blocks.0.attn.to_v": 0,
    "transformer_blocks.0.ff.net.2": 256,
    "single_transformer_blocks.0.proj_out": None,
}


def flux():
    torch.manual_seed(0)
    return Flux(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=32, num_attention_heads=2,
        joint_attention_dim=16, pooled_projection_dim=16, axes_dims_rope=(8, 12, 12),
    ).eval()  # fmt: skip


def int8_flux(inference=True, config=None):
    pk.convert_to_int8(model := flux(), config=config)
    return pk.convert_int8_model_to_inference_mode(model) if inference else model


def run(model):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 9, 16), (2, 5, 16), (2, 16), (2,), (9, 3), (5, 3)
    return model(*(torch.randn(shape, generator=generator).to(model.dtype) for shape in shapes)).sample


def from_file(folder, state=None):
    flux().save_config(folder)
    if state is not None:
        save_file(state, folder / "int8.safetensors")
    config = diffusers.ComfyQuantizationConfig()
    return Flux.from_single_file(
        str(folder / "int8.safetensors"), config=str(folder), quantization_config=config
    )


def with_lora(model):
    generator, lora = torch.Generator().manual_seed(1), {}
    for name, layer in model.named_modules():
        if name.endswith(("to_q", "to_v", "proj_mlp", "net.2")):
            for part, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4))):
                lora[f"transformer.{name}.lora_{part}.weight"] = torch.randn(shape, generator=generator) * 0.2
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler=scheduler, transformer=model, **absent)
    pipeline.load_lora_weights(lora)
    return pipeline


@pytest.mark.parametrize("adapters_first", [False, True])
def test_their_layers_are_taken_over_and_train_a_lora(adapters_first, tmp_path):
    state = their_state(exact := flux(), GROUPS)
    model = from_file(tmp_path, state)
    layers = {name: model.get_submodule(name) for name in GROUPS}
    if adapters_first:
        with_lora(model)
    expected, report = run(model), pk.convert_to_int8(model)
    assert {name.removesuffix(".base_layer") for name in report.converted} == set(GROUPS)
    assert report.skipped["x_embedder"] == "in float in its file"
    for name, layer in layers.items():
        assert type(layer) is pk.Int8Linear and torch.equal(layer.weight_int8, state[f"{name}.weight"])
        assert (layer.weight_scale == state[f"{name}.weight_scale"].flatten()).all()
    assert relative_error(run(model), expected) < 0.01
    assert not hasattr(model, "hf_quantizer")

    gradients = []
    for each in (model.float(), exact):
        if each is exact or not adapters_first:
            with_lora(each)
        adapters = [p.requires_grad_() for name, p in each.named_parameters() if "lora_" in name]
        gradients.append(torch.cat([g.flatten() for g in torch.autograd.grad(run(each)[0, 0, 0], adapters)]))
    assert relative_error(*gradients) < 0.05
    with pytest.raises(ValueError, match="no place for adapters"):
        pk.save_int8(model, tmp_path / "other.safetensors", format="comfy")


def test_files_name_the_way_out_for_their_layers_adapters_and_state_dicts(tmp_path):
    model, path = from_file(tmp_path, their_state(flux(), GROUPS)), tmp_path / "int8.safetensors"
    pk.convert_to_int8(model, exclude="*.to_q")
    for call in (pk.save_int8, pk.load_int8):
        with pytest.raises(ValueError, match=r"to_q.*take them over with convert_to_int8"):
            call(model, path)
    with pytest.raises(ValueError, match="load the file before you add adapters"):
        pk.load_int8(with_lora(flux()).transformer, path)
    with pytest.raises(RuntimeError, match="ComfyUI's format: read its file with load_int8"):
        int8_flux().load_state_dict(their_state(flux(), GROUPS))


def test_diffusers_renames_the_layers_of_an_original_file(tmp_path):
    config = {"num_attention_heads": 2, "attention_head_dim": 32, "text_dim": 16, "ffn_dim": 64}
    wan = diffusers.WanTransformer3DModel(**config, num_layers=1)
    state = their_state(wan, {"blocks.0.attn1.to_q": 64})
    original = {k.replace("attn1.to_q", "self_attn.q").replace("norm2", "norm3"): t for k, t in state.items()}
    save_file(original, path := tmp_path / "wan.safetensors")
    wan.save_config(tmp_path)
    with pytest.raises(ValueError, match="from_single_file"):
        pk.load_int8(wan, path)
    config = diffusers.ComfyQuantizationConfig()
    model = type(wan).from_single_file(str(path), config=str(tmp_path), quantization_config=config)
    assert pk.convert_to_int8(model).converted == ["blocks.0.attn1.to_q"]
    assert torch.equal(model.blocks[0].attn1.to_q.weight_int8, state["blocks.0.attn1.to_q.weight"])


def test_another_format_is_refused_unless_it_is_excluded(tmp_path):
    name, state = "single_transformer_blocks.0.proj_mlp", their_state(flux(), GROUPS)
    state[f"{name}.weight"] = state[f"{name}.weight"].to(torch.float8_e4m3fn)
    state[f"{name}.weight_scale"] = torch.ones(())
    state[f"{name}.comfy_quant"] = as_tensor({"format": "float8_e4m3fn"})
    model = from_file(tmp_path, state)
    with pytest.raises(ValueError, match=r"proj_mlp' has the format 'float8_e4m3fn'.*exclude"):
        pk.convert_to_int8(model)
    assert not any(isinstance(module, pk.Int8Linear) for module in model.modules())
    assert set(pk.convert_to_int8(model, exclude=name).converted) == set(GROUPS) and model.is_quantized


@pytest.mark.parametrize("rotate", ["convrot", "convrot16", False])
def test_diffusers_serves_what_we_write(rotate, tmp_path):
    model = flux().bfloat16()
    pk.convert_to_int8(model, config=pk.Int8Config(rotate=rotate))
    pk.save_int8(model, tmp_path / "int8.safetensors", format="comfy")
    served = from_file(tmp_path)
    assert relative_error(run(served), run(model)) < 0.025  # They rotate and round their inputs in bf16.
    pk.convert_to_int8(served)
    assert torch.equal(run(served), run(model))


@pytest.mark.parametrize("inference", [False, True])
def test_loading_and_fusing_a_lora(inference):
    plain, ours = with_lora(flux()), with_lora(model := int8_flux(inference))
    before = run(model)
    assert relative_error(before, run(plain.transformer)) < 0.04 < relative_error(before, run(flux()))
    if inference:
        with pytest.raises(RuntimeError, match="convert_to_float"):
            ours.fuse_lora(lora_scale=0.5)
        assert torch.equal(run(model), before)
        pk.convert_to_float(model)
    for pipeline in (plain, ours):
        pipeline.fuse_lora(lora_scale=0.5)
        pipeline.unload_lora_weights()
    assert relative_error(run(model), run(plain.transformer)) < 0.04


@pytest.mark.parametrize("inference", [False, True])
def test_fused_projections_stay_in_int8(inference, tmp_path):
    original = int8_flux(inference, CONVROT)
    expected = run(original)
    for model in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        model.fuse_qkv_projections()
        attention = model.transformer_blocks[0].attn
        assert attention.to_qkv.is_inference == attention.to_added_qkv.is_inference == inference
        assert relative_error(run(model), expected) < 1e-6
        assert not hasattr(original.transformer_blocks[0].attn, "to_qkv")
    with pytest.raises(ValueError, match="unfuse_qkv_projections"):
        pk.save_int8(model, tmp_path / "model.safetensors", format="comfy")
    model.unfuse_qkv_projections()
    assert torch.equal(run(model), expected)


@pytest.mark.parametrize("kind", ["self", "cross", "wan"])
def test_other_attention_classes_fuse_their_codes(kind):
    if kind == "wan":
        wan = diffusers.models.transformers.transformer_wan
        attention = wan.WanAttention(64, 2, 32, added_kv_proj_dim=48, cross_attention_dim_head=32)
    else:
        attention = diffusers.models.attention_processor.Attention(
            64, 48 if kind == "cross" else None, dim_head=8
        )
    pk.convert_to_int8(attention)
    pk.convert_int8_model_to_inference_mode(attention).fuse_projections()
    fused = attention.to_qkv if kind == "self" else attention.to_kv
    assert torch.equal(fused.weight_int8[-128:-64], attention.to_k.weight_int8)
    assert kind != "wan" or torch.equal(
        attention.to_added_kv.weight_int8[64:], attention.add_v_proj.weight_int8
    )


@pytest.mark.parametrize("cause", ["calibrated", "partly float"])
def test_projections_that_differ_are_not_fused(cause):
    model = flux()
    pk.convert_to_int8(model, exclude="single*.to_k" if cause == "partly float" else None)
    pk.convert_int8_model_to_inference_mode(model, calibrate=run if cause == "calibrated" else None)
    with pytest.raises(ValueError, match="Fuse the float model"):
        model.fuse_qkv_projections()
    assert not any(getattr(module, "fused_projections", False) for module in model.modules())


def test_a_saved_folder_opens_with_load_int8_and_from_pretrained_says_so(tmp_path):
    model = int8_flux(config=CONVROT)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    with pytest.raises(ValueError, match=r"precision_kit\.load_int8"):
        Flux.from_pretrained(tmp_path, low_cpu_mem_usage=False, ignore_mismatched_sizes=True)
    with torch.device("meta"):
        loaded = Flux.from_config(Flux.load_config(tmp_path))
    assert torch.equal(run(pk.load_int8(loaded, tmp_path)), run(model))
    pk.convert_to_float(loaded).save_pretrained(tmp_path / "float")
    assert torch.equal(run(Flux.from_pretrained(tmp_path / "float")), run(loaded))


def test_guards_leave_no_trace_and_keep_no_model_alive():
    model, attributes = int8_flux(), [set(vars(module)) for module in flux().modules()]
    assert type(model) is Flux
    assert [set(vars(m)) for m in pk.convert_to_float(copy.deepcopy(model)).modules()] == attributes
    gc.disable()
    try:
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", ["block_level", "leaf_level", "disk", "sequential", "buffers too"])
def test_offloading(kind, inference, tmp_path):
    import accelerate

    model, cpu = int8_flux(inference), torch.device("cpu")
    expected = run(model)
    if kind in ("sequential", "buffers too"):
        accelerate.cpu_offload(model, cpu, offload_buffers=kind == "buffers too")
        assert not inference or model.x_embedder.weight_int8.is_meta == (kind == "buffers too")
    else:
        options = {"offload_to_disk_path": str(tmp_path)} if kind == "disk" else {"offload_type": kind}
        model.enable_group_offload(cpu, num_blocks_per_group=1, **options)
        change = pk.convert_to_float if inference else pk.convert_int8_model_to_inference_mode
        with pytest.raises(ValueError, match="group offloading"):
            change(model)
    if kind == "disk":
        with pytest.raises(ValueError, match="group offloading"):
            pk.save_int8(model, tmp_path / "model.safetensors")
    with torch.no_grad():
        assert all(torch.equal(run(model), expected) for _ in range(2))


def test_layerwise_casting_leaves_the_codes_alone():
    model = int8_flux()
    expected, layer = run(model), model.transformer_blocks[0].attn.to_q
    buffers = list(layer.buffers())
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    assert relative_error(run(model), expected) < 0.03
    assert all(
        now is then for now, then in zip(layer.buffers(), buffers, strict=True)
    )  # Offloading lists them.
