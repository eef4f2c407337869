import math

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

import precision_kit as pk
from precision_kit.integrations.transformers import AmpTrainer, AmpTrainerMixin
from tests.integrations import runs

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

SETTINGS = {
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "max_steps": runs.STEPS,
    "per_device_train_batch_size": runs.BATCH,
    "gradient_accumulation_steps": runs.MICRO_BATCHES,
    "train_sampling_strategy": "sequential",
    "learning_rate": runs.LR,
    "max_grad_norm": runs.MAX_NORM,
    "optim": "adamw_torch",
    "logging_steps": 1,
    "save_steps": runs.SAVED_AT,
}


def build(folder, case="fp16", kind=AmpTrainer, settings=(), **options):
    options = {
        "model": runs.llama(case),
        **({"amp": runs.amp(case)} if kind is AmpTrainer else {}),
        **options,
    }
    arguments = TrainingArguments(str(folder), **{**SETTINGS, **dict(settings)})
    trainer = kind(args=arguments, train_dataset=runs.samples(pk.get_world_size()), **options)
    trainer.model_accepts_loss_kwargs = False  # A mean of micro-batches, as in the plain loop, not of tokens.
    return trainer


def train(trainer, **options):
    trainer.train(**options)
    norms = [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]
    return runs.outcome(trainer.model, trainer.optimizer.optimizer), norms


def check_run(folder, case):
    expected, norms = runs.plain_loop(case)
    actual, logged = train(build(folder, case))
    runs.assert_identical(actual, expected)
    runs.assert_same_norms(logged, norms)
    checkpoint = str(folder / f"checkpoint-{runs.SAVED_AT}")
    resumed = build(folder / "again", case)
    resumed.accelerator.wait_for_everyone()
    runs.assert_identical(train(resumed, resume_from_checkpoint=checkpoint)[0], expected)
    return actual


@pytest.mark.parametrize("case", runs.CASES)
def test_a_run_and_its_resumption_end_where_the_plain_loop_does(case, tmp_path):
    check_run(tmp_path, case)


def test_in_fp32_it_is_the_plain_trainer(tmp_path):
    trainers = [build(tmp_path, "fp32", Trainer), build(tmp_path, "fp32", amp={"dtype": torch.float32})]
    for trainer in trainers:
        trainer.model_accepts_loss_kwargs, trainer.train_dataset = True, runs.samples()[12:]
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


def test_the_clip_is_left_to_the_step(tmp_path, monkeypatch):
    monkeypatch.delattr(pk.AmpOptimizer, "unscale_")
    runs.assert_identical(train(build(tmp_path))[0], runs.plain_loop()[0])
    _, norms = train(build(tmp_path, settings={"max_grad_norm": 0, "max_steps": 1}))
    runs.assert_same_norms(norms, runs.plain_loop()[1][:1])


@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_optimizer_step"])
def test_a_callback_sees_clipped_true_gradients(event, tmp_path):
    seen = []

    def watch(self, args, state, control, model, **kwargs):
        seen.append(
            torch.cat([weight.grad.flatten() for weight in model.parameters()]).double().norm().item()
        )

    actual, _ = train(build(tmp_path, callbacks=[type("Watch", (TrainerCallback,), {event: watch})]))
    runs.assert_identical(actual, runs.plain_loop(clip="at once")[0])
    assert not math.isfinite(seen.pop(runs.OVERFLOW_AT))
    assert seen == pytest.approx([runs.MAX_NORM] * (runs.STEPS - 1), rel=1e-3)


def test_the_norm_is_the_models_if_the_optimizer_has_more(tmp_path):
    model, extra = runs.llama(), torch.nn.Parameter(torch.ones(1))
    trainer = build(
        tmp_path,
        model=model,
        settings={"max_steps": 1},
        optimizers=(torch.optim.SGD([*model.parameters(), extra], 1.0), None),
    )
    own_loss = trainer.compute_loss
    trainer.compute_loss = lambda *args, **kwargs: own_loss(*args, **kwargs) + 3 * extra[0]
    runs.assert_same_norms(train(trainer)[1], runs.plain_loop()[1][:1])
    assert extra.item() == -2


