import copy
import io
import itertools
import math

import pytest
import torch

import precision_kit as pk
from precision_kit import amp
from tests.amp.toys import LEVELS, masters, network, one_weight, scale, train


def build(level, device="cpu", seed=0, **options):
    model = network(device, seed)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-3 if level == "O3" else 1e-8)
    return amp.initialize(model, optimizer, opt_level=level, **options)


def through_a_file(**parts):
    file = io.BytesIO()
    torch.save({name: part.state_dict() for name, part in parts.items()}, file)
    file.seek(0)
    return torch.load(file, "cpu", weights_only=True)


def warm_up(model, optimizer, **options):
    train(model, optimizer, [0], math.inf, **options)
    train(model, optimizer, range(3), 1e-4, **options)  # Adam's second moments are below fp16's range.


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
def test_resume_is_exact_in_any_order(device, level):
    model, optimizer = build(level, device)
    warm_up(model, optimizer)
    saved = through_a_file(model=model, optimizer=optimizer, amp=amp)
    train(model, optimizer, range(3, 6), 1e-4)
    expected = (masters(optimizer).tolist(), amp.state_dict())
    for order in itertools.permutations(saved):
        model, optimizer = build(level, device, seed=1)
        for name in order:
            {"model": model, "optimizer": optimizer, "amp": amp}[name].load_state_dict(
                copy.deepcopy(saved[name])
            )
        train(model, optimizer, range(3, 6), 1e-4)
        assert (masters(optimizer).tolist(), amp.state_dict()) == expected


@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
def test_a_real_apex_file_has_its_masters_rebuilt(order, caplog):
    model, optimizer = build("O2")
    warm_up(model, optimizer)
    saved = through_a_file(model=model, optimizer=optimizer)
    del saved["optimizer"]["amp"]
    caplog.clear()
    for name in order:  # Into the same objects, whose masters have low bits of their own.
        {"model": model, "optimizer": optimizer}[name].load_state_dict(saved[name])
    for master, weight in zip(amp.master_params(optimizer), model.parameters(), strict=True):
        assert torch.equal(master, weight.float())
    second_moment = optimizer.state_dict()["state"][0]["exp_avg_sq"]
    assert second_moment.dtype == torch.float32 and 0 < second_moment.max() < 1e-9
    assert not caplog.messages


def test_state_loaded_before_initialize_stays_fp32():
    model, optimizer = build("O2")
    warm_up(model, optimizer)
    state, model = through_a_file(optimizer=optimizer)["optimizer"], network()
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(copy.deepcopy(state))
    amp.initialize(model, optimizer, opt_level="O2")
    assert torch.equal(optimizer.state_dict()["state"][0]["exp_avg_sq"], state["state"][0]["exp_avg_sq"])


def test_weights_loaded_after_initialize_reach_the_masters():
    model, optimizer = one_weight("O2")
    model.load_state_dict({"weight": torch.tensor([3.0])})
    assert masters(optimizer).item() == 3


def test_the_old_workaround_still_runs():
    model, optimizer = build("O2")
    warm_up(model, optimizer)
    saved, values = through_a_file(model=model, optimizer=optimizer), list(amp.master_params(optimizer))
    del saved["optimizer"]["amp"]
    model, optimizer = build("O2", seed=1)
    model.load_state_dict(saved["model"])
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    optimizer.load_state_dict(saved["optimizer"])
    for param, value in zip(amp.master_params(optimizer), values, strict=True):
        param.data.copy_(value.data)
    optimizer.step()
    assert all(map(torch.equal, amp.master_params(optimizer), values))


def test_state_goes_to_and_from_amp_optimizer():
    model, optimizer = build("O2")
    warm_up(model, optimizer)
    native = pk.AmpOptimizer(torch.optim.Adam(copy.deepcopy(model).parameters()))
    native.load_state_dict(optimizer.state_dict())
    assert native.loss_scale == 32768 and torch.equal(masters(native), masters(optimizer))
    other, fresh = build("O2", seed=1)
    other.load_state_dict(model.state_dict())
    fresh.load_state_dict(native.state_dict())
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 32768.0, "unskipped": 3}}
    assert torch.equal(masters(fresh), masters(optimizer))


def test_a_static_scale_in_the_optimizer_state_is_not_carried_over(caplog):
    state = build("O2", loss_scale=8)[1].state_dict()
    build("O2", loss_scale=16)[1].load_state_dict(state)
    assert scale() == 16 and not caplog.messages
    build("O2")[1].load_state_dict(state)
    assert scale() == 65536 and "starts from 65536" in caplog.text


