"""What int8 layers change in transformers and peft, and the private names of theirs that they use."""

import copy
import inspect
import re
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn

import precision_kit as pk
from precision_kit.int8.interop.patches import PRIVATE_NAMES
from tests.helpers import ROOT, relative_error, run_python
from tests.int8.test_models import gpt2, llama, run

HOMES = {
    "_apply_gate": "transformers.integrations.moe",
    "_apply_post_expert_norm": "transformers.integrations.moe",
    "_diffusers_hook": "diffusers.hooks.hooks",
    "_hf_hook": "accelerate.hooks",
    "ParamWrapper": "peft.tuners.lora.layer",
}


@pytest.mark.parametrize("name", [name for names in PRIVATE_NAMES.values() for name in names])
def test_each_private_name_is_still_in_use_there(name):
    module = pytest.importorskip(HOMES.get(name, "transformers.modeling_utils"))
    assert re.search(rf"[. ]{name}\b", inspect.getsource(module))


def test_the_list_has_every_private_name_of_theirs_that_we_use():
    paths = [
        *(ROOT / "precision_kit/int8").rglob("*.py"),
        ROOT / "precision_kit/integrations/transformers/quantizer.py",
    ]
    ours = "\n".join(path.read_text() for path in paths if path.name != "patches.py")
    modules = transformers.modeling_utils, transformers.integrations.moe, accelerate.hooks
    theirs = "\n".join(Path(module.__file__).read_text() for module in modules)
    used = set(re.findall(r'(?<!torch)[." ](_[a-z]\w*[a-z])\b', ours)) & set(
        re.findall(r"[. ](_[a-z]\w*[a-z])\b", theirs)
    )
    overridden = set(re.findall(r"def (_\w+)", ours)) | set(dir(nn.Linear(1, 1))) | {"_asdict"}
    assert used - overridden == {*PRIVATE_NAMES["transformers"], *PRIVATE_NAMES["accelerate"]}


@pytest.mark.slow
def test_only_the_integration_and_the_first_inference_layer_patch_anything():
    script = """
import torch, transformers, precision_kit as pk
cls, hooks = transformers.PreTrainedModel, torch.nn.modules.module._global_module_registration_hooks
before, count = dict(vars(cls)), len(hooks)
changed = lambda: [name for name, value in before.items() if vars(cls)[name] is not value]
layers = pk.Int8Linear(8, 8), pk.Int8Linear(8, 8)
assert changed() == [] and len(hooks) == count
for layer in layers:
    layer.prepare_for_eval()
assert changed() == ["save_pretrained"] and len(hooks) == count + 1
import precision_kit.integrations.transformers
assert sorted(changed()) == ["_finalize_model_loading", "save_pretrained"] and len(hooks) == count + 1
"""
    run_python("-c", script)


@pytest.mark.parametrize("form", ["training", "inference", "adapters first"])
def test_lora_on_attention(form):
    torch.manual_seed(0)
    base, x = nn.TransformerEncoderLayer(64, 2, 128, 0.0, batch_first=True), torch.randn(2, 4, 64)

    def adapted(base):
        torch.manual_seed(1)
        return peft.get_peft_model(
            base, peft.LoraConfig(target_modules=["self_attn"], init_lora_weights=False)
        )

    exact = adapted(copy.deepcopy(base))
    model = adapted(base) if form == "adapters first" else None
    pk.convert_to_int8(base)
    if form == "adapters first":
        with pytest.raises(ValueError, match="merge_and_unload"):
            pk.convert_int8_model_to_inference_mode(base)
    elif form == "inference":
        pk.convert_int8_model_to_inference_mode(base)
        with pytest.warns(pk.PrecisionKitWarning, match="run in float"):
            model = adapted(base)
    else:
        model = adapted(base)
    grad, grads = torch.randn_like(x), []
    for module in (model, exact):
        module(x).backward(grad)
        grads.append(torch.cat([p.grad.flatten() for n, p in module.named_parameters() if "lora_" in n]))
    assert relative_error(model(x), exact(x)) < 0.02 and relative_error(*grads) < 0.1


@pytest.mark.parametrize("build", [llama, gpt2])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_merge_has_the_dtype_of_the_rest_of_the_model(build, prepared):
    base = build().bfloat16().eval()
    pk.convert_to_int8(base)
    pk.convert_int8_model_to_inference_mode(base)
    base = peft.prepare_model_for_kbit_training(base) if prepared else base
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=build is gpt2)
    ).eval()
    expected, merged = run(model), pk.convert_to_float(model).merge_and_unload()
    assert {p.dtype for p in merged.parameters()} == {torch.float32 if prepared else torch.bfloat16}
    assert relative_error(run(merged), expected) < 0.05


def test_norms_in_fp32_do_not_widen_the_weights():
    model = nn.Sequential(nn.Linear(8, 8, bias=False).bfloat16(), nn.BatchNorm1d(8))
    pk.convert_to_int8(model)
    assert (
        pk.convert_to_float(pk.convert_int8_model_to_inference_mode(model))[0].weight.dtype == torch.bfloat16
    )


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_the_base_under_adapters_stays_frozen_in_float(config):
    base = llama()
    pk.convert_to_int8(base)
    pk.convert_int8_model_to_inference_mode(base)
    model, exact = (peft.get_peft_model(m, copy.deepcopy(config)) for m in (base, llama()))
    actual, expected = (
        {name for name, p in m.named_parameters() if p.requires_grad}
        for m in (pk.convert_to_float(model), exact)
    )
    assert actual == expected


def two_layers(inference=True):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    if inference:
        pk.convert_to_int8(model)
        pk.convert_int8_model_to_inference_mode(model)
    return model


@pytest.mark.parametrize("buffers", [False, True])
@pytest.mark.parametrize(("action", "inference"), [("load", False), ("load", True), ("to float", True)])
def test_an_offloaded_model_keeps_its_weights_and_says_so(action, inference, buffers, tmp_path):
    model, x, path = two_layers(inference), torch.randn(4, 8), tmp_path / "model.safetensors"
    expected = model(x)
    pk.save_int8(two_layers(), path)
    accelerate.cpu_offload(model, torch.device("cpu"), offload_buffers=buffers)
    with pytest.raises(ValueError, match=r"accelerate.*dispatch"):
        pk.load_int8(model, path) if action == "load" else pk.convert_to_float(model)
    assert torch.equal(model(x), expected)
