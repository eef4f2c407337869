import contextlib
import copy
import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit import amp
from tests.amp.toys import LEVELS, Weight, backward, batch, masters, network, one_weight, scale, train
from tests.helpers import count_host_reads

pytestmark = pytest.mark.filterwarnings("error")


def gradient(optimizer):
    return next(amp.master_params(optimizer)).grad.item()


@pytest.mark.slow
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("loss_scale", [None, 100.0])
def test_any_mix_of_delays_and_loss_ids_sums(device, level, loss_scale):
    model, optimizer = one_weight(level, device, num_losses=2, loss_scale=loss_scale)
    amp._amp_state.loss_scalers[1]._loss_scale = 32
    for delays in itertools.product([False, True], repeat=3):
        for ids in ([0, 0, 0, 0], [0, 1, 1, 0], [1, 0, 1, 1]):
            optimizer.zero_grad()
            for delay, loss_id in zip([*delays, False], ids, strict=True):
                backward(model(0.125), (optimizer,), delay_unscale=delay, loss_id=loss_id)
            assert gradient(optimizer) == pytest.approx(0.5, rel=1e-6)


def test_delayed_blocks_count_once():
    model, optimizer = one_weight("O2")
    for delay in (True, True, False):
        backward(model(0.125), optimizer, delay_unscale=delay)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 65536.0, "unskipped": 1}}
    assert model.weight.grad.item() == 0.375 * 65536


def test_masters_keep_small_updates(device):
    model, optimizer = one_weight("O2", device)
    for _ in range(40):
        model.zero_grad()
        backward(model(1e-4), optimizer)
        optimizer.step()
    assert masters(optimizer).item() == pytest.approx(0.996, abs=1e-5)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("loss_scale", [None, 4.0])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_skips_one_step(device, level, loss_scale, bad, caplog):
    model, optimizer = one_weight(level, device, loss_scale=loss_scale)
    start = scale()
    backward(model(bad), optimizer)
    backward(model(0.25), optimizer)
    assert scale() == (start / 2 if start == 65536 else start)
    optimizer.zero_grad()
    backward(model(0.25), optimizer)
    assert optimizer.step() is None and model.weight.item() == 1
    assert caplog.messages[0].startswith("Gradient overflow.")
    optimizer.zero_grad()
    backward(model(0.25), optimizer)
    optimizer.step()
    assert model.weight.item() == 0.75


def test_limits_and_silence(caplog):
    model, optimizer = one_weight("O1", min_loss_scale=2.0**15, max_loss_scale=2.0**16, verbosity=0)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0**16, "unskipped": 1999}})
    backward(model(0.25), optimizer)
    assert scale() == 2**16
    for _ in range(3):
        backward(model(math.inf), optimizer)
    optimizer.step()
    assert scale() == 2**15 and not caplog.messages


def test_delay_overflow_check_only_unscales():
    model, optimizer = one_weight("O2")
    backward(model(0.25), optimizer, delay_overflow_check=True)
    assert gradient(optimizer) == 0.25 and amp.state_dict()["loss_scaler0"]["unskipped"] == 0


@pytest.mark.slow
def test_endless_nan_stops_training_with_the_weights_intact():
    model, optimizer = one_weight("O2", verbosity=0)
    with pytest.raises(pk.NonFiniteGradientsError, match=r"not finite in weight\. The loss itself"):
        for _ in range(200):
            optimizer.zero_grad()
            backward(model(math.nan), optimizer)
            optimizer.step()
    assert model.weight.item() == 1 and scale() > 0


def test_batch_norm_statistics_survive_an_overflow(device):
    model = network(device)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O2")
    train(model, optimizer, [0])
    before = model[1].running_mean.clone()
    backward(model(batch(1, device) * 1e6).mean(), optimizer)
    optimizer.step()
    assert torch.equal(model[1].running_mean, before)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
