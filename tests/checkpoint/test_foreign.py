"""Files of other tools. timm, open_clip and Lightning write theirs here."""

import argparse
import zipfile
from collections import OrderedDict
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import precision_kit as pk
from tests.checkpoint.runs import assert_same, build, network, refused, state_of, trained


def stepped(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    return optimizer


def used_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
    scaler.load_state_dict({**scaler.state_dict(), "_growth_tracker": 2})
    return scaler


def resume(path, model, optimizer, target=None, has_scheduler=False):
    """Load into an fp16 run, which must then hold the fp32 run's exact weights and state."""
    run = build("fp16 weights", seed=1, model=target)
    result = pk.load_checkpoint(path, **(run if has_scheduler else {**run, "scheduler": None}))
    state = run["optimizer"].state_dict()
    assert_same(list(state["amp"]["master_weights"].values()), [p.detach() for p in model.parameters()])
    assert_same(state["state"], optimizer.state_dict()["state"])
    assert state["param_groups"][0]["lr"] == optimizer.param_groups[0]["lr"]
    scaler = state["amp"]["scaler"]
    return result, (scaler["scale"], scaler["_growth_tracker"]), run


def test_timm(tmp_path):
    from timm.utils import CheckpointSaver, NativeScaler

    model, scaler, args = network(), NativeScaler("cpu"), argparse.Namespace(model="net", lr=0.1)
    optimizer = stepped(model)
    scaler.load_state_dict(used_scaler().state_dict())
    saver = CheckpointSaver(model, optimizer, args, network(), scaler, checkpoint_dir=str(tmp_path))
    saver.save_checkpoint(4, metric=np.float64(0.75))
    result, scale, _ = resume(tmp_path / "last.pth.tar", model, optimizer)
    assert (result.epoch, result.step, scale) == (4, None, (128, 2))
    assert_same((result.extra["args"], result.extra["metric"]), (args, np.float64(0.75)))
    assert result.extra["state_dict_ema"].keys() == model.state_dict().keys()
    assert not {"state_dict", "optimizer", "amp_scaler", "epoch"} & set(result.extra)


def test_open_clip(tmp_path):
    from open_clip import CLIP
    from open_clip.task import CLIPTask, save_checkpoint

    def clip():
        vision = {"layers": 1, "width": 8, "head_width": 8, "patch_size": 4, "image_size": 8}
        return CLIP(8, vision, {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1})

    model = clip()
    optimizer = stepped(model)
    stored = save_checkpoint(CLIPTask(model), optimizer, 3, used_scaler(), "run", global_step=30)
    torch.save(stored, tmp_path / "epoch_3.pt")
    result, scale, _ = resume(tmp_path / "epoch_3.pt", model, optimizer, clip().half())
    assert (result.epoch, result.step, scale, result.extra) == (3, 30, (128, 2), {"name": "run"})


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Task(lightning.LightningModule):
        def __init__(self, rate=0.003):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()

        def training_step(self, batch):
            return self.net(batch).float().pow(2).mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    task, path = Task(), tmp_path / "last.ckpt"
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    plugin = MixedPrecision("16-mixed", "cpu", used_scaler())
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, plugins=plugin, default_root_dir=tmp_path, **quiet
    )
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(12, 8), batch_size=4))
    trainer.save_checkpoint(path)
    for target in (Task().half(), network().half()):
        result, scale, run = resume(path, task, trainer.optimizers[0], target, has_scheduler=True)
        assert (result.epoch, result.step, scale) == (1, 3, (128, 5))
        assert run["scheduler"].last_epoch == 1 and result.extra["hyper_parameters"] == {"rate": 0.003}


