"""`from_pretrained` and `save_pretrained` of int8 models. The oracle is load, then convert."""

import copy
import json
import re
import runpy
import shutil
import sys
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file, save_model

import precision_kit as pk
from precision_kit.int8.conversion.convert import int8_layers
from precision_kit.integrations.transformers import Int8QuantizationConfig
from tests.helpers import ROOT, relative_error, run_python
from tests.int8.test_example import TEXT as CAFE
from tests.int8.test_example import save_tiny_model

FIXTURE = ROOT / "tests" / "data" / "pretrained-v1"
SIZES = {"hidden_size": 32, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 50, "num_key_value_heads": 2}
IDS = torch.arange(3, 23).view(2, 10)
MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT, tie_word_embeddings=True)),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=50)),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(d_model=32, d_ff=72, d_kv=16, num_layers=1, num_heads=2, vocab_size=50)
    ),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**SIZES, image_size=8, patch_size=4)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**TEXT, num_local_experts=4)),
    "gpt_oss": lambda: tf.GptOssForCausalLM(
        tf.GptOssConfig(**TEXT, head_dim=16, num_local_experts=4, num_experts_per_tok=2)
    ),
    "siglip": lambda: tf.SiglipVisionModel(tf.SiglipVisionConfig(**SIZES, image_size=8, patch_size=4)),
}


def output(model):
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.arange(384.0).sin().view(2, 3, 8, 8).to(model.dtype)}
    else:
        inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})
    with torch.no_grad():
        return model.eval()(**inputs)[0]


def converted(model, calibrate=None, **options):
    pk.convert_to_int8(model, **options)
    return pk.convert_int8_model_to_inference_mode(model, calibrate=calibrate)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    recipes = [
        {name: (layer.int8_config, layer.int8_original_dtype) for name, layer in int8_layers(model).items()}
        for model in (actual, expected)
    ]
    assert recipes[0] == recipes[1] != {}
    assert torch.equal(output(actual), output(expected))


def load_cleanly(cls, folder, **options):
    model, info = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """By name, the class of a small model and its float folder."""
    found = {}
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model, folder = build(), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        found[name] = type(model), folder
    return found


def quantized(floats, name, quantization=None, **options):
    cls, folder = floats[name]
    config = Int8QuantizationConfig(**quantization or {})
    return cls.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, torch.float32, {}) for name in MODELS),
        ("t5", torch.float16, {}),  # Its `wo` layers stay in fp32.
        ("mixtral", torch.bfloat16, {"experts": False}),
        ("vit", torch.float32, {"convolutions": True, "exclude": "*.0.*"}),
        ("gpt2", torch.float32, {"config": pk.Int8Config(rotate=False, weight_scale="tensor")}),
        ("llama", torch.bfloat16, {"include": ["lm_head", "*.q_proj"]}),  # The head is tied.
    ],
)
def test_quantizing_on_load_saving_and_reloading_give_equal_bits(floats, tmp_path, name, dtype, options):
    cls, folder = floats[name]
    expected = converted(cls.from_pretrained(folder, dtype=dtype), **options)
    model = load_cleanly(cls, folder, dtype=dtype, quantization_config=Int8QuantizationConfig(**options))
    assert_same(model, expected)

    model.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    reloaded = load_cleanly(cls, tmp_path / "shards")
    assert_same(reloaded, expected)
    reloaded.save_pretrained(tmp_path / "again")
    assert_same(load_cleanly(cls, tmp_path / "again"), expected)

    with torch.device("meta"):
        empty = cls(tf.AutoConfig.from_pretrained(tmp_path / "shards"))
    assert_same(pk.load_int8(empty, tmp_path / "shards"), expected)


