import contextlib
import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs, GradScalerKwargs
from torch import nn

import precision_kit as pk
from precision_kit.integrations.accelerate import AmpAccelerator
from tests.integrations import runs

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")


def train(folder, case="fp16", clip="at once", resume=False, **options):
    accelerator = AmpAccelerator(
        cpu=True, gradient_accumulation_steps=runs.MICRO_BATCHES, amp=runs.amp(case), **options
    )
    accelerator.dataloader_config.split_batches = True  # Or the scheduler would step once for each rank.
    plain = runs.llama(case)
    model, optimizer, scheduler = accelerator.prepare(plain, *runs.adamw(plain))
    if resume:
        accelerator.load_state(folder)
    norms = []
    for index, batch in enumerate(runs.own_batches()[resume * runs.SAVED_AT * runs.MICRO_BATCHES :]):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients and clip == "value":
                accelerator.clip_grad_value_(model.parameters(), runs.MAX_VALUE)
            elif accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), runs.MAX_NORM).item())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if not resume and index + 1 == runs.SAVED_AT * runs.MICRO_BATCHES:
            accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    return runs.outcome(plain, optimizer.optimizer), norms


def check_run(folder, case):
    expected, norms = runs.plain_loop(case, "at once")
    actual, logged = train(folder, case)
    runs.assert_identical(actual, expected)
    runs.assert_same_norms(logged, norms)
    runs.assert_identical(train(folder, case, resume=True)[0], expected)
    return actual


@pytest.mark.slow
@pytest.mark.parametrize("case", runs.CASES)
def test_a_run_and_its_resumption_end_where_the_plain_loop_does(case, tmp_path):
    check_run(tmp_path, case)


def test_clipping_by_value_does_not_hide_an_overflow(tmp_path):
    runs.assert_identical(train(tmp_path, clip="value")[0], runs.plain_loop(clip="value")[0])


def prepared(count=1, dtype=torch.float16, **amp):
    """Weights of ones under SGD at rate 1."""
    accelerator = AmpAccelerator(cpu=True, amp={"loss_scale": pk.LossScaler(1024), **amp})
    models = [nn.ParameterDict({"w": torch.ones(2, dtype=dtype)}) for _ in range(count)]
    optimizers = [accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1.0))[1] for model in models]
    return accelerator, [model.w for model in models], optimizers


def loss_with(weight, *gradient):
    return (weight.float() * torch.tensor(gradient)).sum()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_model_shows_true_gradients_and_edits_count(dtype):
    accelerator, (weight,), (optimizer,) = prepared(dtype=dtype)
    accelerator.backward(loss_with(weight, 3.0, 4.0))
    accelerator.unscale_gradients()
    assert weight.grad.tolist() == [3, 4]
    assert accelerator.clip_grad_norm_(weight, 2.0, norm_type="inf") == 4
    assert weight.grad.tolist() == pytest.approx([1.5, 2])
    weight.grad[0] = 0.25
    optimizer.step()
    assert weight.tolist() == pytest.approx([0.75, -1], abs=1e-5)


def test_several_optimizers_share_a_norm_and_skip_alone():
    accelerator, (first, second), optimizers = prepared(2)
    schedulers = accelerator.prepare(
        *(torch.optim.lr_scheduler.StepLR(o.optimizer.optimizer, 9) for o in optimizers)
    )
    accelerator.backward(loss_with(first, 3.0, 0.0) + loss_with(second, 0.0, 4.0))
    assert accelerator.clip_grad_norm_([first, second], 2.5) == 5
    accelerator.backward(loss_with(second, torch.inf, 0.0))
    for each in (*optimizers, *schedulers):
        each.step()
    assert (first.tolist(), second.tolist()) == ([-0.5, 1], [1, 1])
    assert [scheduler.scheduler.last_epoch for scheduler in schedulers] == [1, 0]
    assert accelerator.optimizer_step_was_skipped