@pytest.mark.filterwarnings("ignore")
def test_lightnings_weight_average_is_for_evaluation_and_not_for_a_resume(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(8, 1)

        def training_step(self, batch):
            return self.net(batch).pow(2).mean()

        def on_train_batch_end(self, *_):
            self.trained = self.net.weight.detach().clone()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callbacks = [EMAWeightAveraging(), ModelCheckpoint(tmp_path, "a")]
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(task := Task(), torch.utils.data.DataLoader(torch.randn(12, 8), batch_size=4))
    assert not torch.equal(task.net.weight, task.trained)  # It ends with the average.
    resumed, average, evaluated = nn.Linear(8, 1), Task(), Task()
    pk.load_checkpoint(tmp_path / "a.ckpt", model=resumed, stateful={"state_dict": average})
    pk.load_checkpoint(tmp_path / "a.ckpt", model=evaluated, mode="eval")
    assert torch.equal(resumed.weight, task.trained)
    assert_same([average.state_dict(), evaluated.state_dict()], [task.state_dict()] * 2)


APEX = OrderedDict(loss_scaler0={"loss_scale": 128.0, "unskipped": 2})
MEGATRON = {"scale": torch.tensor([128.0]), "growth_tracker": 2, "hysteresis_tracker": 2}


def by_name(optimizer, names):
    """What torch's get_optimizer_state_dict gives, here in reverse order."""
    (group,) = optimizer["param_groups"]
    state = {names[index]: value for index, value in optimizer["state"].items()}
    return {"state": state, "param_groups": [{**group, "params": names[::-1]}]}


def layouts(model, optimizer, scheduler):
    """Each file's entries, the loss scale and count that it gives, and the keys that are left over."""
    weights = {f"module.{key}": value for key, value in model.items()}
    plain, named = {"model": weights, "optimizer": optimizer}, [key for key in model if key[2] in "wb"]
    states = {"network_state": weights, "optimizer_state": optimizer, "scheduler_state": scheduler}
    fairseq = {"model": weights, "last_optimizer_state": {**optimizer, "loss_scale": 128}}
    megatron = {"model": weights, "optimizer": {"optimizer": optimizer, "grad_scaler": MEGATRON}}
    return {
        "apex": ({**plain, "scheduler": scheduler, "amp": APEX, "best": 0.5}, (128, 2), {"best"}),
        "network_state": (states, (1024, 0), set()),
        "fairseq": (fairseq, (128, 0), {"loss_scale"}),
        "megatron": (megatron, (128, 2), {"optimizer"}),
        "two losses": ({**plain, "amp": {**APEX, "loss_scaler1": APEX["loss_scaler0"]}}, (128, 2), {"amp"}),
        "disabled scaler": ({**plain, "scaler": {}}, (1024, 0), {"scaler"}),
        "named state": ({**plain, "optimizer": by_name(optimizer, named)}, (1024, 0), set()),
    }


@pytest.mark.parametrize(
    "layout", ["apex", "network_state", "fairseq", "megatron", "two losses", "disabled scaler", "named state"]
)
def test_layouts(tmp_path, layout):
    model = network()
    optimizer = stepped(model)
    scheduler = {**build()["scheduler"].state_dict(), "last_epoch": 7}
    stored, scale, extra = layouts(model.state_dict(), optimizer.state_dict(), scheduler)[layout]
    torch.save({**stored, "epoch": np.int64(7)}, tmp_path / "a.pt")
    has_scheduler = any("scheduler" in key for key in stored)
    result, loaded_scale, run = resume(tmp_path / "a.pt", model, optimizer, None, has_scheduler)
    assert (loaded_scale, set(result.extra), result.epoch) == (scale, extra, 7)
    assert run["scheduler"].last_epoch == (7 if has_scheduler else 0)


def test_an_amp_optimizer_saved_by_hand_keeps_its_masters(tmp_path):
    first, second = trained(), build(seed=1)
    torch.save(state_of(first), tmp_path / "a.pt")
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert_same(state_of(second), state_of(first))
    wide = build("fp32")
    pk.load_checkpoint(tmp_path / "a.pt", **wide)
    masters = state_of(first)["optimizer"]["amp"]["master_weights"]
    assert_same([param.detach() for param in wide["model"].parameters()], list(masters.values()))


def test_what_cannot_be_used_comes_back_in_extra(tmp_path):
    model = network()
    several = [stepped(model).state_dict()] * 2
    harmless = [np.arange(3), np.array(["a"]), np.float32(1), Path("a"), torch.__version__, b"", range(2)]
    stored = {"optimizer_states": several, "scaler": used_scaler().state_dict(), "harmless": harmless}
    torch.save({"state_dict": model.state_dict(), **stored}, tmp_path / "a.pt")
    run = {"model": model, "optimizer": stepped(model)}
    refused(tmp_path / "a.pt", run, r"2 optimizers come back in extra\['optimizer_states'\]")
    assert_same(pk.load_checkpoint(tmp_path / "a.pt", **run, strict=False).extra, stored)


def test_settings_under_the_keys_of_states_are_extras(tmp_path, caplog):
    stored = {"amp": {"loss_scale": "dynamic"}, "optimizer": {"name": "adam", "betas": [0.9, 0.99]}}
    torch.save({"model": network().state_dict(), **stored}, tmp_path / "a.pt")
    assert pk.load_checkpoint(tmp_path / "a.pt", **build(), strict=False).extra == stored
    assert "no state of an optimizer, so that starts afresh" in caplog.text


def test_apexs_fused_adam_counts_steps_by_group(tmp_path):
    model = network()
    expected = stepped(model).state_dict()
    state = {index: {k: v for k, v in own.items() if k != "step"} for index, own in expected["state"].items()}
    group = {
        key: expected["param_groups"][0][key] for key in ("lr", "betas", "eps", "weight_decay", "params")
    }
    theirs = {"state": state, "param_groups": [{**group, "bias_correction": True, "step": 1}]}
    torch.save({"model": model.state_dict(), "optimizer": theirs}, tmp_path / "a.pt")
    optimizer = torch.optim.AdamW(model.parameters())
    pk.load_checkpoint(tmp_path / "a.pt", model=model, optimizer=optimizer)
    assert_same(optimizer.state_dict()["state"], expected["state"])


def test_safetensors_with_a_tied_weight_left_out(tmp_path):
    first, second = (nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)) for _ in range(2))
    untied = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    for model in (first, second):
        model[1].weight = model[0].weight
    save_model(first, str(tmp_path / "model.safetensors"))
    result = pk.load_checkpoint(tmp_path / "model.safetensors", model=second)
    assert result == pk.LoadResult(None, None, {}, [], [])
    assert_same(second.state_dict(), first.state_dict())
    refused(tmp_path / "model.safetensors", {"model": untied}, "it lacks")