@pytest.mark.parametrize("name", ["gpt2", "mixtral"])
def test_a_calibrated_model_round_trips(floats, tmp_path, name):
    cls, folder = floats[name]
    model = converted(cls.from_pretrained(folder), calibrate=output)
    assert any(key.endswith("_input_scale") for key in model.state_dict())
    model.save_pretrained(tmp_path)
    assert_same(load_cleanly(cls, tmp_path), model)
    assert_same(pk.load_int8(cls.from_pretrained(folder), tmp_path / "model.safetensors"), model)


def test_training_layers_are_saved_in_float(floats, tmp_path):
    cls, folder = floats["llama"]
    model = cls.from_pretrained(folder)
    pk.convert_to_int8(model)
    model.save_pretrained(tmp_path / "all")
    assert (
        load_file(tmp_path / "all/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    )
    again = cls.from_pretrained(tmp_path / "all", quantization_config=Int8QuantizationConfig())
    assert torch.equal(output(again), output(model))

    pk.convert_int8_model_to_inference_mode(model.model.layers[0])
    model.save_pretrained(tmp_path / "some")
    with torch.device("meta"):
        empty = MODELS["llama"]()
    for again in load_cleanly(cls, tmp_path / "some"), pk.load_int8(empty, tmp_path / "some"):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(output(again), output(model))


def test_no_more_than_one_layer_is_ever_in_float(floats, monkeypatch):
    layers, held, prepare = [], [], pk.Int8Linear.prepare_for_eval
    init = tf.LlamaForCausalLM.post_init
    monkeypatch.setattr(
        tf.LlamaForCausalLM, "post_init", lambda self: layers.extend(self.model.layers) or init(self)
    )

    def counted(self):
        held.append(sum(p.dim() == 2 and not p.is_meta for block in layers for p in block.parameters()))
        prepare(self)

    monkeypatch.setattr(pk.Int8Linear, "prepare_for_eval", counted)
    quantized(floats, "llama")
    assert held[:14] == [1] * 14


@pytest.mark.slow
def test_a_program_that_has_not_imported_the_integration(floats, tmp_path):
    script = """
import sys, pytest, torch, precision_kit as pk
pk.Int8Linear(8, 8).prepare_for_eval()  # Before transformers is imported.
import transformers as tf
out = sys.argv[1]
for name, folder in zip(("gpt2", "mixtral"), sys.argv[2:]):
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    part = model.transformer.h if name == "gpt2" else model.model.layers[0].mlp.experts
    pk.convert_to_int8(part)
    pk.convert_int8_model_to_inference_mode(part)
    model.save_pretrained(f"{out}/{name}")
    for options in ({}, {"ignore_mismatched_sizes": True}):
        with pytest.raises(ValueError, match="import precision_kit.integrations.transformers"):
            tf.AutoModelForCausalLM.from_pretrained(f"{out}/{name}", **options)
    with pytest.raises(RuntimeError, match="mismatched"):
        tf.AutoModelForCausalLM.from_pretrained(f"{out}/{name}", config=tf.AutoConfig.from_pretrained(folder))
assert "precision_kit.integrations" not in sys.modules
"""
    run_python("-c", script, tmp_path, floats["gpt2"][1], floats["mixtral"][1])
    cls, folder = floats["gpt2"]
    assert_same(load_cleanly(cls, tmp_path / "gpt2"), converted(cls.from_pretrained(folder)))


@pytest.fixture
def saved(floats, tmp_path):
    quantized(floats, "llama").save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("suffix", ["_int8", "_scale", "_rotation"])
@pytest.mark.parametrize("damage", ["missing", "shape"])
def test_lost_codes_are_an_error(saved, suffix, damage):
    state, key = load_file(saved / "model.safetensors"), "model.layers.1.mlp.up_proj.weight" + suffix
    value = state.pop(key)
    save_file(state | ({key: value.new_zeros(3)} if damage == "shape" else {}), saved / "model.safetensors")
    with pytest.raises(ValueError, match=key):
        tf.LlamaForCausalLM.from_pretrained(saved, ignore_mismatched_sizes=True)


def test_files_and_configs_of_different_saves_are_an_error(floats, saved, tmp_path):
    cls, folder = floats["llama"]
    with pytest.raises(ValueError, match="files lack"):
        cls.from_pretrained(folder, config=tf.AutoConfig.from_pretrained(saved))
    with pytest.raises(ValueError, match="sizes that it was saved with"):
        cls.from_pretrained(saved, intermediate_size=70, ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match="none of the int8 layers"):
        tf.GPT2Model.from_pretrained(saved, config=tf.GPT2Config(n_layer=1, **_quantization_of(saved)))
    shutil.copy(folder / "config.json", saved)
    with pytest.raises(ValueError, match="config does not say so"):
        cls.from_pretrained(saved, quantization_config=Int8QuantizationConfig(), ignore_mismatched_sizes=True)
    with pytest.raises(ValueError, match="config does not say so"):
        cls.from_pretrained(saved)
    with pytest.raises(ValueError, match=r"holds model\.rotary_emb\.inv_freq.*config\.json"):
        pk.load_int8(MODELS["llama"](), saved)
    pk.save_int8(converted(MODELS["llama"]()), saved / "model.safetensors")
    with pytest.raises(ValueError, match="config does not say so"):
        cls.from_pretrained(saved)
    save_file(
        converted(MODELS["llama"]()).model.layers.state_dict(prefix="model.layers."),
        saved / "model.safetensors",
    )
    with pytest.raises(ValueError, match="call load_int8"):
        cls.from_pretrained(saved, quantization_config=Int8QuantizationConfig())


def _with_accelerate(model, folder):
    accelerate.Accelerator(cpu=True).save_model(model, folder, max_shard_size="20KB")


@pytest.mark.parametrize("name", ["llama", "mixtral", "vit"])
@pytest.mark.parametrize(
    "save", [_with_accelerate, lambda m, folder: save_model(m, folder / "model.safetensors")]
)
def test_a_plain_state_dict_beside_a_float_config_never_opens_with_random_weights(tmp_path, save, name):
    model = converted(MODELS[name](), include="*.1.*" if name != "mixtral" else "*.1.mlp.experts")
    model.config.save_pretrained(tmp_path)
    save(model, tmp_path)
    for options in ({}, {"quantization_config": Int8QuantizationConfig()}, {"ignore_mismatched_sizes": True}):
        with pytest.raises(ValueError, match=r"_int8.*call load_int8"):
            type(model).from_pretrained(tmp_path, **options)
    pk.load_int8(MODELS[name](), tmp_path).save_pretrained(tmp_path)
    assert_same(load_cleanly(type(model), tmp_path), model)


@pytest.mark.filterwarnings("ignore:The files hold no weights")
@pytest.mark.parametrize("options", [{}, {"quantization_config": Int8QuantizationConfig()}])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("name", ["llama", "mixtral", "vit"])
def test_nor_does_one_without_placeholders(tmp_path, name, file, options):
    model = converted(MODELS[name](), include="*.1.*" if name != "mixtral" else "*.1.mlp.experts")
    model.config.save_pretrained(tmp_path)
    state = model.state_dict()
    state = {key: value.clone() for key, value in state.items() if key + "_int8" not in state}
    (torch.save if file.endswith(".bin") else save_file)(state, tmp_path / file)
    with pytest.raises(ValueError, match=r"_int8.*call load_int8"):
        type(model).from_pretrained(tmp_path, **options)


def test_nor_as_the_base_of_an_adapter(tmp_path):
    base = converted(MODELS["llama"]())
    base.config.save_pretrained(tmp_path / "base")
    _with_accelerate(base, tmp_path / "base")
    model = peft.get_peft_model(MODELS["llama"](), peft.LoraConfig(target_modules=["q_proj"]))
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(ValueError, match="call load_int8"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", ignore_mismatched_sizes=True)


def test_nor_beside_a_config_that_announces_only_other_layers(tmp_path):
    converted(MODELS["llama"](), include="*.mlp.*").save_pretrained(tmp_path)
    save_model(converted(MODELS["llama"]()), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"self_attn.*call load_int8"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("options", [{}, {"quantization_config": Int8QuantizationConfig()}])
def test_comfys_codes_do_not_pass_for_floats(tmp_path, options):
    model = converted(MODELS["llama"](), config=pk.Int8Config(rotate=False))
    model.config.save_pretrained(tmp_path)
    pk.save_int8(model, tmp_path / "model.safetensors", format="comfy")
    with pytest.raises(ValueError, match=r"comfy_quant.*call load_int8"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert_same(pk.load_int8(MODELS["llama"](), tmp_path), model)


@pytest.mark.parametrize("variant", [None, "int8"])
@pytest.mark.parametrize("other", ["-00001-of-000002.safetensors", "-00001-of-00002.fp16.safetensors"])
def test_a_save_keeps_its_file_beside_shards_that_transformers_leaves(tmp_path, other, variant):
    model, suffix = converted(MODELS["llama"]()), f".{variant}" if variant else ""
    (tmp_path / f"model{suffix}{other}").touch()
    index = {"weight_map": {"a": f"model{suffix}{other}"}}
    (tmp_path / f"model.safetensors.index{suffix}.json").write_text(json.dumps(index))
    model.save_pretrained(tmp_path, variant=variant)
    assert_same(load_cleanly(type(model), tmp_path, variant=variant), model)


def _with_adapters(model):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def _with_a_compiled_block(model):
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")


@pytest.mark.parametrize("wrap", [_with_adapters, _with_a_compiled_block])
def test_layers_that_were_saved_under_other_names_are_an_error(floats, tmp_path, wrap):
    model, rebuilt = quantized(floats, "llama"), MODELS["llama"]()
    expected = output(model)
    wrap(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lack model\.layers\.0\.self_attn\.q_proj\.weight.*call load_int8"):
        tf.LlamaForCausalLM.from_pretrained(tmp_path)
    if wrap is _with_adapters:  # load_int8 sees through torch.compile.
        wrap(rebuilt)
    assert torch.equal(output(pk.load_int8(rebuilt, tmp_path)), expected)


@pytest.mark.parametrize("variant", [None, "int8"])
def test_a_save_replaces_an_earlier_one_that_was_sharded_differently(tmp_path, variant):
    for size in "1GB", "8KB", "1GB":
        model = converted(MODELS["llama"]())
        model.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
        assert_same(load_cleanly(type(model), tmp_path, variant=variant), model)


@pytest.mark.slow
def test_a_part_and_the_whole_model_each_save_their_own_description(tmp_path):
    vision = tf.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = tf.LlavaConfig(vision_config=vision, text_config=tf.LlamaConfig(**TEXT), image_token_index=49)
    model = converted(tf.LlavaForConditionalGeneration(config))
    model.model.language_model.save_pretrained(tmp_path / "part")
    assert_same(load_cleanly(tf.AutoModel, tmp_path / "part"), model.model.language_model)
    for name in "int8", "float":
        model.save_pretrained(tmp_path / name)
        assert torch.equal(output(load_cleanly(type(model), tmp_path / name)), output(model))
        if name == "int8":
            pk.convert_to_float(model)


def _quantization_of(folder):
    return {"quantization_config": json.loads((folder / "config.json").read_text())["quantization_config"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade precision_kit"), ({"layers": [{"names": ["a"]}]}, "damaged")],
)
def test_a_description_that_cannot_be_read(saved, change, message):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"] |= change
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        tf.LlamaForCausalLM.from_pretrained(saved)
    with pytest.raises(ValueError, match=message):
        pk.load_int8(MODELS["llama"](), saved)


def test_the_config_that_is_uploaded_has_the_note(floats, tmp_path, monkeypatch):
    uploaded = []
    for name in "hf_api", "create_and_tag_model_card":
        monkeypatch.setattr(tf.modeling_utils, name, mock.MagicMock())
    monkeypatch.setattr(
        tf.PreTrainedModel,
        "_upload_modified_files",
        lambda *_, **__: uploaded.append((tmp_path / "config.json").read_text()),
    )
    quantized(floats, "llama").save_pretrained(tmp_path, push_to_hub=True)
    assert "import precision_kit" in json.loads(*uploaded)["transformers_weights"]


def test_other_heads_open_the_folder(floats, saved, tmp_path):
    body = tf.AutoModel.from_pretrained(saved)
    assert_same(body, quantized(floats, "llama").model)
    body.save_pretrained(tmp_path / "body")
    classifier = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "body", num_labels=3)
    assert_same(classifier.model, body)

    # This head has an int8 layer, and the next one needs a pooler that the files lack.
    masked = converted(tf.BertForMaskedLM(tf.BertConfig(**SIZES, vocab_size=50)))
    masked.save_pretrained(tmp_path / "bert")
    classifier = tf.BertForSequenceClassification.from_pretrained(tmp_path / "bert")
    assert torch.equal(output(classifier.bert), output(masked.bert))


def test_a_layer_that_the_files_lack_is_initialized_and_stays_in_float(floats):
    with pytest.warns(pk.PrecisionKitWarning, match="no weights for pooler.dense"):
        model = tf.ViTModel.from_pretrained(floats["vit"][1], quantization_config=Int8QuantizationConfig())
    assert type(model.pooler.dense) is torch.nn.Linear and 0.01 < model.pooler.dense.weight.std() < 0.03
    assert len(int8_layers(model)) == 12


@pytest.mark.parametrize("name", ["llama", "mixtral"])
@pytest.mark.parametrize("back", [pk.convert_to_float, tf.PreTrainedModel.dequantize])
def test_a_model_that_is_float_again_saves_a_plain_folder(floats, tmp_path, name, back):
    model = quantized(floats, name)
    model.save_pretrained(tmp_path)
    model = back(type(model).from_pretrained(tmp_path))
    model.save_pretrained(tmp_path)
    assert not {"quantization_config", "transformers_weights"} & set(
        json.loads((tmp_path / "config.json").read_text())
    )
    assert (
        load_file(tmp_path / "model.safetensors").keys()
        == load_file(floats[name][1] / "model.safetensors").keys()
    )
    assert torch.equal(output(load_cleanly(type(model), tmp_path)), output(model))
    for key, value in type(model).from_pretrained(floats[name][1]).state_dict().items():
        assert relative_error(model.state_dict()[key], value) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_generate_and_device_map(floats, tmp_path, name):
    expected = converted(floats[name][0].from_pretrained(floats[name][1]))
    tokens = expected.generate(IDS, max_new_tokens=3, do_sample=False)
    assert torch.equal(output(quantized(floats, name, device_map="auto")).cpu(), output(expected))

    parts = ["lm_head", *(f"model.{part}" for part in ("embed_tokens", "layers.0", "norm", "rotary_emb"))]
    options = {"device_map": dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}}
    with pytest.warns(pk.PrecisionKitWarning, match="offload_buffers=True"):
        model = quantized(floats, name, **options, offload_folder=tmp_path / "first")
    assert torch.equal(output(model), output(expected))
    model = quantized(floats, name, **options, offload_folder=tmp_path / "second", offload_buffers=True)
    assert model.model.layers[1].self_attn.q_proj.weight_int8.is_meta
    assert torch.equal(model.generate(IDS, max_new_tokens=3, do_sample=False), tokens)

    model.save_pretrained(tmp_path / "saved")
    assert_same(load_cleanly(type(model), tmp_path / "saved"), expected)
    model = type(model).from_pretrained(tmp_path / "saved", **options, offload_buffers=True)
    assert torch.equal(output(model), output(expected))


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", {"target_modules": "all-linear"}), ("mixtral", {"target_parameters": ["experts.down_proj"]})],
)
def test_lora_trains_in_the_trainer_and_reloads(floats, tmp_path, name, targets):
    quantized(floats, name).save_pretrained(tmp_path / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    before, data = output(base), [{"input_ids": row, "labels": row} for row in IDS]
    args = tf.TrainingArguments(tmp_path, max_steps=4, learning_rate=0.02, use_cpu=True, save_strategy="no")
    with pytest.raises(ValueError, match="attach trainable adapters"):
        tf.Trainer(base, args, train_dataset=data)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **targets))
    loss = model(IDS, labels=IDS).loss.item()
    tf.Trainer(model, args, train_dataset=data).train()
    assert model(IDS, labels=IDS).loss < loss and not torch.equal(output(model), before)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter"
    )
    assert torch.equal(output(again), output(model))
    if name == "llama":  # transformers' own way to open an adapter, and to save it.
        native = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
        assert int8_layers(native) and torch.equal(output(native), output(model))
        native.save_pretrained(tmp_path / "native")
        assert (tmp_path / "native/adapter_model.safetensors").exists()


def test_lora_with_trl(floats, tmp_path):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(50)}, "0"))
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")
    model = quantized(floats, "llama")
    codes = model.model.layers[0].mlp.up_proj.weight_int8.clone()
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(tmp_path, max_steps=5, learning_rate=0.02, use_cpu=True, logging_steps=1, bf16=False),
        train_dataset=datasets.Dataset.from_dict({"input_ids": IDS.tolist()}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.02
    assert torch.equal(model.model.layers[0].mlp.up_proj.base_layer.weight_int8, codes)


def test_the_example(tmp_path, monkeypatch, capsys):
    save_tiny_model(tmp_path)
    (tmp_path / "text.txt").write_text(CAFE, encoding="utf-8")
    options = [
        tmp_path / "text.txt",
        "--model",
        tmp_path,
        "--output",
        tmp_path / "out",
        "--steps",
        10,
        "--lr",
        0.02,
    ]
    monkeypatch.setattr(sys, "argv", ["finetune_lora.py", *map(str, options)])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples/finetune_lora.py"), run_name="__main__")
    before, after, reloaded = map(float, re.findall(r"Held-out loss \w+: (\S+)", capsys.readouterr().out))
    assert reloaded == after < before - 0.05


def test_the_config_is_plain_data():
    config = Int8QuantizationConfig(config={"rotate": False}, exclude="a", min_features=8)
    plain = json.loads(config.to_json_string())
    assert Int8QuantizationConfig.from_dict(plain).to_dict() == copy.deepcopy(config).to_dict() == plain
    assert config.config == pk.Int8Config(rotate=False) and config.exclude == ["a"]
    for options, message in [
        ({"include": lambda module, name: True}, "A function cannot be stored"),
        ({"experts": "no"}, "True or False"),
        ({"config": "int8"}, "Int8Config"),
        ({"rotate": False}, "rotate"),
    ]:
        with pytest.raises(TypeError, match=message):
            Int8QuantizationConfig(**options)


def test_a_folder_of_format_1_opens():
    """A calibrated Mixtral in two shards, with the logits that it gave when it was saved."""
    expected = load_file(FIXTURE.with_name("pretrained-v1-output.safetensors"))["logits"]
    model = load_cleanly(tf.AutoModelForCausalLM, FIXTURE)
    assert len(int8_layers(model)) == 5
    assert relative_error(output(model), expected) < 1e-3  # Another CPU may round a code differently.
    with torch.device("meta"):
        empty = tf.MixtralForCausalLM(tf.AutoConfig.from_pretrained(FIXTURE))
    assert_same(pk.load_int8(empty, FIXTURE), model)
