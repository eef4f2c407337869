import contextlib
import copy
import pickle

import pytest
import torch

pytest.importorskip("lightning")

import lightning
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EMAWeightAveraging,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader

import precision_kit as pk
from precision_kit.integrations.lightning import AmpPrecision
from tests.helpers import ROOT
from tests.integrations import runs

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


def make_trainer(*plugins, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "max_epochs": 1}
    plugins = [*plugins, LightningEnvironment()]
    return lightning.Trainer(
        accelerator="cpu", plugins=plugins, enable_model_summary=False, **{**quiet, **options}
    )


class Llama(lightning.LightningModule):
    def __init__(self, case="fp16"):
        super().__init__()
        self.model = runs.llama(case)

    def training_step(self, batch):
        return self.model(**batch).loss

    def predict_step(self, batch):
        return self.model(**batch).logits

    def train_dataloader(self):  # Two epochs make the run, so that the second can be resumed.
        length = runs.SAVED_AT * runs.MICRO_BATCHES
        return DataLoader(runs.own_batches()[self.current_epoch * length :][:length], batch_size=None)

    def configure_optimizers(self):
        optimizer, scheduler = runs.adamw(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(folder, case="fp16", resume=False, callbacks=(), kind=Llama, **options):
    module, ranks = kind(case), pk.get_world_size()
    trainer = make_trainer(
        AmpPrecision(**runs.amp(case)),
        max_epochs=2,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        accumulate_grad_batches=runs.MICRO_BATCHES,
        enable_checkpointing=True,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1), *callbacks],
        devices=ranks,
        **{"gradient_clip_val": runs.MAX_NORM, "strategy": "ddp" if ranks > 1 else "auto", **options},
    )
    trainer.fit(module, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return runs.outcome(module.model, trainer.optimizers[0])


def check_run(folder, case):
    expected, _ = runs.plain_loop(case, scheduler_waits=False)  # As Lightning's does not with a GradScaler.
    actual = train(folder, case)
    runs.assert_identical(actual, expected)
    runs.assert_identical(train(folder, case, resume=True), expected)
    return actual


@pytest.mark.slow
@pytest.mark.parametrize("case", runs.CASES)
def test_a_run_and_its_resumption_end_where_the_plain_loop_does(case, tmp_path):
    check_run(tmp_path, case)


def test_clipping_by_value_does_not_hide_an_overflow(tmp_path):
    actual = train(tmp_path, gradient_clip_val=runs.MAX_VALUE, gradient_clip_algorithm="value")
    runs.assert_identical(actual, runs.plain_loop(clip="value", scheduler_waits=False)[0])


def test_logged_norms_are_true(tmp_path):
    seen = []
    watch = LambdaCallback(on_before_optimizer_step=lambda _, module, __: seen.append(grad_norm(module, 2)))
    actual = train(tmp_path, callbacks=[watch, LearningRateMonitor()], logger=CSVLogger(tmp_path))
    expected, norms = runs.plain_loop(clip="at once", scheduler_waits=False)
    runs.assert_identical(actual, expected)
    assert [float(each["grad_2.0_norm_total"]) for each in seen] == pytest.approx(
        norms, rel=2e-3, nan_ok=True
    )


def test_prediction_runs_under_autocast():
    module, batches = Llama("fp32"), runs.own_batches()[:1]
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        expected = module.predict_step(batches[0])
    runs.assert_identical(make_trainer(AmpPrecision()).predict(module, DataLoader(batches, None)), [expected])


class Game(lightning.LightningModule):
    """Two players, each of whose losses depends on both. All its numbers are exact in fp16."""

    def __init__(self, dtype, style):
        super().__init__()
        self.automatic_optimization, self.style = False, style
        self.a, self.b = (nn.Parameter(torch.tensor([value], dtype=dtype)) for value in (1.0, 2.0))

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], 0.5) for weight in (self.a, self.b)]

    def training_step(self, batch):
        if self.style == "one loss":
            self.manual_backward((self.a.float() * self.b).sum())
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer) if self.style == "toggle" else contextlib.nullcontext():
                if self.style == "zero first":
                    optimizer.zero_grad()
                if self.style != "one loss":
                    self.manual_backward(sign * (self.a.float() * self.b).sum())
                self.clip_gradients(optimizer, 1.5, "value")
                optimizer.step()
                optimizer.zero_grad()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("style", ["toggle", "zero first", "one loss", "never zero first"])