def test_a_checkpoint_of_a_run_with_a_grad_scaler_brings_its_scale(tmp_path):
    plain = build(tmp_path, "fp32", Trainer, {"max_steps": 1})
    plain.accelerator.scaler = torch.amp.GradScaler("cpu", 32)  # What fp16=True makes on a GPU.
    plain.train()
    resumed = build(tmp_path, "fp32", settings={"max_steps": 2})
    with pytest.warns(pk.PrecisionKitWarning, match="skipped"):  # The second step overflows.
        assert train(resumed, resume_from_checkpoint=True)[0]["scale"] == [16, 0]


def test_a_lora_on_int8_layers_resumes_under_the_default_optimizer(tmp_path):
    import peft

    def run(**options):
        frozen = pk.convert_int8_model_to_inference_mode(runs.llama("fp16-int8"))
        with pk.temporary_seed(0):
            model = peft.get_peft_model(frozen, peft.LoraConfig(target_modules=["q_proj"]))
        settings = {"optim": "adamw_torch_fused", "max_steps": 4}
        return train(build(tmp_path, model=model, settings=settings), **options)[0]

    whole = run()
    assert all(weight.any() for name, weight in whole["weights"].items() if "lora_B" in name)
    runs.assert_identical(run(resume_from_checkpoint=str(tmp_path / f"checkpoint-{runs.SAVED_AT}")), whole)


def test_evaluation_runs_under_autocast_and_the_best_model_comes_back(tmp_path):
    data = runs.samples()[:2]
    settings = {"eval_strategy": "steps", "eval_steps": runs.SAVED_AT, "load_best_model_at_end": True}
    trainer = build(tmp_path, "fp32", settings=settings, eval_dataset=data)
    ids = torch.stack([sample["input_ids"] for sample in data])
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        expected = runs.llama("fp32")(ids).logits.float()
    runs.assert_identical(torch.from_numpy(trainer.predict(data).predictions), expected)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_a_given_optimizer_may_be_a_list_and_a_second_run_goes_on(tmp_path):
    model = runs.llama()
    groups = [[weight for weight in model.parameters() if weight.dim() == dim] for dim in (1, 2)]
    given = pk.AmpOptimizer(
        [torch.optim.AdamW(g, runs.LR, weight_decay=0) for g in groups], model, **runs.amp()
    )
    trainer = build(tmp_path, model=model, amp=None, optimizers=(given, None))
    runs.assert_identical(train(trainer)[0], runs.plain_loop()[0])
    trainer.train()
    assert given.state[model.lm_head.weight]["step"] == 2 * (runs.STEPS - 1)


def test_the_mixin_trains_with_trl(tmp_path):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from trl import SFTConfig, SFTTrainer

    class AmpSFTTrainer(AmpTrainerMixin, SFTTrainer):
        pass

    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="2")
    data = Dataset.from_dict({"input_ids": [sample["input_ids"].tolist() for sample in runs.samples()]})
    arguments = SFTConfig(str(tmp_path), **SETTINGS, bf16=False)
    trainer = AmpSFTTrainer(
        runs.llama(), arguments, train_dataset=data, processing_class=tokenizer, amp=runs.amp()
    )
    actual, norms = train(trainer)
    expected, expected_norms = runs.plain_loop()
    assert (actual["scale"], actual["lr"]) == (expected["scale"], expected["lr"])
    assert norms[0] == pytest.approx(expected_norms[0], rel=1e-3)  # trl sums its loss in another order.
    assert norms[-1] == pytest.approx(expected_norms[-1], rel=1e-2)


