"""CompactAdamW in the frameworks: with no plugin in bf16, and with ours in fp16. Each run also resumes."""

import re
import runpy
import sys

import lightning
import pytest
import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import precision_kit as pk
from precision_kit.integrations.transformers import AmpTrainer
from tests.helpers import ROOT
from tests.int8.test_example import TEXT, save_tiny_model
from tests.integrations import runs
from tests.integrations.test_trainer import SETTINGS

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

STEPS, SAVED_AT, LR = 4, 2, 1e-4
ROWS = torch.randint(64, (2 * STEPS, 8), generator=torch.Generator().manual_seed(0))
SAMPLES = [{"input_ids": row, "labels": row} for row in ROWS]


def llama(dtype=torch.bfloat16):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pk.temporary_seed(0):
        return LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).to(dtype)


def outcome(model, optimizer):
    return [model.state_dict(), optimizer.state_dict()["state"]]


def plain_loop():
    model = llama()
    optimizer = pk.CompactAdamW(model.parameters(), LR)
    for batch in ROWS.split(2):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outcome(model, optimizer)


@pytest.mark.parametrize(("kind", "dtype"), [(Trainer, torch.bfloat16), (AmpTrainer, torch.float16)])
def test_the_trainer(kind, dtype, tmp_path):
    def run(**options):
        runs.forget_accelerate()
        own = {"max_steps": STEPS, "gradient_accumulation_steps": 1, "save_steps": SAVED_AT}
        own |= {"lr_scheduler_type": "constant", "max_grad_norm": 0 if kind is Trainer else 0.5}
        model = llama(dtype)
        optimizer = pk.CompactAdamW(model.parameters(), LR)
        arguments = TrainingArguments(str(tmp_path), **{**SETTINGS, **own})
        trainer = kind(model, arguments, train_dataset=SAMPLES, optimizers=(optimizer, None))
        trainer.model_accepts_loss_kwargs = False
        trainer.train(**options)
        assert optimizer.state[model.lm_head.weight]["residual"].any()
        return outcome(model, optimizer)

    unbroken = run()
    runs.assert_identical(run(resume_from_checkpoint=str(tmp_path / f"checkpoint-{SAVED_AT}")), unbroken)
    if kind is Trainer:
        runs.assert_identical(unbroken, plain_loop())


def test_accelerate(tmp_path):
    for batches in ROWS.view(2, SAVED_AT, 2, -1):
        accelerator, model = Accelerator(cpu=True), llama()
        model, optimizer = accelerator.prepare(model, pk.CompactAdamW(model.parameters(), LR))
        if any(tmp_path.iterdir()):
            accelerator.load_state(tmp_path)
        for batch in batches:
            accelerator.backward(model(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.save_state(tmp_path)
    runs.assert_identical(outcome(model, optimizer), plain_loop())


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def configure_optimizers(self):
        return pk.CompactAdamW(self.parameters(), LR)


def test_lightning(tmp_path):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for epoch, rows in enumerate(ROWS.chunk(2)):
        trainer, module = lightning.Trainer(accelerator="cpu", max_epochs=epoch + 1, **quiet), Module()
        loader = torch.utils.data.DataLoader(rows, 2)
        trainer.fit(module, loader, ckpt_path=tmp_path / "run.ckpt" if epoch else None)
        trainer.save_checkpoint(tmp_path / "run.ckpt")
    runs.assert_identical(outcome(module.model, trainer.optimizers[0]), plain_loop())


@pytest.mark.slow
def test_the_example_resumes_exactly(tmp_path, monkeypatch, capsys):
    def run(steps, output):
        options = [tmp_path / "text.txt", "--model", tmp_path, "--output", tmp_path / output, "--lr", 0.01]
        monkeypatch.setattr(sys, "argv", ["finetune_compact.py", *map(str, [*options, "--steps", steps])])
        runpy.run_path(str(ROOT / "examples/finetune_compact.py"), run_name="__main__")
        return [float(value) for value in re.findall(r": ([\d.]+)", capsys.readouterr().out)]

    save_tiny_model(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    monkeypatch.syspath_prepend(ROOT / "examples")
    adamw_peak, compact_peak, before, after = run(8, "unbroken.pt")
    assert compact_peak < adamw_peak and after < 0.8 * before
    stopped = run(3, "stopped.pt")[-1]
    assert run(8, "stopped.pt") == [stopped, after]