def test_two_models_two_optimizers_three_losses(device, level):
    def losses(a, b, x):
        return [a(x).pow(2).mean() / 20, (b(x) - 1).pow(2).mean() / 20, (a(x) - b(x)).pow(2).mean() / 20]

    models = [network(device, seed) for seed in (1, 2)]
    references = [copy.deepcopy(model).double() for model in models]
    optimizers = [torch.optim.SGD(model.parameters(), 0.2, momentum=0.9) for model in models]
    plain = [torch.optim.SGD(model.parameters(), 0.2, momentum=0.9) for model in references]
    starts = [masters(optimizer) for optimizer in plain]
    amp.initialize(models, optimizers, opt_level=level, num_losses=3, loss_scale="dynamic")
    reaches, overflows = [[0], [1], [0, 1]], {2: 1, 4: 2, 5: 2}  # The loss that overflows, by step.
    for step in range(10):
        for optimizer in (*optimizers, *plain):
            optimizer.zero_grad()
        for index, loss in enumerate(losses(*models, batch(step, device))):
            loss = loss * (math.inf if overflows.get(step) == index else 1)
            backward(loss, [optimizers[i] for i in reaches[index]], loss_id=index)
        sum(losses(*references, batch(step, device).double())).backward()
        for index in (0, 1):
            optimizers[index].step()
            if step not in overflows or index not in reaches[overflows[step]]:
                plain[index].step()
    assert [scale(index) for index in range(3)] == [65536, 32768, 16384]
    for ours, theirs, start in zip(optimizers, plain, starts, strict=True):
        assert (masters(ours) - masters(theirs)).norm() < 0.01 * (masters(theirs) - start).norm()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_optimizers_that_share_a_parameter(level):
    model = Weight()
    optimizers = [torch.optim.SGD(model.parameters(), 1.0) for _ in range(2)]
    amp.initialize(model, optimizers, opt_level=level)
    for _ in range(2):
        backward(model(0.125), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert model.weight.item() == 0.5
    with pytest.raises(ValueError, match="share a parameter"):
        backward(model(0.125), optimizers, delay_unscale=True)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("delays", [[False], [True], [False, True]])
def test_either_zero_grad_clears_everything(level, owner, set_to_none, delays):
    model, optimizer = one_weight(level)
    for then_backward in (False, True):
        for delay in delays:
            backward(model(0.125), optimizer, delay_unscale=delay)
        (model if owner == "model" else optimizer).zero_grad(set_to_none=set_to_none)
        if then_backward:
            backward(model(0.25), optimizer)
        optimizer.step()
        assert model.weight.item() == (0.75 if then_backward else 1)


@pytest.mark.parametrize("level", LEVELS)
def test_zero_grad_inside_the_block(level):
    model, optimizer = one_weight(level)
    backward(model(0.125), optimizer)
    with amp.scale_loss(model(0.25), optimizer) as scaled:
        optimizer.zero_grad()
        scaled.backward()
    assert gradient(optimizer) == 0.25


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("clear", [False, True])
def test_a_parameter_without_a_new_gradient_keeps_its_earlier_one(level, clear):
    models = [Weight(), Weight()]
    optimizer = torch.optim.SGD([model.weight for model in models], 1.0)
    amp.initialize(models, optimizer, opt_level=level)
    backward(models[0](0.125), optimizer)
    backward(models[1](0.25), optimizer)
    if clear:
        models[0].zero_grad()
    optimizer.step()
    assert masters(optimizer).tolist() == [1 if clear else 0.875, 0.75]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_exception_restores_the_earlier_gradients(level):
    model, optimizer = one_weight(level)
    backward(model(0.25), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(model(0.5), optimizer) as scaled:
        scaled.backward()
        raise MemoryError
    optimizer.step()
    assert model.weight.item() == 0.75


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sparse_gradients(level):
    model = nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 1.0), opt_level=level)
    for ids in ([0, 0], [0, 2]):
        backward(model(torch.tensor(ids)).sum() / 8, optimizer)
    optimizer.step()
    assert model.weight.flatten().tolist() == [0.625, 1, 0.875]


