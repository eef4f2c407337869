"""Converts small models of many architectures, and checks that what is reported as int8 runs in int8.

    python benchmarks/int8_sweep.py [NAME ...]

A name is LIBRARY/MODEL, such as transformers/llama. Each model has random weights, so nothing is downloaded.
It is converted with its convolutions, takes a backward pass, is converted for inference, saved, and loaded
into a model on `meta`. The exit status is 1 if any step fails.
"""

import argparse
import collections
import functools
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import precision_kit as pk
from precision_kit.samples import tensors_in

TOKENS = torch.arange(24).view(2, 12) * 5 % 90 + 3

DECODERS = """
apertus arcee biogpt bloom codegen cohere cohere2 ctrl deepseek_v2 deepseek_v3 diffllama ernie4_5 ernie4_5_moe
exaone4 falcon falcon_mamba gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj
granite granitemoe helium jamba jetmoe lfm2 llama mamba mamba2 minimax mistral mixtral mpt nemotron olmo olmo2
olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next rwkv seed_oss smollm3 stablelm
starcoder2 xglm
"""
ENCODERS = """
albert bert big_bird convbert data2vec-text deberta deberta-v2 distilbert electra ernie fnet megatron-bert
mobilebert modernbert mpnet rembert roberta roformer xlm-roberta xlnet
"""
ENCODER_DECODERS = "bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus switch_transformers t5 umt5"
IMAGE_ENCODERS = "beit clip_vision_model deit dinov2 siglip_vision_model vit"
AUDIO_ENCODERS = "hubert wav2vec2 wavlm"

# Each is set on the configs that have it.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "attention_hidden_size"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "dff", "d_inner", "ffn_hidden_size"], 128),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim", "vocab_size"], 128),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "kv_channels", "kv_lora_rank", "q_lora_rank"], 16),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rotary_dim"], 16),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "pad_token_id"], 1),
    **dict.fromkeys(["word_embed_proj_dim", "input_embedding_size", "pooler_hidden_size"], 64),
    **{"num_experts_per_tok": 2, "image_size": 32, "patch_size": 8, "conv_dim": (16,) * 7},
    **dict.fromkeys(["layerdrop", "encoder_layerdrop", "decoder_layerdrop", "mask_time_prob"], 0.0),
}
SPECIAL_SIZES = {
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 16},
    "qwen3_next": {"full_attention_interval": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 2},
    "big_bird": {"attention_type": "original_full"},
}

VIT = {"img_size": 32, "patch_size": 8, "depth": 2}
SWIN = {"img_size": 32, "window_size": 4, "depths": (2, 2), "num_heads": (2, 4), "embed_dim": 32}
TIMM = {
    **dict.fromkeys(["vit_tiny_patch16_224", "deit3_small_patch16_224", "eva02_tiny_patch14_224"], VIT),
    **dict.fromkeys(["cait_xxs24_224", "xcit_nano_12_p8_224", "vit_relpos_small_patch16_224"], VIT),
    **dict.fromkeys(["swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"], SWIN),
    "beit_base_patch16_224": {**VIT, "embed_dim": 96},
    "vit_base_patch16_siglip_224": {**VIT, "embed_dim": 96},
    **{name: {"img_size": 32} for name in ("mixer_s16_224", "resmlp_12_224", "gmlp_ti16_224")},
    **{name: {} for name in ("convnext_atto", "convnextv2_atto", "edgenext_xx_small", "efficientnet_b0")},
    **{
        name: {} for name in ("mobilenetv4_conv_small", "pvt_v2_b0", "regnety_002", "resnet10t", "test_nfnet")
    },
    **{name: {} for name in ("mambaout_femto", "efficientvit_b0", "repvit_m0_9")},
}
TORCHVISION = {
    "SwinTransformer": ([4, 4], 32, [2, 2], [2, 4], [4, 4]),
    "VisionTransformer": (32, 8, 2, 4, 64, 128),
    **dict.fromkeys(["resnet18", "mobilenet_v3_small", "convnext_tiny", "shufflenet_v2_x0_5"], ()),
    **dict.fromkeys(["squeezenet1_1", "mnasnet0_5", "swin_v2_t"], ()),
}
OPEN_CLIP = {"CLIP": {}, "CustomTextCLIP": {"attentional_pool": True, "attn_pooler_heads": 2}, "CoCa": {}}


class Architecture(NamedTuple):
    build: Callable[[], nn.Module]
    args: tuple = ()
    kwargs: dict = {}  # noqa: RUF012


def from_transformers(kind, auto_class):
    import transformers

    transformers.logging.set_verbosity_error()
    defaults = transformers.AutoConfig.for_model(kind)
    names = {name: defaults.attribute_map.get(name, name) for name in SIZES}
    sizes = {names[name]: size for name, size in SIZES.items() if names[name] in vars(defaults)}
    config = transformers.AutoConfig.for_model(kind, **sizes | SPECIAL_SIZES.get(kind, {}))
    return getattr(transformers, auto_class).from_config(config)


def from_timm(name):
    import timm

    return timm.create_model(name, num_classes=10, **TIMM[name])


def from_torchvision(name):
    import torchvision

    return getattr(torchvision.models, name)(*TORCHVISION[name], num_classes=10)