def test_manual_optimization_of_two_optimizers_is_as_in_fp32(style, dtype):
    expected, actual = Game(torch.float32, style), Game(dtype, style)
    make_trainer().fit(expected, [0, 1])
    make_trainer(AmpPrecision(loss_scale=pk.LossScaler(64, growth_interval=1))).fit(actual, [0, 1])
    assert actual.trainer.optimizers[0].loss_scale == 256
    assert (actual.a.item(), actual.b.item()) == (expected.a.item(), expected.b.item()) != (1, 2)
    assert all(weight.requires_grad for weight in actual.parameters())
    assert "toggle_optimizer" not in vars(actual)


class Quadratic(lightning.LightningModule):
    def __init__(self, make_optimizer, dtype=torch.float32):
        super().__init__()
        self.make_optimizer, self.backbone = make_optimizer, nn.ParameterList([torch.ones(2, dtype=dtype)])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def training_step(self, batch):
        return (self.backbone[0].float() - 3).square().sum() / 64


def test_lbfgs_gets_its_closure():
    module = Quadratic(torch.optim.LBFGS, torch.bfloat16)
    make_trainer(AmpPrecision(dtype=torch.bfloat16)).fit(module, [0])
    assert module.backbone[0].tolist() == [3, 3]


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_a_batch_without_a_loss_changes_nothing(algorithm):
    class Skipping(Quadratic):
        def training_step(self, batch):
            return super().training_step(batch) if batch else None

    module = Skipping(lambda weights: torch.optim.SGD(weights, 16, momentum=0.5), torch.float16)
    make_trainer(AmpPrecision(), gradient_clip_val=1.0, gradient_clip_algorithm=algorithm).fit(module, [1, 0])
    assert module.backbone[0].tolist() == [2, 2]


def test_optimizers_may_be_missing_or_made_again():
    with pytest.warns(UserWarning, match="no optimizer"):
        make_trainer(AmpPrecision()).fit(Quadratic(lambda _: None), [0])
    module = Quadratic(lambda weights: torch.optim.SGD(weights, 16), torch.float16)
    again = LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.strategy.setup_optimizers(trainer))
    make_trainer(AmpPrecision(), callbacks=[again], max_epochs=2).fit(module, [0])
    assert copy.deepcopy(module.backbone)[0].tolist() == [2.5, 2.5]


def test_conflicts_are_refused_at_set_up():
    with pytest.raises(ValueError, match="Choose one"):
        make_trainer(AmpPrecision(), precision="16-mixed")
    with pytest.raises(TypeError, match="only work with the `FSDPPrecision`"):
        FSDPStrategy(precision_plugin=AmpPrecision())
    module = Quadratic(torch.optim.SGD)
    module.backbone = nn.Linear(1, 1).half()
    with pytest.raises(ValueError, match="Keep the weights in fp32"):
        make_trainer(AmpPrecision(), callbacks=[BackboneFinetuning()]).fit(module, [0])
    module.trainer._accelerator_connector.strategy = object.__new__(DeepSpeedStrategy)  # It is not installed.
    with pytest.raises(ValueError, match="Remove strategy"):
        AmpPrecision().convert_module(module)


