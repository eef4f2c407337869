"""Real architectures, from the libraries that define them."""

import contextlib
import copy
import pickle

import accelerate
import huggingface_hub.constants
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import precision_kit as pk
from tests.helpers import relative_error

TOKENS = torch.arange(24).view(2, 12) * 5 % 50
IMAGES = torch.linspace(0, 900, 2 * 3 * 16 * 16).sin().view(2, 3, 16, 16)
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=48, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=50,
        d_model=32,
        num_mel_bins=16,
        max_source_positions=24,
        pad_token_id=0,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    return transformers.WhisperForConditionalGeneration(config)


def wavlm():
    config = transformers.WavLMConfig(
        **SIZES, conv_dim=[8], conv_stride=[64], conv_kernel=[64], layerdrop=0.0, mask_time_prob=0.0
    )
    return transformers.WavLMForCTC(config)


def swin():
    return torchvision.models.SwinTransformer([4, 4], 16, [1, 1], [2, 2], [2, 2], 2, 0, 0, 0, 5)


def convnext():
    return timm.models.ConvNeXt(3, 5, output_stride=8, depths=(1,) * 4, dims=(16,) * 4, ls_init_value=1)


def vit():
    return timm.models.VisionTransformer(16, 8, num_classes=5, embed_dim=32, depth=2, num_heads=2)


def beit():
    return timm.models.Beit(16, 8, num_classes=5, embed_dim=32, depth=1, num_heads=2, head_init_scale=1)


def clip():
    vision = {"image_size": 16, "patch_size": 8, "width": 32, "head_width": 16, "layers": 1}
    text = {"context_length": 12, "vocab_size": 50, "width": 32, "heads": 2, "layers": 1}
    return pytest.importorskip("open_clip").CLIP(16, vision, text)


def run(model, device="cpu"):
    tokens, images = TOKENS.to(device), IMAGES.to(device)
    if hasattr(model, "encode_image"):
        return torch.cat([model.encode_image(images), model.encode_text(tokens)])
    if isinstance(model, transformers.T5ForConditionalGeneration):
        return model(tokens, decoder_input_ids=tokens).logits
    if isinstance(model, transformers.WhisperForConditionalGeneration):
        return model(images.view(2, 16, 48), decoder_input_ids=tokens).logits
    if isinstance(model, transformers.WavLMForCTC):
        return model(images.flatten(1)).logits
    return model(tokens).logits if hasattr(model, "config") else model(images)


# For each: how many layers convert, and some of what stays in float.
MODELS = {
    gpt2: (8, {"lm_head": "output head, tied to transformer.wte.weight"}),
    llama: (14, {"lm_head": "output head"}),
    bert: (13, {"cls.predictions.decoder": "output head"}),
    mixtral: (10, {"model.layers.0.mlp.gate": "router"}),
    t5: (16, {"lm_head": "output head"}),
    whisper: (16, {"proj_out": "output head", "model.encoder.conv1": "convolution"}),
    wavlm: (7, {"wavlm.encoder.layers.0.attention.q_proj": "never calls it"}),
    swin: (9, {"head": "output head"}),
    convnext: (8, {"head.fc": "output head"}),
    vit: (8, {"patch_embed.proj": "convolution", "head": "output head"}),
    beit: (4, {"head": "output head"}),
    clip: (8, {"text_projection": "float"}),
}


@pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)
def test_convert_train_freeze_and_reload(build, tmp_path, device):
    model, (count, skipped) = build().to(device).eval(), MODELS[build]
    keys, expected = list(model.state_dict()), run(model, device)
    report = pk.convert_to_int8(model)
    assert len(report.converted) == count and list(model.state_dict()) == keys
    assert all(reason in report.skipped[name] for name, reason in skipped.items())
    assert not any("embedding" in name or "token" in name for name in report.skipped)
    assert 0 < relative_error(run(model, device), expected) < 0.03

    wrapper = nn.ModuleList([model])
    wrapper.forward = lambda: run(model, device)
    assert pk.int8_error_report(wrapper).never_called == []

    weights = [next(model.get_submodule(name).parameters()) for name in report.converted]
    before = [weight.clone() for weight in weights]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    F.mse_loss(run(model.train(), device), torch.randn_like(expected)).backward()
    optimizer.step()
    assert not any(map(torch.equal, weights, before))

    trained = run(model.eval(), device)
    pk.convert_int8_model_to_inference_mode(model)
    assert torch.equal(run(model, device), trained)
    pk.save_int8(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        empty = build()
    for fresh in (empty, build().to(device)):
        pk.load_int8(fresh.eval(), tmp_path / "model.safetensors", device=device)
        assert torch.equal(run(fresh, device), trained)


@pytest.mark.parametrize("sizes", [(64, 64), (24, 40)])
def test_conv1d(sizes, device):
    original, x = Conv1D(*sizes).to(device), torch.randn(2, 9, sizes[1], device=device)
    layer = copy.deepcopy(original)
    pk.convert_to_int8(layer)
    for module in (original, layer):
        module(x).square().sum().backward()
    assert relative_error(layer(x), original(x)) < 0.02
    assert relative_error(layer.weight.grad, original.weight.grad) < 0.02

    frozen = pickle.loads(pickle.dumps(pk.convert_int8_model_to_inference_mode(copy.deepcopy(layer))))
    assert isinstance(frozen, Conv1D) and torch.equal(frozen(x), layer(x))
    assert repr(frozen) == f"Int8Conv1D(nf={sizes[0]}, nx={sizes[1]}, inference=True)"
    assert frozen.weight.shape == original.weight.shape
    assert relative_error(frozen.weight, original.weight) < 0.01
    assert type(pk.convert_to_float(frozen)) is Conv1D and relative_error(frozen(x), original(x)) < 0.01


def test_replace_linear_sends_conv1d_to_convert_to_int8():
    with pytest.raises(ValueError, match="convert_to_int8"):
        pk.replace_linear(gpt2(), pk.Int8Linear)


def test_an_included_tied_head_reloads(tmp_path):
    model = gpt2().eval()
    pk.convert_to_int8(model, include="lm_head")
    pk.save_int8(model, tmp_path / "model.safetensors")
    assert torch.equal(run(pk.load_int8(gpt2().eval(), tmp_path / "model.safetensors")), run(model))


def test_a_parent_that_reads_the_weights_dtype_does_not_dequantize(monkeypatch):
    model = t5().eval()  # Its feed-forward block reads `wo.weight.dtype` on each call.
    pk.convert_to_int8(model)
    expected = run(model)
    pk.convert_int8_model_to_inference_mode(model)
    monkeypatch.setattr("precision_kit.kernels.dequantize", None)
    assert torch.equal(run(model), expected)


def test_open_clips_own_helpers_work_on_our_layers():
    open_clip, model = pytest.importorskip("open_clip"), clip().eval()
    open_clip.utils.replace_linear(model, pk.Int8Linear)
    expected = run(model)
    open_clip.utils.convert_int8_model_to_inference_mode(model)
    assert torch.equal(run(model), expected) and model.transformer.get_cast_dtype() == torch.float32
    assert model.bfloat16().transformer.get_cast_dtype() == torch.bfloat16


@pytest.mark.parametrize("build", [gpt2, llama], ids=lambda build: build.__name__)
def test_lora_trains_on_a_frozen_int8_base_and_merges_in_float(build):
    base = build().eval()
    pk.convert_to_int8(base)
    pk.convert_int8_model_to_inference_mode(base)
    config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=build is gpt2)
    model = peft.get_peft_model(base, config).eval()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, start, losses = torch.optim.Adam(adapters, lr=0.01), run(model), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert len(adapters) == 2 * MODELS[build][0] and all(adapter.grad.any() for adapter in adapters)
    assert losses[-1] < losses[0] - 0.1

    trained = run(model)
    with pytest.raises(RuntimeError, match="convert_to_float"):
        model.merge_adapter()
    merged = pk.convert_to_float(model).merge_and_unload()
    assert relative_error(run(merged), trained) < 0.02 < 0.2 < relative_error(start, trained)


def test_adapters_and_wrapped_heads_stay_in_float():
    base = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**SIZES))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    report = pk.convert_to_int8(model)
    assert len(report.converted) == 14 and set(report.skipped.values()) == {"LoRA adapter", "output head"}


@pytest.mark.slow
@pytest.mark.skipif(huggingface_hub.constants.HF_HUB_OFFLINE, reason="HF_HUB_OFFLINE is set")
def test_distilgpt2_is_four_times_closer_to_fp32_than_with_plain_row_scales():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    from pydoc_data.topics import topics

    tokens = torch.tensor([tokenizer(" ".join(topics["execmodel"].split())[:2000]).input_ids[:256]])

    @torch.no_grad()
    def log_probabilities():
        return model(tokens).logits[0].log_softmax(1)

    expected, divergences = log_probabilities(), []
    for config in (pk.Int8Config(), pk.Int8Config(rotate=False)):
        report = pk.convert_to_int8(model, config=config)
        assert len(report.converted) == 24
        assert report.skipped == {"lm_head": "output head, tied to transformer.wte.weight"}
        divergences.append(F.kl_div(log_probabilities(), expected, log_target=True, reduction="batchmean"))
        pk.convert_to_float(model)
    assert divergences[0] * 4 <= divergences[1]
    assert (
        model.lm_head.weight is model.transformer.wte.weight
        and report.bytes_after < 0.62 * report.bytes_before
    )


def test_an_encoder_inside_pefts_wrapper_converts_back_to_float():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    pk.convert_to_int8(encoder)
    pk.convert_to_float(peft.get_peft_model(encoder, peft.LoraConfig(target_modules=["linear1"])))
    assert encoder.use_nested_tensor and type(encoder.layers[0].linear2) is nn.Linear


def test_generation_with_a_cache_equals_generation_without(device):
    model, options = llama().to(device).eval(), {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 1}
    pk.convert_to_int8(model)
    expected = model.generate(TOKENS.to(device), use_cache=False, **options)
    pk.convert_int8_model_to_inference_mode(model)
    assert torch.equal(model.generate(TOKENS.to(device), **options), expected)