@pytest.mark.parametrize(
    "state", [APEX, MEGATRON, {"grad_scaler": MEGATRON}, used_scaler().state_dict()], ids=range(4)
)
def test_scaler_states_convert_in_and_out(state):
    ours, theirs = pk.LossScaler(), torch.amp.GradScaler("cpu")
    ours.load_state_dict(pk.convert_scaler_state(state))
    for source in (ours, state):
        theirs.load_state_dict(pk.convert_scaler_state(source, to="torch"))
        assert_same(pk.convert_scaler_state(source, to="torch"), used_scaler().state_dict())
        assert_same(pk.convert_scaler_state(source, to="apex"), APEX)
        assert theirs.get_scale() == 128


def test_several_scalers_convert_only_to_apexs_form():
    both = OrderedDict(APEX, loss_scaler1={"loss_scale": 4.0, "unskipped": 1})
    assert_same(pk.convert_scaler_state(both, to="apex"), both)
    assert pk.convert_scaler_state(both["loss_scaler1"]) == {"scale": 4, "_growth_tracker": 1}
    with pytest.raises(ValueError, match="has 2 loss scalers"):
        pk.convert_scaler_state(both)


def test_bad_scaler_states():
    for state in ({}, None, {"size": 1}):
        with pytest.raises(ValueError, match="no loss scale"):
            pk.convert_scaler_state(state)
    with pytest.raises(ValueError, match="to must be"):
        pk.convert_scaler_state(APEX, to="jax")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_file_written_on_windows(tmp_path, trusted):
    first, second, out = network(), network(), PureWindowsPath("C:/runs/a")
    torch.save({"state_dict": first.state_dict(), "args": argparse.Namespace(out=out)}, tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as old, zipfile.ZipFile(tmp_path / "b.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\nPureWindowsPath\n", b"\nWindowsPath\n"))
    assert pk.load_checkpoint(tmp_path / "b.pt", model=second, trusted=trusted).extra["args"].out == out
    assert_same(second.state_dict(), first.state_dict())