def test_gradients_that_wait_follow_a_scale_that_another_optimizer_lowers():
    accelerator, (waiting, other), optimizers = prepared(2)
    for gradient in (1.0, 2.0**-12, torch.inf, 1.0):
        accelerator.backward(loss_with(waiting, 0.25, 0.5) + loss_with(other, gradient, 0.0))
        optimizers[1].step()
        optimizers[1].zero_grad()
    assert optimizers[0].optimizer.loss_scale == 512
    optimizers[0].step()
    assert waiting.tolist() == [0, -1]
    assert optimizers[1].optimizer.master(other).tolist() == [-1 - 2.0**-12, 1]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float16),
        ({"mixed_precision": "bf16"}, torch.bfloat16),
        ({"amp": {"dtype": torch.bfloat16}}, torch.bfloat16),
        ({"amp": {"dtype": torch.float32}}, torch.float32),
    ],
)
def test_models_compute_in_the_dtype_and_return_fp32(options, dtype):
    accelerator, layer, x, seen = AmpAccelerator(cpu=True, **options), nn.Linear(2, 2), torch.ones(2), []
    layer.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    model = accelerator.prepare(nn.Sequential(layer))
    assert (model(x).dtype, seen) == (torch.float32, [dtype])
    with accelerator.autocast():
        assert layer(x).dtype == dtype
    with accelerator.autocast(AutocastKwargs(enabled=False)):
        assert layer(x).dtype == torch.float32
    assert (
        copy.deepcopy(accelerator.unwrap_model(model, keep_fp32_wrapper=False))[0](x).dtype == torch.float32
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mixed_precision": "fp16"}, "GradScaler.*Remove it"),
        ({"mixed_precision": "bf16", "amp": {"dtype": torch.float16}}, "conflicts"),
        ({"deepspeed_plugin": object()}, "Remove deepspeed_plugin"),
        ({"fsdp_plugin": SimpleNamespace(fsdp_version=1)}, "fsdp_version=2"),
        ({"kwargs_handlers": [GradScalerKwargs()]}, "LossScaler"),
        ({"amp": {"clip": 1}}, "no option 'clip'.*max_grad_norm"),
        ({"amp": {"dtype": "fp16"}}, "must be torch.float16"),
        ({"amp": True}, "must be a dict"),
    ],
)
def test_a_conflict_is_refused_and_the_fix_works_in_the_same_process(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AmpAccelerator(cpu=True, **options)
    assert AmpAccelerator(cpu=True).mixed_precision == "no"


@pytest.mark.parametrize(("name", "value"), [("USE_DEEPSPEED", "true"), ("MIXED_PRECISION", "fp16")])
def test_a_conflict_from_the_launcher_is_refused(name, value, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_{name}", value)
    with pytest.raises(ValueError, match="Remove"):
        AmpAccelerator(cpu=True)


def test_optimizers_that_cannot_share_the_run_are_refused():
    accelerator, (weight,), _ = prepared()
    other = nn.Linear(2, 1)
    with pytest.raises(ValueError, match="same parameter"):
        accelerator.prepare(torch.optim.SGD([weight], 1.0))
    with pytest.raises(ValueError, match=r"dtype=torch\.bfloat16"):
        accelerator.prepare(pk.AmpOptimizer(torch.optim.SGD(other.parameters()), dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="loss_scale cannot be set"):
        accelerator.prepare(pk.AmpOptimizer(torch.optim.SGD(other.parameters())))
    accelerator.backward(other(weight.float()).sum())
    with pytest.raises(ValueError, match="Freeze them"):
        accelerator.clip_grad_norm_([weight, *other.parameters()], 1.0)


def test_a_checkpoint_of_a_run_with_a_grad_scaler_brings_its_scale(tmp_path):
    plain, model = Accelerator(cpu=True), nn.ParameterDict({"w": torch.ones(2)})
    plain.scaler = torch.amp.GradScaler("cpu", 32)  # What mixed_precision="fp16" makes on a GPU.
    plain.prepare(model, torch.optim.SGD(model.parameters(), 1.0))
    plain.save_state(tmp_path)
    for options, scale in (({}, 32), ({"loss_scale": 8}, 8)):
        accelerator, _, (optimizer,) = prepared(**options)
        accelerator.load_state(tmp_path)
        assert optimizer.optimizer.loss_scale == accelerator.scaler.get_scale() == scale


def test_a_bare_optimizer_under_a_grad_scaler_names_the_plugin():
    accelerator, weight = Accelerator(cpu=True), nn.Parameter(torch.ones(2).half())
    accelerator.scaler = torch.amp.GradScaler("cpu", 32)
    optimizer = accelerator.prepare(pk.AmpOptimizer(torch.optim.SGD([weight])))
    accelerator.backward(loss_with(weight, 1.0, 1.0))
    with pytest.warns(pk.PrecisionKitWarning, match="AmpAccelerator"), pytest.raises(AssertionError):
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bare_optimizer_names_the_plugin(dtype):
    accelerator, model = Accelerator(cpu=True), nn.Linear(2, 1)
    optimizer = accelerator.prepare(pk.AmpOptimizer(torch.optim.SGD(model.parameters()), dtype=dtype))
    accelerator.backward(model(torch.ones(2)).sum())
    with pytest.warns(pk.PrecisionKitWarning, match="AmpAccelerator"):
        if dtype == torch.bfloat16:
            optimizer.step()
        else:
            with pytest.raises(RuntimeError, match="AmpAccelerator"):
                optimizer.step()


def computes_in(model):
    seen = []
    with model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype)):
        model(torch.ones(2, device=model[0].weight.device))
    return seen[0]


@pytest.mark.parametrize("amp", [None, {"dtype": None}, {"dtype": torch.float16}])
@pytest.mark.parametrize("order", [1, -1])
def test_the_dtype_follows_bf16_weights(amp, order):
    accelerator, model = AmpAccelerator(amp=amp), nn.Sequential(nn.Linear(2, 2)).bfloat16()
    for part in (model, torch.optim.SGD(model.parameters()))[::order]:
        accelerator.prepare(part)
    expected = (amp or {}).get("dtype") or torch.bfloat16
    assert computes_in(model) == expected and (accelerator.scaler is None) == (expected == torch.bfloat16)


def test_a_bf16_teacher_leaves_an_fp16_student_its_loss_scale():
    accelerator = AmpAccelerator()
    student, teacher = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2)).bfloat16()
    for part in (student, teacher, torch.optim.SGD(student.parameters())):
        accelerator.prepare(part)
    assert (computes_in(student), computes_in(teacher)) == (torch.float16, torch.bfloat16)
    assert accelerator.scaler.get_scale() == 65536