def test_save_pretrained(tmp_path):
    model = llama().eval()
    expected = run(model)
    pk.convert_to_int8(model)
    model.save_pretrained(tmp_path / "training")
    assert torch.equal(
        run(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "training")), expected
    )
    pk.convert_int8_model_to_inference_mode(model).save_pretrained(tmp_path)
    assert torch.equal(run(pk.load_int8(llama().eval(), tmp_path / "model.safetensors")), run(model))


def test_a_weight_that_is_read_through_pefts_wrapper_runs_in_int8():
    model = peft.get_peft_model(beit(), peft.LoraConfig(target_modules=["qkv"]))
    assert "base_model.model.blocks.0.attn.qkv.base_layer" in pk.convert_to_int8(model).converted
    assert pk.int8_error_report(model, IMAGES).never_called == []


def tiny(kind, **settings):
    sizes = SIZES if kind != "falcon" else {k: v for k, v in SIZES.items() if k != "intermediate_size"}
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
@pytest.mark.parametrize(
    ("kind", "settings"), [("falcon", {}), ("falcon_mamba", {}), ("rwkv", {"rescale_every": 1})]
)
def test_models_that_multiply_or_rescale_their_weights_themselves(kind, settings):
    model = tiny(kind, **settings)
    for weight in (p for p in model.parameters() if p.dim() == 2):
        nn.init.normal_(weight, std=0.1)
    expected, report = run(copy.deepcopy(model)), pk.convert_to_int8(model)
    assert report.converted == [n for n, m in model.named_modules() if isinstance(m, nn.Linear)][:-1]
    served = pk.convert_int8_model_to_inference_mode(copy.deepcopy(model))
    assert pk.int8_error_report(model, TOKENS).never_called == []
    assert 0 < relative_error(run(model), expected) < 0.03 and torch.equal(run(served), run(model))


@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
@pytest.mark.parametrize("kind", ["llama", "falcon", "falcon_mamba"])
@pytest.mark.parametrize("offloaded", [False, True])
def test_layers_under_accelerates_hooks(kind, offloaded):
    plain = tiny(kind)
    model, exact = copy.deepcopy(plain), run(plain)
    if offloaded:
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
        for layer in (m for m in model.modules() if isinstance(m, nn.Linear)):
            accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("cpu"))
    assert pk.convert_to_int8(model).converted == pk.convert_to_int8(plain).converted
    assert torch.equal(run(model), run(plain))
    if offloaded:
        with pytest.raises(ValueError, match="offloaded by accelerate"):
            pk.convert_int8_model_to_inference_mode(model)
        assert torch.equal(run(pk.convert_to_float(model)), exact)
    else:
        assert torch.equal(run(pk.convert_int8_model_to_inference_mode(model)), run(plain))


def inference_base(build):
    base = build().eval()
    pk.convert_to_int8(base)
    return pk.convert_int8_model_to_inference_mode(base)


@pytest.mark.parametrize("saved", ["o_proj", "mlp"])
def test_pefts_modules_to_save_train_whole_and_reload(saved, tmp_path):
    base = inference_base(llama)
    fresh, before = copy.deepcopy(base), run(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[saved]))
    model(TOKENS, labels=TOKENS).loss.backward()
    copies = [p for name, p in model.named_parameters() if "modules_to_save" in name and p.grad.any()]
    assert sum(p.numel() for p in copies) == 2 * (32 * 32 if saved == "o_proj" else 3 * 32 * 48)
    torch.optim.SGD(copies, lr=1).step()
    with model.disable_adapter():
        assert torch.equal(run(model), before)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(peft.PeftModel.from_pretrained(fresh, tmp_path)), run(model))


@pytest.mark.parametrize(
    ("build", "config"),
    [
        (llama, peft.LNTuningConfig(target_modules=["q_proj"])),
        (llama, peft.LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 2), (1, 2)])),
        (mixtral, peft.LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 2), (1, 2)])),
    ],
)
def test_peft_trains_as_much_of_the_layers_that_it_copies_as_in_float(build, config):
    def trained(base):
        model = peft.get_peft_model(base, copy.deepcopy(config))
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return sum(p.numel() for p in model.parameters() if p.grad is not None)

    assert trained(inference_base(build)) == trained(build())


@pytest.mark.parametrize("inference", [False, True])
def test_pefts_target_parameters_train_a_linear_layer(inference):
    base, targets = llama().eval(), ["v_proj.weight"]
    pk.convert_to_int8(base)
    if inference:
        pk.convert_int8_model_to_inference_mode(base)
    before, config = run(base), peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    with (
        pytest.warns(pk.PrecisionKitWarning, match="run in float") if inference else contextlib.nullcontext()
    ):
        model = peft.get_peft_model(base, config)
    parameters = dict(model.named_parameters())
    assert relative_error(run(model), before) < 0.02
    model(TOKENS, labels=TOKENS).loss.backward()
    trained = [p for name, p in parameters.items() if "lora_B" in name and p.grad.any()]
    assert len(trained) == 2 * len(targets) and dict(model.named_parameters()).keys() == parameters.keys()
    assert isinstance(base.model.layers[0].self_attn.q_proj, pk.Int8Linear)