def with_grad_scaler():
    """What precision="16-mixed" makes on a GPU."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 32))


def test_a_checkpoint_of_a_run_with_a_grad_scaler_brings_its_scale(tmp_path):
    plain, resumed = make_trainer(with_grad_scaler()), make_trainer(AmpPrecision(), max_epochs=2)
    plain.fit(Quadratic(torch.optim.SGD), [0])
    plain.save_checkpoint(tmp_path / "plain.ckpt")
    resumed.fit(Quadratic(torch.optim.SGD), [0], ckpt_path=tmp_path / "plain.ckpt")
    assert resumed.optimizers[0].loss_scale == resumed.scaler.get_scale() == 32


def test_a_bare_optimizer_under_a_grad_scaler_names_the_plugin():
    module = Quadratic(lambda weights: pk.AmpOptimizer(torch.optim.SGD(weights)), torch.float16)
    with pytest.warns(pk.PrecisionKitWarning, match="AmpPrecision"), pytest.raises(AssertionError):
        make_trainer(with_grad_scaler()).fit(module, [0])


def test_a_bare_optimizer_names_the_plugin():
    module = Quadratic(lambda weights: pk.AmpOptimizer(torch.optim.SGD(weights)))
    with (
        pytest.warns(pk.PrecisionKitWarning, match="AmpPrecision"),
        pytest.raises(ValueError, match="AmpPrecision"),
    ):
        make_trainer().fit(module, [0])


def test_a_bare_bf16_optimizer_is_clipped():
    module = Quadratic(
        lambda w: pk.AmpOptimizer(torch.optim.SGD(w, 16), dtype=torch.bfloat16), torch.bfloat16
    )
    with pytest.warns(pk.PrecisionKitWarning, match="AmpPrecision"):
        make_trainer(gradient_clip_val=2**-5, gradient_clip_algorithm="value").fit(module, [0])
    assert module.backbone[0].tolist() == [1.5, 1.5]


class Drift(lightning.LightningModule):
    """Each step adds 1/32 to its weight, which bf16 holds exactly."""

    def __init__(self, dtype, kind=torch.optim.SGD):
        super().__init__()
        self.weight, self.kind = nn.Parameter(torch.ones(1, dtype=dtype)), kind

    def training_step(self, batch):
        return -self.weight.float().sum() * batch

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return self.kind([self.weight], 2**-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: EMAWeightAveraging(decay=0.999),
        lambda: WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)),
        lambda: StochasticWeightAveraging(2**-5, 1),
    ],
)
def test_an_average_of_half_weights_is_that_of_fp32_weights_through_validation_and_resuming(make, tmp_path):
    def average(dtype):
        for epochs, path in [(3, None), (6, tmp_path / "run.ckpt")]:
            callback, plugin = make(), AmpPrecision(loss_scale=1)
            save = LambdaCallback(
                on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(tmp_path / "run.ckpt")
            )
            trainer = make_trainer(plugin, max_epochs=epochs, callbacks=[callback, save])
            # torch 2.9's SWALR has a method in its state.
            trainer.fit(Drift(dtype), [1.0] * 4, [0], ckpt_path=path, weights_only=False)
        assert len(trainer.callbacks) == 2 and trainer.precision == (
            "16-mixed" if dtype == torch.float32 else "bf16-mixed"
        )
        return next(callback._average_model.parameters()).item()

    assert 1.005 < average(torch.bfloat16) == pytest.approx(average(torch.float32), abs=1e-6)


def test_the_epoch_that_averaging_adds_for_batch_norm_takes_no_step():
    module, callback = Drift(torch.float32), StochasticWeightAveraging(2**-5, 1)
    module.norm = nn.BatchNorm1d(1).requires_grad_(False)
    make_trainer(AmpPrecision(), max_epochs=3, callbacks=[callback], limit_val_batches=0).fit(
        module, [1.0] * 2
    )
    assert module.weight.item() == callback._average_model.weight.item() > 1


def test_an_optional_closure_is_passed_on_without_loss_scaling():
    class Twice(torch.optim.SGD):
        def step(self, closure=None):
            closure()
            return super().step(closure)

    module = Drift(torch.bfloat16, Twice)
    make_trainer(AmpPrecision(), limit_val_batches=0).fit(module, [1.0] * 2)
    assert module.weight.item() == 1 + 2 / 32


def test_a_run_whose_every_step_was_skipped_says_so():
    with pytest.warns(pk.PrecisionKitWarning, match="All 2 steps.*loss itself was not finite"):
        make_trainer(AmpPrecision(), limit_val_batches=0).fit(Drift(torch.float32), [torch.nan] * 2)


def test_a_plugin_that_release_0_1_pickled_trains_as_a_new_one():
    modules = Llama(), Llama()
    stored = pickle.loads((ROOT / "tests/data/lightning-f53458d.pickle").read_bytes())
    for module, plugin in zip(modules, (stored, AmpPrecision(loss_scale=128)), strict=True):
        make_trainer(plugin).fit(module)
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
