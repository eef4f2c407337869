import argparse
import collections
import itertools
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import precision_kit as pk
from tests.checkpoint.runs import PRECISIONS, assert_same, build, network, state_of, train, trained
from tests.helpers import run_python

CASES = [(precision, fused) for precision in PRECISIONS for fused in (False, True)]


def resume_all(folder, device):
    for number, (precision, fused) in enumerate(CASES):
        run = build(precision, device, seed=1, fused=fused)
        step = pk.load_checkpoint(f"{folder}/{number}.pt", **run).step
        torch.save(state_of(train(run, range(step, 10))), f"{folder}/{number}.end")


@pytest.mark.slow
def test_a_run_resumed_in_a_new_process_equals_the_unbroken_one(tmp_path, device):
    expected = []
    for number, (precision, fused) in enumerate(CASES):
        expected.append(state_of(train(build(precision, device, fused=fused), range(10))))
        pk.save_checkpoint(tmp_path / f"{number}.pt", **trained(precision, device, fused=fused), step=5)
    run_python("-c", f"from {__name__} import *; resume_all({str(tmp_path)!r}, {str(device)!r})")
    for number, state in enumerate(expected):
        assert state["optimizer"]["state"][0]["step"] == 8  # Two overflows were skipped.
        assert_same(torch.load(tmp_path / f"{number}.end", weights_only=False), state)


def precise_weights(run):
    return [param.detach().float() for param in run["optimizer"].param_groups[0]["params"]]


@pytest.mark.parametrize(("saved", "resumed"), list(itertools.permutations(PRECISIONS, 2)))
def test_each_precision_resumes_in_each_other(tmp_path, device, caplog, saved, resumed):
    first, second = trained(saved, device), build(resumed, device, seed=1)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert_same(precise_weights(second), precise_weights(first))
    rounded = [weight.to(PRECISIONS[resumed][0]) for weight in precise_weights(first)]
    assert_same([param.detach() for param in second["model"].parameters()], rounded)
    assert_same(*(state_of(run)["optimizer"]["state"] for run in (second, first)))

    scaled, half = (["fp16" in saved, "fp16" in resumed], ["weights" in saved, "weights" in resumed])
    assert ("loss scale" in caplog.text) == (scaled[0] != scaled[1])
    assert ("master weights" in caplog.text) == (half[0] != half[1])
    if all(scaled):
        assert second["optimizer"].loss_scale == first["optimizer"].loss_scale == 512
    train(second, [5])
    assert second["optimizer"].state_dict()["state"][0]["step"] == 5


def test_tiny_moments_and_the_low_bits_of_masters_survive(tmp_path):
    first, second = trained(), build(seed=1)
    for state in first["optimizer"].state.values():
        state["exp_avg_sq"].fill_(1e-10)
    assert not torch.equal(precise_weights(first)[0], first["model"][0].weight.float())
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert_same(state_of(second), state_of(first))


@pytest.mark.parametrize("widened", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16 weights", "bf16 weights"])
def test_a_weight_wins_where_its_master_is_stale(tmp_path, precision, widened):
    first, second = trained(), build(precision, seed=1)
    if widened:  # As apex's O2 does.
        first["model"].register_state_dict_post_hook(
            lambda _, state, *__: state.update({k: v.float() for k, v in state.items() if v.dim()})
        )
    first["model"][0].weight.data[0] = 3
    expected = precise_weights(first)[0].clone()
    expected[0] = 3
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second, mode="eval")
    second["optimizer"].param_groups[0]["lr"] = 0
    train(second, [0])
    assert_same(precise_weights(second)[0], expected)


@pytest.mark.parametrize(("mode", "counters"), [("eval", (5, 1.5)), ("pretrain", (0, 0))])
def test_the_other_modes_load_only_weights(tmp_path, mode, counters):
    first, second = trained(), build(seed=1)
    pk.save_checkpoint(tmp_path / "a.pt", **first, step=np.int64(5), epoch=torch.tensor(1.5), extra={"a": 1})
    torch.rand(1)
    before, rng = state_of(second), pk.get_rng_state()
    result = pk.load_checkpoint(tmp_path / "a.pt", **second, mode=mode)
    assert_same((result.step, result.epoch, result.extra), (*counters, {"a": 1}))
    assert_same(pk.get_rng_state(), rng)
    before["model"] = state_of(first)["model"]
    before["optimizer"]["amp"]["master_weights"] = state_of(first)["optimizer"]["amp"]["master_weights"]
    assert_same(state_of(second), before)


def test_an_overflow_in_the_first_step_falls_back_on_the_loaded_statistics(tmp_path):
    first, second = trained(), build(seed=1)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    second["optimizer"].backward(second["model"](torch.full((4, 8), torch.inf).half()).sum())
    second["optimizer"].step()
    assert torch.equal(second["model"][1].running_mean, first["model"][1].running_mean)


def plain_run(kind, dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4)).to(dtype)
    return {"model": model, "optimizer": kind(model.parameters(), **options)}


def plain_steps(run, count):
    def closure():
        run["optimizer"].zero_grad()
        loss = run["model"](x).pow(2).mean()
        loss.backward()
        return loss

    for _ in range(count):
        x = torch.randn(4, 8).to(run["model"][0].weight)
        run["optimizer"].step(closure)
    return run


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (torch.optim.SGD, torch.float32, {"momentum": 0.9}),
        (torch.optim.NAdam, torch.bfloat16, {}),  # It keeps fp32 scalars, which torch's own load rounds.
        (torch.optim.Adafactor, torch.float32, {}),
        (torch.optim.LBFGS, torch.float64, {"max_iter": 2}),
        (torch.optim.Adam, torch.float32, {"lr": torch.tensor(0.01)}),
    ],
)
def test_plain_optimizers_resume_exactly(tmp_path, kind, dtype, options):
    first, second = plain_steps(plain_run(kind, dtype, **options), 3), plain_run(kind, dtype, **options)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    expected = state_of(plain_steps(first, 3))
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert_same(state_of(plain_steps(second, 3)), expected)