@pytest.mark.parametrize(
    ("settings", "amp", "message"),
    [
        ({"fp16": True}, None, "fp16=True turns on.*GradScaler"),
        ({"bf16": True}, {"dtype": torch.float16}, "bf16=True conflicts"),
        ({"fsdp": True, "fsdp_config": {"version": 1}}, None, "fsdp_version=2"),
        ({"optim": "adalomo"}, None, "during the backward pass"),
        ({"optim": "galore_adamw_layerwise"}, None, "during the backward pass"),
        ({}, {"max_grad_norm": 5.0}, "its own max_grad_norm"),
    ],
)
def test_a_conflict_is_refused_at_set_up(settings, amp, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, settings=settings, amp=amp)


def test_deepspeed_is_refused(tmp_path):
    arguments = TrainingArguments(str(tmp_path), use_cpu=True)
    arguments.deepspeed_plugin = object()  # What `deepspeed=` sets, where that package is installed.
    with pytest.raises(ValueError, match="Remove deepspeed"):
        AmpTrainer(runs.llama(), arguments)


def test_bf16_under_data_parallel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match="Launch with torchrun"):
        build(tmp_path, "bf16")


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="List it first"):
        type("Wrong", (Trainer, AmpTrainerMixin), {})


def test_a_bare_optimizer_names_the_plugin(tmp_path):
    model = runs.llama()
    trainer = build(
        tmp_path, kind=Trainer, model=model, optimizers=(pk.AmpOptimizer(runs.adamw(model)[0]), None)
    )
    with (
        pytest.warns(pk.PrecisionKitWarning, match="AmpTrainer"),
        pytest.raises(RuntimeError, match="AmpTrainer"),
    ):
        trainer.train()


def mixtral(seed=0, dtype=torch.float16):
    """Its files have each expert under an old name, and the model has them in one tensor."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=runs.llama().config.vocab_size, num_hidden_layers=1, num_local_experts=2, **sizes
    )
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def test_every_load_renames_the_keys_as_from_pretrained_does(tmp_path):
    settings = {"max_steps": 2, "save_steps": 1}
    unbroken = build(tmp_path, model=mixtral(), settings=settings)
    unbroken.train()
    first = tmp_path / "checkpoint-1"
    resumed = build(tmp_path / "again", model=mixtral(seed=1), settings=settings)
    resumed.train(resume_from_checkpoint=str(first))
    runs.assert_identical(resumed.model.state_dict(), unbroken.model.state_dict())

    best = type(unbroken.model).from_pretrained(first)
    best.save_pretrained(tmp_path / "sharded", max_shard_size=2000)
    resumed.state.best_model_checkpoint = str(tmp_path / "sharded")
    resumed._load_best_model()
    runs.assert_identical(resumed.model.state_dict(), best.state_dict())


def test_a_checkpoint_that_lacks_trained_weights_is_refused(tmp_path):
    settings = {"max_steps": 1, "save_steps": 1}
    build(tmp_path, settings=settings).train()
    model = runs.llama()
    model.temperature = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match="lacks temperature"):
        build(tmp_path, model=model, settings=settings).train(resume_from_checkpoint=True)


def test_a_second_trainer_resumes_the_same_model_in_bf16(tmp_path):
    model, seen = runs.llama("fp32"), []
    model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    build(tmp_path, model=model, settings={"max_steps": 1, "save_steps": 1}).train()
    second = build(tmp_path, model=model, settings={"max_steps": 3}, amp={"dtype": torch.bfloat16})
    assert second.train(resume_from_checkpoint=True).global_step == 3
    assert (seen[0], seen[-1]) == (torch.float16, torch.bfloat16)


def test_bf16_weights_compute_in_bf16_and_a_run_of_skips_says_so(tmp_path):
    trainer = build(tmp_path, model=runs.llama("bf16"), amp=None, settings={"max_steps": 2})
    torch.nn.init.constant_(trainer.model.lm_head.weight, math.nan)
    with pytest.warns(pk.PrecisionKitWarning, match="All 2 steps of this run were skipped"):
        trainer.train()
    assert (trainer.optimizer.optimizer.dtype, trainer.accelerator.scaler) == (torch.bfloat16, None)