def test_second_derivatives_are_unscaled():
    model, optimizer = one_weight("O1")
    with warnings.catch_warnings(), amp.scale_loss(model(0.5).pow(2), optimizer) as scaled:
        warnings.simplefilter("ignore")
        scaled.backward(create_graph=True)
    assert torch.autograd.grad(model.weight.grad.sum(), model.weight)[0].item() == 0.5


def test_a_loss_need_not_be_a_scalar():
    model, optimizer = one_weight("O2")
    with amp.scale_loss(model(0.125).expand(2), optimizer) as scaled:
        assert scaled.tolist() == [8192, 8192]
        scaled.backward(torch.ones(2))
    assert gradient(optimizer) == 0.25


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_closure(level, kind):
    model = Weight()
    optimizer = kind(model.parameters(), lr=0.5 if kind is torch.optim.SGD else 1)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=8)

    def closure():
        optimizer.zero_grad()
        loss = (model(1.0) - 3).pow(2) * factor
        backward(loss, optimizer)
        return loss

    factor = math.inf
    optimizer.step(closure)
    assert model.weight.item() == 1
    factor = 1
    assert optimizer.step(closure=closure).item() == 4
    assert model.weight.item() == pytest.approx(3, abs=1e-2)


def test_added_and_unfrozen_parameters_get_masters():
    models = [Weight(), Weight().requires_grad_(False), Weight()]
    optimizer = torch.optim.SGD([models[0].weight, models[1].weight], 1.0)
    amp.initialize(models, optimizer, opt_level="O2")
    optimizer.add_param_group({"params": models[2].parameters()})
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": models[0].parameters()})
    models[1].requires_grad_()
    backward(sum(model(2.0**-14) for model in models), optimizer)
    optimizer.step()
    assert masters(optimizer).tolist() == [1 - 2.0**-14] * 3


@pytest.mark.parametrize("edited", ["weight", "master"])
def test_an_edit_stands(device, edited):
    model, optimizer = one_weight("O2", device)
    for _ in range(2):
        (model.weight if edited == "weight" else next(amp.master_params(optimizer))).data.fill_(0.5)
        backward(model(0.125), optimizer)
        optimizer.step()
        assert model.weight.item() == 0.375


@pytest.mark.parametrize("level", LEVELS)
def test_the_host_reads_once_a_step(device, level):
    model = network(device)
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level=level)
    train(model, optimizer, [0])
    optimizer.zero_grad()
    with count_host_reads() as reads:
        for delay in (False, True, False):
            backward(model(batch(0, device)).mean() / 20, optimizer, delay_unscale=delay)
        list(amp.master_params(optimizer))
        assert reads.count == 0
        optimizer.step()
    assert reads.count == 1


def test_calls_before_initialize():
    model = Weight()
    with pytest.raises(RuntimeError, match=r"scale_loss was called before amp\.initialize\. First write"):
        backward(model(1.0), torch.optim.SGD(model.parameters(), 1.0))
    with pytest.raises(RuntimeError, match=r"before amp\.initialize"):
        amp.load_state_dict({})


@pytest.mark.parametrize("level", LEVELS)
def test_step_after_a_delayed_block(level):
    model, optimizer = one_weight(level)
    backward(model(0.125), optimizer, delay_unscale=True)
    with pytest.raises(RuntimeError, match="delay_unscale=False"):
        optimizer.step()
    backward(model(0.125), optimizer)
    optimizer.step()
    assert model.weight.item() == 0.75