def test_amp_state_loads_by_position_and_is_checked_first():
    build("O1", num_losses=2)
    good = {"loss_scale": 4.0, "unskipped": 7}
    for bad, error in [
        ({"loss_scaler0": good, "model": {}}, RuntimeError),
        ({"loss_scaler0": good, "loss_scaler1": {"loss_scale": 1.0}}, ValueError),
        ({"loss_scaler0": good, "loss_scaler1": {**good, "loss_scale": math.nan}}, ValueError),
        (None, TypeError),
    ]:
        with pytest.raises(error):
            amp.load_state_dict(bad)
        assert scale() == 65536
    with pytest.warns(UserWarning, match="num_losses=2"):
        amp.load_state_dict({"loss_scaler5": good})
    fresh = {"loss_scale": 65536.0, "unskipped": 0}
    assert amp.state_dict({"own": 1}) == {"own": 1, "loss_scaler0": good, "loss_scaler1": fresh}


def test_a_loaded_count_past_the_window_still_grows():
    model, optimizer = build("O2")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 128.0, "unskipped": 5000}})
    train(model, optimizer, [0])
    assert scale() == 256


@pytest.mark.parametrize("level", LEVELS)
def test_save_checkpoint_resumes_exactly(device, level, tmp_path):
    model, optimizer = build(level, device, num_losses=2)
    warm_up(model, optimizer, loss_id=1)
    train(model, optimizer, [0])
    pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    train(model, optimizer, range(3, 6), 1e-4, loss_id=1)
    expected = (masters(optimizer).tolist(), amp.state_dict())
    model, optimizer = build(level, device, seed=1, num_losses=2)
    pk.load_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    train(model, optimizer, range(3, 6), 1e-4, loss_id=1)
    assert (masters(optimizer).tolist(), amp.state_dict()) == expected


@pytest.mark.parametrize(("saved_at", "loaded_at"), list(itertools.permutations(["O0", "O1", "O2"], 2)))
def test_load_checkpoint_at_another_level(saved_at, loaded_at, tmp_path):
    model, optimizer = build(saved_at)
    warm_up(model, optimizer)
    pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    model, fresh = build(loaded_at, seed=1)
    pk.load_checkpoint(tmp_path / "run.pt", model=model, optimizer=fresh)
    fresh.step()
    assert torch.equal(masters(fresh), masters(optimizer))
    assert scale() == (1 if loaded_at == "O0" else 65536 if saved_at == "O0" else 32768)


@pytest.mark.parametrize("has_masters", [False, True])
def test_load_checkpoint_opens_an_apex_script_s_file(tmp_path, has_masters):
    model, optimizer = build("O2")
    warm_up(model, optimizer)
    saved = through_a_file(model=model, optimizer=optimizer, amp=amp)
    if not has_masters:
        del saved["optimizer"]["amp"]
    torch.save(saved, tmp_path / "run.pt")
    other, fresh = build("O2", seed=1)
    pk.load_checkpoint(tmp_path / "run.pt", model=other, optimizer=fresh)
    expected = amp.master_params(optimizer) if has_masters else model.parameters()
    assert all(map(torch.equal, amp.master_params(fresh), expected)) and amp.state_dict() == saved["amp"]


def test_weights_loaded_after_load_checkpoint_stand(tmp_path):
    model, optimizer = one_weight("O2")
    model.load_state_dict({"weight": torch.tensor([2.0])})
    optimizer.step()
    pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    model, optimizer = one_weight("O2")
    pk.load_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    model.weight.data.fill_(3)
    optimizer.step()
    assert model.weight.item() == 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", ["O2", "O3"])
def test_compact_adamw_resumes_bit_for_bit(level, dtype, tmp_path):
    def start():
        torch.manual_seed(0)
        model = torch.nn.Linear(256, 64)
        options = {"opt_level": level, "cast_model_type": dtype, "loss_scale": 1.0, "verbosity": 0}
        return amp.initialize(model, pk.CompactAdamW(model.parameters(), lr=1e-5), **options)

    def go(model, optimizer):
        for _ in range(5):
            with amp.scale_loss(model(torch.ones(4, 256)).sum(), optimizer) as loss:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"], list(amp.master_params(optimizer))

    go(*(first := start()))
    pk.save_checkpoint(tmp_path / "run.pt", model=first[0], optimizer=first[1])
    expected, (model, optimizer) = go(*first), start()
    pk.load_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(go(model, optimizer), expected, rtol=0, atol=0)
