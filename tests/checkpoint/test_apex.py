"""Runs that use apex's interface."""

import pytest
import torch

import precision_kit as pk
from precision_kit import amp
from precision_kit.compat.fp16_optimizer import FP16_Optimizer
from tests.amp.toys import LEVELS, batch, network, train
from tests.checkpoint.runs import assert_same, refused, state_of


@pytest.fixture(autouse=True)
def _fresh_amp_state():
    yield
    amp._amp_state.__init__()


def build(level, device="cpu", seed=0, **options):
    """NAdam keeps fp32 scalars beside moments of the parameter's dtype."""
    model = network(device, seed)
    optimizer = torch.optim.NAdam(model.parameters(), 1e-3, eps=1e-3)
    amp.initialize(model, optimizer, opt_level=level, **options)
    return {"model": model, "optimizer": optimizer}


def steps(run, numbers=range(3)):
    train(run["model"], run["optimizer"], numbers)
    return run


def save_as_apex_does(path, run, **entries):
    state = state_of(run)
    del state["optimizer"]["amp"]
    torch.save({**state, "amp": amp.state_dict(), **entries}, path)


@pytest.mark.parametrize("level", LEVELS)
def test_a_resume_at_the_same_level_is_exact_and_says_nothing(tmp_path, device, caplog, level):
    first = steps(build(level, device))
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    expected = state_of(steps(first, range(3, 5)))
    second = build(level, device, seed=1)
    caplog.clear()
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert not caplog.messages
    assert_same(state_of(steps(second, range(3, 5))), expected)


def test_apexs_own_file_resumes_at_o3_without_a_word(tmp_path, caplog):
    first = steps(build("O3"))
    save_as_apex_does(tmp_path / "a.pt", first)
    second = build("O3", seed=1)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert not caplog.messages
    assert_same(state_of(second)["optimizer"]["state"], state_of(first)["optimizer"]["state"])


@pytest.mark.parametrize("by_apex", [False, True])
@pytest.mark.parametrize(("saved", "resumed"), [("O3", "O0"), ("O3", "O2"), ("O0", "O3"), ("O2", "O3")])
def test_the_state_takes_the_dtype_of_another_level(tmp_path, caplog, saved, resumed, by_apex):
    first, path = steps(build(saved)), tmp_path / "a.pt"
    save_as_apex_does(path, first) if by_apex else pk.save_checkpoint(path, **first)
    moment, second = state_of(first)["optimizer"]["state"][0]["exp_avg"], build(resumed, seed=1)
    pk.load_checkpoint(path, **second)
    dtype = torch.float16 if resumed == "O3" else torch.float32
    assert f"cast from {moment.dtype} to {dtype}" in caplog.text
    assert_same(state_of(second)["optimizer"]["state"][0]["exp_avg"], moment.to(dtype))
    steps(second)


SCALES = {f"loss_scaler{i}": {"loss_scale": 2.0 ** (3 + i), "unskipped": 5 + i} for i in range(3)}


@pytest.mark.parametrize("losses", [1, 2, 3, 4])
def test_every_loss_scaler_of_apexs_file_loads(tmp_path, caplog, losses):
    save_as_apex_does(tmp_path / "a.pt", steps(build("O1")), amp=SCALES)
    extra = pk.load_checkpoint(tmp_path / "a.pt", **build("O1", num_losses=losses)).extra
    fresh = {"loss_scale": 65536.0, "unskipped": 0}
    assert list(amp.state_dict().values()) == [*SCALES.values(), fresh][:losses]
    assert extra == ({"amp": SCALES} if losses < 3 else {})
    assert (f"only {losses} of its 3 loss scales" in caplog.text) == (losses < 3)
    assert bool(caplog.messages) == (losses != 3)


def test_a_bad_second_scaler_changes_nothing(tmp_path):
    scales = {**SCALES, "loss_scaler1": {"loss_scale": -1.0, "unskipped": 0}}
    save_as_apex_does(tmp_path / "a.pt", steps(build("O1")), amp=scales)
    refused(
        tmp_path / "a.pt", steps(build("O3", seed=1, num_losses=3, loss_scale="dynamic")), "scale must be"
    )


def test_a_static_scale_stays_and_the_files_is_not_lost(tmp_path, caplog):
    save_as_apex_does(tmp_path / "a.pt", steps(build("O1")))
    extra = pk.load_checkpoint(tmp_path / "a.pt", **build("O1", loss_scale=8)).extra
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 8
    assert "loss scale of 65536 is not used" in caplog.text and "amp" in extra


def test_fp16_optimizer_keeps_the_low_bits_of_its_masters(tmp_path):
    def make(seed):
        model = network(seed=seed).half()
        return {"model": model, "optimizer": FP16_Optimizer(torch.optim.Adam(model.parameters()))}

    first, second = make(0), make(1)
    first["optimizer"].backward(first["model"](batch(0).half()).float().pow(2).mean())
    first["optimizer"].step()
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert_same(state_of(second), state_of(first))