def test_quantized_moments_stay_quantized(tmp_path):
    low_bit = pytest.importorskip("torchao.optim")

    def make():
        model = nn.Linear(64, 64, bias=False)
        return {"model": model, "optimizer": low_bit.AdamW8bit(model.parameters())}

    first, second = make(), make()
    first["model"].weight.grad = torch.randn(64, 64)
    with torch.compiler.set_stance("force_eager"):
        first["optimizer"].step()
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    (tmp_path / "a.pt").write_bytes(bytes((tmp_path / "a.pt").stat().st_size))
    saved, loaded = (run["optimizer"].state[run["model"].weight]["exp_avg"] for run in (first, second))
    assert type(loaded) is type(saved) is not torch.Tensor
    assert_same((loaded.codes, loaded.scale), (saved.codes, saved.scale))


def test_plain_and_wrapped_optimizers_load_each_other(tmp_path, caplog):
    first, model = trained(), network()
    plain = torch.optim.AdamW(model.parameters(), fused=True)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", model=model, optimizer=plain)
    assert "loss scale of 512 is not used" in caplog.text
    assert plain.param_groups[0]["fused"] and plain.param_groups[0]["lr"] == 0.01 * np.cos(0.5)
    pk.save_checkpoint(tmp_path / "b.pt", model=model, optimizer=plain)
    second = build(seed=1)
    pk.load_checkpoint(tmp_path / "b.pt", **second, strict=False)
    assert "no state of a scheduler, so that starts afresh" in caplog.text
    assert_same(precise_weights(second), precise_weights(first))
    assert_same(*(state_of(run)["optimizer"]["state"] for run in (second, first)))


def test_unknown_keys_of_the_amp_entry_pass_through(tmp_path):
    class Extended(torch.optim.SGD):
        def state_dict(self):
            amp = {"version": 1, "scaler": None, "master_weights": {}, "more": self.more}
            return {**super().state_dict(), "amp": amp}

        def load_state_dict(self, state):
            self.more = state["amp"]["more"]

    first, second = plain_run(Extended), plain_run(Extended)
    first["optimizer"].more, second["optimizer"].more = [{"scale": 2.0}, None], []
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert second["optimizer"].more == [{"scale": 2.0}, None]


def test_extras_keep_their_types_and_plain_torch_opens_the_file(tmp_path):
    extra = {
        "best": np.float64(0.5),
        "scalars": (np.float16(0.1), np.uint64(2**64 - 1), np.bool_(True), np.str_("a"), np.complex64(1j)),
        "arrays": [np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2))],
        "args": argparse.Namespace(lr=np.float32(0.1), out=Path("a/b"), inner=types.SimpleNamespace(a=1)),
        "history": collections.defaultdict(list, loss=[1.0]),
        "window": collections.deque([1, 2], maxlen=5),
        "plain": [None, b"", b"a", {1, 2}, torch.ones(2), torch.float16, collections.Counter("aab")],
        3: {(1, 2): 1},
    }
    run = trained()
    pk.save_checkpoint(tmp_path / "a.pt", **run, extra=extra)
    loaded = pk.load_checkpoint(tmp_path / "a.pt", **build()).extra
    assert_same(loaded, extra)
    assert loaded["window"].maxlen == 5 and loaded["history"]["new"] == []

    stored = torch.load(tmp_path / "a.pt", weights_only=True)
    assert_same(stored["model"], run["model"].state_dict())
    assert stored["model"]._metadata == run["model"].state_dict()._metadata
    assert_same(stored["extra"]["best"], 0.5)
    build()["optimizer"].load_state_dict(stored["optimizer"])


def test_nothing_loaded_depends_on_the_file_afterwards(tmp_path):
    first, second, path = trained(), build(seed=1), tmp_path / "a.pt"
    pk.save_checkpoint(path, **first, extra={"a": torch.ones(5000), "b": np.ones(5000)})
    extra = pk.load_checkpoint(path, **second).extra
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same(state_of(second), state_of(first))
    assert extra["a"].sum() == extra["b"].sum() == 5000


def int8_network(inference=False):
    model = nn.Sequential(nn.Linear(8, 70), nn.ReLU(), nn.Linear(70, 4))
    pk.convert_to_int8(model)
    return pk.convert_int8_model_to_inference_mode(model) if inference else model


def test_float_and_int8_training_runs_resume_each_other(tmp_path):
    first = trained("fp32", model=int8_network())
    second = build("fp32", model=pk.convert_to_float(int8_network()))
    third = build("fp32", model=int8_network())
    for source, target in ((first, second), (second, third)):
        pk.save_checkpoint(tmp_path / "a.pt", **source)
        pk.load_checkpoint(tmp_path / "a.pt", **target)
        assert_same(state_of(target), state_of(first))


@pytest.mark.parametrize(("saved", "loaded"), [(True, True), (True, False), (False, True)])
def test_int8_inference_models_round_trip(tmp_path, device, saved, loaded):
    first, second = int8_network(saved).to(device), int8_network(loaded).to(device)
    pk.save_checkpoint(tmp_path / "a.pt", model=first)
    result = pk.load_checkpoint(tmp_path / "a.pt", model=second)
    assert result.missing_keys == result.unexpected_keys == []
    x = torch.randn(3, 8, device=device)
    assert torch.equal(second(x), first(x))
