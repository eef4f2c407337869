"""Files whose keys are not the model's load as transformers, diffusers and peft would load them."""

import copy
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import precision_kit as pk
from tests.checkpoint.runs import assert_same, refused, state_of

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TEXT = {**SIZES, "vocab_size": 16, "num_key_value_heads": 1}
MODELS = {
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=12)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
}


def edit(file, change):
    save_file(change({key: value.clone() for key, value in load_file(file).items()}), file, {"format": "pt"})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_renamed_and_stacked_weights_keep_all_their_bits(tmp_path, name, file):
    first, second = MODELS[name](), MODELS[name]().bfloat16()
    first.save_pretrained(tmp_path)
    optimizer, rng = (
        pk.AmpOptimizer(torch.optim.SGD(second.parameters()), second, dtype=torch.bfloat16),
        torch.get_rng_state(),
    )
    result = pk.load_checkpoint(
        tmp_path / file, model=torch.nn.DataParallel(second), optimizer=optimizer, mode="pretrain"
    )
    assert not result.missing_keys + result.unexpected_keys and torch.equal(torch.get_rng_state(), rng)
    assert_same([optimizer.master(p).data for p in second.parameters()], [p.data for p in first.parameters()])


def test_what_transformers_would_report_is_still_refused(tmp_path):
    MODELS["mixtral"]().save_pretrained(tmp_path)
    file, run = tmp_path / "model.safetensors", {"model": MODELS["mixtral"]()}
    edit(file, lambda state: state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)})
    assert not pk.load_checkpoint(tmp_path, **run).unexpected_keys
    edit(file, lambda state: state | {"other": torch.ones(2)})
    refused(tmp_path, run, "the model lacks other")
    edit(file, lambda state: {key: value for key, value in state.items() if "experts.3.w1" not in key})
    refused(tmp_path, run, "gate_up_proj", strict=False)


def test_a_base_model_loads_under_a_new_head(tmp_path):
    first, second = MODELS["vit"]().vit, MODELS["vit"]()
    first.save_pretrained(tmp_path)
    refused(tmp_path, {"model": second}, "it lacks classifier.weight, classifier.bias")
    pk.load_checkpoint(tmp_path, model=second, strict=False)
    assert_same(second.vit.state_dict(), first.state_dict())


def test_an_int8_inference_model_takes_renamed_floats(tmp_path):
    first, second = MODELS["vit"](), MODELS["vit"]()
    first.save_pretrained(tmp_path)
    for model in (first, second):
        assert pk.convert_to_int8(model).converted
        pk.convert_int8_model_to_inference_mode(model)
    pk.load_checkpoint(tmp_path, model=second)
    assert_same(second.state_dict(), first.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    ],
)
def test_the_hubs_own_folders(name, cls):
    from huggingface_hub import hf_hub_download

    expected = getattr(hf, cls).from_pretrained(name)
    model = copy.deepcopy(expected)
    for param in model.parameters():
        param.data.zero_()
    pk.load_checkpoint(Path(hf_hub_download(name, "config.json")).parent, model=model)
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_diffusers_old_names_for_attention(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    first, second = (diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2) for _ in range(2))
    first.save_pretrained(tmp_path)
    old = lambda key: key.replace("to_q", "query").replace("to_out.0", "proj_attn")  # noqa: E731
    edit(next(tmp_path.glob("*.safetensors")), lambda state: {old(k): v for k, v in state.items()})
    pk.load_checkpoint(tmp_path, model=second)
    assert_same(second.state_dict(), first.state_dict())


def with_lora(seed, adapter="default", targets=("q_proj",), **options):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    base = MODELS["llama"]()
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=list(targets), init_lora_weights=False, **options)
    model = get_peft_model(base, config, adapter)
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"adapter": "style"}, {"modules_to_save": ["norm"], "use_dora": True}]
)
def test_the_trainers_lora_checkpoint(tmp_path, options):
    first, second = with_lora(1, **options), with_lora(2, **options)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (16, 4))]
    args = hf.TrainingArguments(
        tmp_path, max_steps=2, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    hf.Trainer(
        first["model"], args, train_dataset=data, optimizers=(first["optimizer"], first["scheduler"])
    ).train()
    result = pk.load_checkpoint(path := tmp_path / "checkpoint-2", **second)
    assert (result.step, result.missing_keys, result.unexpected_keys) == (2, [], [])
    assert_same(state_of(second), state_of(first))
    refused(path, with_lora(2, targets=("q_proj", "v_proj"), **options), "it lacks .*v_proj.lora_A")
    refused(path, with_lora(2, r=4, **options), "has shape")
    refused(path, {"model": MODELS["llama"]()}, "style" if "adapter" in options else "get_peft_model")


@pytest.mark.parametrize("active", ["default", "style"])
def test_each_of_several_adapters_gets_its_own_weights(tmp_path, active):
    first, second = with_lora(1)["model"], with_lora(2)["model"]
    for model in (first, second):
        model.add_adapter("style", copy.deepcopy(model.peft_config["default"]))
        model.set_adapter(active)
    MODELS["llama"]().save_pretrained(tmp_path)  # A base model may lie in the same folder.
    first.save_pretrained(tmp_path)
    pk.load_checkpoint(tmp_path, model=second)
    assert_same(second.state_dict(), first.state_dict())


@pytest.mark.parametrize(
    "options", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}]
)
def test_an_adapter_of_another_scale_is_refused(tmp_path, options):
    with_lora(1, **options)["model"].save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")
    pk.load_checkpoint(tmp_path, model=with_lora(2, **options)["model"])
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        refused(path, {"model": with_lora(2)["model"]}, f"has {next(iter(options))}=")
    pk.load_checkpoint(tmp_path, model=with_lora(2)["model"], strict=False)


def test_an_adapter_with_a_name_and_one_that_transformers_added(tmp_path):
    first, second, third = with_lora(1, "style")["model"], with_lora(2, "style")["model"], MODELS["llama"]()
    first.save_pretrained(tmp_path)
    third.add_adapter(copy.deepcopy(first.peft_config["style"]), "style")
    for model in (second, third):
        pk.load_checkpoint(tmp_path / "style", model=model)
        assert_same(*([p.data for p in one.parameters() if p.requires_grad] for one in (model, first)))


def test_a_tuned_prompt(tmp_path):
    from peft import PromptTuningConfig, get_peft_model

    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    first, second = (get_peft_model(MODELS["llama"](), config) for _ in range(2))
    first.save_pretrained(tmp_path)
    pk.load_checkpoint(tmp_path, model=second)
    assert_same(second.prompt_encoder.state_dict(), first.prompt_encoder.state_dict())