def test_other_wrong_uses():
    model, optimizer = one_weight("O2")
    with pytest.raises(ValueError, match=r"went through amp\.initialize, got \['Weight'\]"):
        backward(model(1.0), model)
    with pytest.raises(ValueError, match="num_losses"):
        backward(model(1.0), optimizer, loss_id=1)
    with pytest.raises(TypeError, match="item"):
        backward(1.0, optimizer)
    with amp.scale_loss(model(1.0), optimizer):
        with pytest.raises(RuntimeError, match="nested"):
            backward(model(1.0), optimizer)
        with pytest.raises(RuntimeError, match="after the with block"):
            optimizer.step()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_backward_pass_outside_scale_loss(level):
    model, optimizer = one_weight(level)
    optimizer.step()
    model(0.25).backward()
    with pytest.raises(RuntimeError, match=r"inside amp\.scale_loss"):
        optimizer.step()
    assert model.weight.item() == 1


@pytest.mark.parametrize("plain_first", [False, True])
@pytest.mark.parametrize("level", LEVELS)
def test_a_plain_pass_beside_a_block_is_added_and_checked_or_refused(level, plain_first):
    model, optimizer = one_weight(level, verbosity=0)
    for gradient in (math.inf, 0.25):
        passes = [lambda: backward(model(0.25), optimizer), model(gradient).backward]
        with (
            pytest.raises(RuntimeError, match="would be lost") if level == "O2" else contextlib.nullcontext()
        ):
            for run in passes[::-1] if plain_first else passes:
                run()
            optimizer.step()
        model.zero_grad()
    assert model.weight.item() == (1 if level == "O2" else 0.5)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_from_another_optimizers_block_are_refused_until_cleared(level, set_to_none):
    a, b = Weight(), Weight()
    first, second = (torch.optim.SGD(model.parameters(), 1.0) for model in (a, b))
    amp.initialize([a, b], [first, second], opt_level=level)
    backward(a(0.25) + b(0.25), first)
    for call in (second.step, lambda: backward(b(0.25), second)):
        with pytest.raises(RuntimeError, match="took no part"):
            call()
    backward(a(0.25) + b(0.25), first)
    b.zero_grad(set_to_none)
    backward(b(0.25), second)
    second.step()
    assert b.weight.item() == 0.75


def test_clipping_the_model_at_o2_is_refused():
    model, optimizer = one_weight("O2")
    backward(model(0.25), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"amp\.master_params"):
            optimizer.step()
    model.zero_grad()
    backward(model(0.125), optimizer)
    optimizer.step()
    assert model.weight.item() == 0.875


def test_edits_of_masters_and_weights_are_told_apart_element_by_element(device):
    model = nn.ParameterDict({"w": torch.tensor([1.0, 2.0, 3.0], device=device)})
    _, optimizer = amp.initialize(
        model, torch.optim.SGD(model.parameters(), 1.0), opt_level="O2", loss_scale=1
    )
    (master,) = amp.master_params(optimizer)
    master.data[:2] = master.data[:2].flip(0)
    model.w.data[2] = -3
    backward(model.w.sum(), optimizer)
    optimizer.step()
    assert model.w.tolist() == [1, 0, -4]


def test_the_script_s_own_autocast_round_the_loop(device):
    results = []
    for outer in (False, True):
        model = network(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        amp.initialize(model, optimizer, opt_level="O0", loss_scale="dynamic")
        with torch.autocast(device.type, torch.float16, enabled=outer):
            train(model, optimizer, range(6))
        results.append(masters(optimizer))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_scripts_can_set_the_scaler_s_rule():
    model, optimizer = one_weight("O2", num_losses=2)
    scaler = amp._amp_state.loss_scalers[1]
    scaler._loss_scale, scaler._scale_seq_len, scaler._min_loss_scale, scaler._max_loss_scale = 8, 2, 8, 16
    scales = []
    for value in (0.25, 0.25, 0.25, 0.25, math.inf, math.inf):
        backward(model(value), optimizer, loss_id=np.int64(1))
        scales.append(scale(1))
    assert scales == [8, 16, 16, 16, 8, 8] and scaler._scale_seq_len == 2
    assert amp._amp_state.opt_properties.options["cast_model_type"] == torch.float16
    with pytest.raises(AttributeError, match="_has_overflow"):
        scaler._has_overflow = True