def test_a_model_takes_the_dtype_of_the_last_accelerator():
    model = nn.Sequential(nn.Linear(2, 2))
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float16):
        assert computes_in(AmpAccelerator(amp={"dtype": dtype}).prepare(model)) == dtype
    model.forward = functools.partial(model.forward)
    with pytest.raises(ValueError, match="wrapped since"):
        AmpAccelerator(amp={"dtype": torch.bfloat16}).prepare(model)


@pytest.mark.parametrize("order", [1, -1])
def test_a_state_loads_in_another_dtype(tmp_path, order):
    runs = []
    for dtype in (torch.float16, torch.bfloat16)[::order]:
        accelerator, model = AmpAccelerator(amp={"dtype": dtype}), nn.Linear(2, 2)
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        accelerator.load_state(tmp_path) if runs else accelerator.save_state(tmp_path)
        assert (accelerator.scaler is None) == (dtype == torch.bfloat16)
        runs.append(model.weight)
    assert torch.equal(*runs)


@pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")
def test_a_run_whose_every_step_was_skipped_says_so():
    accelerator, (weight,), (optimizer,) = prepared()
    for gradients, skipped in [([torch.nan] * 3, True), ([0.125, torch.nan], False), ([torch.inf], True)]:
        for gradient in gradients:
            accelerator.backward(weight.float().sum() * gradient)
            optimizer.step()
            optimizer.zero_grad()
        expected = pytest.warns(pk.PrecisionKitWarning, match=f"All {len(gradients)} steps")
        with expected if skipped else contextlib.nullcontext():
            accelerator.end_training()