def from_open_clip(name):
    import open_clip

    vision = {
        "image_size": 32,
        "patch_size": 8,
        "width": 64,
        "head_width": 16,
        "layers": 2,
        **OPEN_CLIP[name],
    }
    text = {"context_length": 12, "vocab_size": 128, "width": 64, "heads": 4, "layers": 2}
    if name != "CoCa":
        return getattr(open_clip, name)(64, vision, text)
    tokens = {"output_tokens": True}
    return open_clip.CoCa(64, text, text | tokens | {"embed_cls": True}, vision | tokens)


def architectures():
    images, audio = (torch.linspace(0, 9000, 2 * size).sin() for size in (3 * 32 * 32, 4000))
    images, audio, found = images.view(2, 3, 32, 32), audio.view(2, -1), {}
    for kinds, auto_class, args, kwargs in (
        (DECODERS, "AutoModelForCausalLM", (TOKENS,), {"use_cache": False}),
        (ENCODERS, "AutoModel", (TOKENS,), {}),
        (ENCODER_DECODERS, "AutoModelForSeq2SeqLM", (TOKENS,), {"decoder_input_ids": TOKENS}),
        (IMAGE_ENCODERS, "AutoModel", (images,), {}),
        (AUDIO_ENCODERS, "AutoModel", (audio,), {}),
    ):
        for kind in kinds.split():
            build = functools.partial(from_transformers, kind, auto_class)
            found[f"transformers/{kind}"] = Architecture(build, args, kwargs)
    for library, names, build, args in (
        ("timm", TIMM, from_timm, (images,)),
        ("torchvision", TORCHVISION, from_torchvision, (images,)),
        ("open_clip", OPEN_CLIP, from_open_clip, (images, TOKENS)),
    ):
        found |= {f"{library}/{name}": Architecture(functools.partial(build, name), args) for name in names}
    return found


class Result(NamedTuple):
    share: float
    error: float  # Of the output, relative to the float model's.
    faults: list[str]


def check(architecture, folder):
    """Take one architecture through every step."""
    build, args, kwargs = architecture

    def run(model):
        outputs = tensors_in(model(*args, **kwargs))
        return next(tensor for tensor in outputs if tensor.is_floating_point())

    torch.manual_seed(0)
    model, faults = build().eval(), []
    for parameter in model.parameters():  # A layer that starts at zero would hide the ones before it.
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    called = set()
    hooks = [m.register_forward_hook(lambda m, *_: called.add(m)) for m in model.modules()]
    expected = run(model)
    used = torch.autograd.grad(
        expected.square().sum(), list(model.requires_grad_().parameters()), allow_unused=True
    )
    used = {p for p, grad in zip(model.parameters(), used, strict=True) if grad is not None}
    for hook in hooks:
        hook.remove()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", pk.PrecisionKitWarning)
        report = pk.convert_to_int8(model, convolutions=True)
        layers = {name: model.get_submodule(name) for name in report.converted}
        weights = {name: used.intersection(layer.parameters(False)) for name, layer in layers.items()}
        # A layer that the float model does not use on this input, such as an idle expert, cannot run.
        if idle := [
            n
            for n in pk.int8_error_report(model, *args, **kwargs).never_called
            if weights[n] or layers[n] in called
        ]:
            faults.append(f"reported as int8 and not run in int8: {', '.join(idle[:3])}")

        out = run(model)
        out.square().sum().backward()
        if not all(p.grad is not None and p.grad.isfinite().all() for p in used):
            faults.append("a gradient is missing or not finite")
        with torch.no_grad():
            out = run(model)
            if not torch.equal(run(pk.convert_int8_model_to_inference_mode(model)), out):
                faults.append("the inference conversion changed the output")
            pk.save_int8(model, folder / "model.safetensors")
            with torch.device("meta"):
                empty = build().eval()
            if not torch.equal(run(pk.load_int8(empty, folder / "model.safetensors")), out):
                faults.append("the reloaded model's output differs")
    faults += {str(w.message) for w in caught if issubclass(w.category, pk.PrecisionKitWarning)}
    return Result(report.share, ((out - expected).norm() / expected.norm()).item(), faults)


def main():
    known = architectures()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(known), help="by default, all of them")
    names = parser.parse_args().names
    if unknown := set(names) - set(known):
        parser.error(f"unknown model {unknown.pop()!r}: choose from {', '.join(known)}")

    results = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            try:
                result = check(known[name], Path(folder))
            except Exception as error:  # One model's crash is a finding, and must not hide the others'.
                result = Result(0, float("nan"), [f"crashed: {error!r}"])
            results[name.partition("/")[0]].append(result)
            verdict = "; ".join(result.faults) or "ok"
            print(
                f"{name:<42}{result.share:>7.1%} in int8, error {result.error:>6.2%}: {verdict}", flush=True
            )

    print("\n| Library | Architectures | Passed | Median share in int8 | Median output error |")
    print("|---|---|---|---|---|")
    for library, rows in results.items():
        share, error = (statistics.median(column) for column in list(zip(*rows, strict=True))[:2])
        print(
            f"| {library} | {len(rows)} | {sum(not row.faults for row in rows)} | {share:.1%} | {error:.2%} |"
        )
    return int(any(row.faults for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
