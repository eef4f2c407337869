import copy
import io
import itertools
import math

import pytest
import torch
from timm.optim import Lamb, NvNovoGrad
from torch import nn

import precision_kit as pk
from precision_kit import amp
from precision_kit.amp.larc import LARC
from precision_kit.compat.foreach_optimizers import FusedAdagrad, FusedLAMB, FusedNovoGrad
from tests.amp.toys import batch, masters, network, scale, train

pytestmark = pytest.mark.filterwarnings("error::precision_kit.PrecisionKitWarning")

CLASSES = [FusedLAMB, FusedNovoGrad, FusedAdagrad]
SHAPES = [(3, 4), (4,), (2,), ()]


def values(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in SHAPES]


def gradients(step):
    """Their total norm is far above 1 in even steps and far below it in odd ones."""
    return [value * (0.02 if step % 2 else 3) for value in values(step)]


def build(kind, device="cpu", dtype=torch.float32, **options):
    """Two groups, of which the second has no weight decay. One parameter starts at 0."""
    params = [value.to(device, dtype).requires_grad_() for value in values(0)]
    nn.init.zeros_(params[1])
    return kind([{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}], **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps=range(1, 7), without=()):
    """`without` lists the steps in which the first parameter has no gradient."""
    params = params_of(optimizer)
    for step in steps:
        for param, grad in zip(params, gradients(step), strict=True):
            param.grad = None if step in without and param is params[0] else grad.to(param)
        optimizer.step()
    return [param.detach().cpu().double() for param in params]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1},
        {"lr": 0.1, "max_grad_norm": None, "weight_decay": 0.3},
        {"lr": 0.1, "max_grad_norm": 2.0, "use_nvlamb": True, "betas": (0.5, 0.7), "eps": 0.1},
        {"lr": 0.1, "bias_correction": False, "grad_averaging": False},
    ],
)
def test_lamb_against_timm(device, options):
    theirs = {"always_adapt" if name == "use_nvlamb" else name: value for name, value in options.items()}
    expected = run(build(Lamb, dtype=torch.float64, **theirs), without=[1, 4])
    assert_close(run(build(FusedLAMB, device, **options), without=[1, 4]), expected)


def test_lamb_with_decay_in_the_gradient(device):
    """Without momentum and eps, each update is the sign of the clipped gradient plus the decay."""
    options = {"lr": 0.1, "betas": (0.0, 0.0), "eps": 0.0, "weight_decay": 0.5, "adam_w_mode": False}
    start, grads = values(0)[0], gradients(2)
    signs = (grads[0] / torch.cat([grad.flatten() for grad in grads]).norm() + 0.5 * start).sign()
    assert not torch.equal(signs, (grads[0] + 0.5 * start).sign())
    result = run(build(FusedLAMB, device, **options), [2])
    assert_close(result[0], start - 0.1 * start.norm() * signs / signs.norm())


@pytest.mark.parametrize("averaging", [False, True])
def test_novograd_against_timm(device, averaging):
    options = {"lr": 0.1, "betas": (0.95, 0.98), "weight_decay": 0.3, "grad_averaging": averaging}
    ours = build(FusedNovoGrad, device, bias_correction=False, reg_inside_moment=True, **options)
    expected = run(build(NvNovoGrad, dtype=torch.float64, **options), without=[1, 4])
    assert_close(run(ours, without=[1, 4]), expected)


def novograd_by_hand(index, steps, reg_inside_moment=False, norm_type=2, init_zero=False):
    """One parameter in float64, at lr=0.1 and weight_decay=0.3. Returns it, its momentum and its norm."""
    p, m, v = params_of(build(FusedNovoGrad, dtype=torch.float64))[index].detach(), 0, 0
    decay = 0.3 if index < 2 else 0
    for step in steps:
        g = gradients(step)[index]
        n = g.norm() if norm_type == 2 else g.abs().max()
        v = n if step == 1 and not init_zero else v
        v = (0.999 * v**2 + 0.001 * n**2).sqrt() if norm_type == 2 else 0.999 * v + 0.001 * n
        divisor, correction = v / math.sqrt(1 - 0.999**step) + 1e-8, 1 - 0.9**step
        m = 0.9 * m + 0.1 * (g / divisor + decay * p if reg_inside_moment else g)
        p = p - 0.1 * (m / correction if reg_inside_moment else m / correction / divisor + decay * p)
    return p, m, v


@pytest.mark.parametrize(
    "options", [{}, {"reg_inside_moment": True}, {"norm_type": 0}, {"init_zero": True}], ids=str
)
def test_novograd_against_float64(device, options):
    expected = [novograd_by_hand(index, range(1, 7), **options)[0] for index in range(4)]
    assert_close(run(build(FusedNovoGrad, device, lr=0.1, weight_decay=0.3, **options)), expected)


def test_novograd_reads_and_writes_the_norms_in_apex_layout(device):
    options = {"lr": 0.1, "weight_decay": 0.3}
    params, moments, norms = zip(*(novograd_by_hand(index, [1, 2, 3]) for index in range(4)), strict=True)
    vectors = [[torch.zeros(0), torch.stack(norms[start : start + 2]).float()] for start in (0, 2)]
    stepped, fresh = build(FusedNovoGrad, device, **options), build(FusedNovoGrad, device, **options)
    run(stepped, [1, 2, 3])
    assert_close([group["exp_avg_sq"] for group in stepped.state_dict()["param_groups"]], vectors)
    state = fresh.state_dict()
    state["state"] = {index: {"exp_avg": moment} for index, moment in enumerate(moments)}
    for group, pair in zip(state["param_groups"], vectors, strict=True):
        group.update(step=3, exp_avg_sq=pair)
    for param, value in zip(params_of(fresh), params, strict=True):
        param.data.copy_(value)
    fresh.load_state_dict(state)
    assert_close(run(fresh, [4, 5, 6]), [novograd_by_hand(index, range(1, 7))[0] for index in range(4)])
    state["param_groups"][0]["exp_avg_sq"][0] = torch.ones(1)
    with pytest.raises(ValueError, match="1 fp16 and 2 other parameters"):
        fresh.load_state_dict(state)


def test_novograd_loads_apex_norms_of_a_group_with_two_dtypes():
    params = [torch.ones(1, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float16)]
    optimizer = FusedNovoGrad(params)
    state = {**optimizer.state_dict(), "state": {index: {"exp_avg": torch.ones(1)} for index in range(2)}}
    state["param_groups"][0]["exp_avg_sq"] = [torch.tensor([16.0]), torch.tensor([32.0])]
    optimizer.load_state_dict(state)
    assert [optimizer.state[param]["exp_avg_norm"].item() for param in params] == [32, 16]


@pytest.mark.parametrize("options", [{}, {"lr": 0.1, "weight_decay": 0.3, "eps": 0.1}], ids=str)
def test_adagrad_against_torch(device, options):
    expected = run(build(torch.optim.Adagrad, dtype=torch.float64, **options), without=[1, 4])
    assert_close(run(build(FusedAdagrad, device, **options), without=[1, 4]), expected)


def test_adagrad_with_decoupled_decay(device):
    plain = build(torch.optim.Adagrad, dtype=torch.float64, lr=0.1)
    for step in range(1, 7):
        for param in params_of(plain)[:2]:
            param.data *= 1 - 0.1 * 0.3
        expected = run(plain, [step])
    assert_close(run(build(FusedAdagrad, device, lr=0.1, weight_decay=0.3, adagrad_w_mode=True)), expected)


@pytest.mark.parametrize(
    ("kind", "keys", "step"),
    [
        (FusedLAMB, {"exp_avg", "exp_avg_sq"}, 2),
        (FusedNovoGrad, {"exp_avg", "exp_avg_norm"}, 2),
        (FusedAdagrad, {"sum"}, None),
    ],
)
def test_state_keys_and_gradients(kind, keys, step):
    optimizer = build(kind, weight_decay=0.3)
    run(optimizer, [1, 2])
    state, param = optimizer.state_dict(), params_of(optimizer)[0]
    assert (set(state["state"][0]), state["param_groups"][0].get("step")) == (keys, step)
    assert torch.equal(param.grad, gradients(2)[0].float())
    optimizer.zero_grad()
    assert param.grad is None


@pytest.mark.parametrize(
    ("kind", "flag"),
    [(FusedLAMB, "use_nvlamb"), (FusedNovoGrad, "reg_inside_moment"), (FusedAdagrad, "adagrad_w_mode")],
)
def test_a_copy_keeps_the_settings(kind, flag):
    optimizer = build(kind, lr=0.1, weight_decay=0.3, set_grad_none=False, **{flag: True})
    run(optimizer, [1])
    twin = copy.deepcopy(optimizer)
    torch.testing.assert_close(run(twin, [2, 3]), run(optimizer, [2, 3]), atol=0, rtol=0)
    twin.zero_grad()
    assert not params_of(twin)[0].grad.any()


@pytest.mark.parametrize("kind", CLASSES)
def test_half_parameters_keep_fp32_state(device, kind):
    """The square of this gradient is 0 in fp16."""
    results = []
    for dtype in (torch.float16, torch.float32):
        param = torch.ones(3, device=device, dtype=dtype, requires_grad=True)
        state = kind([param], lr=0.1).state_dict()
        for _ in range(2):
            optimizer, param.grad = kind([param]), torch.full_like(param, 2.0**-14)
            optimizer.load_state_dict(state)
            optimizer.step()
            state = optimizer.state_dict()
        results.append((param.detach().float(), state["state"]))
    torch.testing.assert_close(*results, atol=0, rtol=1e-3)


@pytest.mark.parametrize("kind", CLASSES)
def test_a_sparse_gradient_is_refused_before_any_change(kind):
    dense, table = torch.ones(2, requires_grad=True), nn.Embedding(3, 2, sparse=True)
    optimizer = kind([{"params": [dense]}, {"params": table.parameters()}])
    (table(torch.tensor(0)) * dense).sum().backward()
    with pytest.raises(RuntimeError, match=rf"{kind.__name__} .* \(3, 2\) .*sparse=False"):
        optimizer.step()
    assert dense.tolist() == [1, 1] and not optimizer.state


def test_bad_settings():
    for kind, options, error, message in [
        (FusedLAMB, {"amsgrad": True}, RuntimeError, "AMSGrad"),
        (FusedLAMB, {"max_grad_norm": -1}, ValueError, "max_grad_norm"),
        (FusedLAMB, {"betas": (0.9, 1.0)}, ValueError, "betas .* 1.0"),
        (FusedNovoGrad, {"norm_type": 1}, ValueError, "norm_type"),
        (FusedAdagrad, {"lr": "0.1"}, TypeError, "lr .* '0.1'"),
    ]:
        with pytest.raises(error, match=message):
            build(kind, **options)
    with pytest.warns(pk.PrecisionKitWarning, match="max_grad_norm=5 has no effect"):
        FusedLAMB([{"params": network().parameters(), "max_grad_norm": 5}])


BUILDERS = {
    "lamb": lambda params: FusedLAMB(params, lr=0.05),
    "novograd": lambda params: FusedNovoGrad(params, lr=0.1, init_zero=True),
    "adagrad": lambda params: FusedAdagrad(params, lr=0.1),
    "larc": lambda params: LARC(torch.optim.SGD(params, 1.0, momentum=0.9, weight_decay=1e-4)),
}
each_optimizer_and_level = pytest.mark.parametrize(
    ("name", "level"), [*itertools.product(BUILDERS, ["O1", "O2"])]
)


def initialized(name, level, device="cpu", seed=0):
    model = network(device, seed)
    model[0].bias.requires_grad_(False)  # BatchNorm follows, so its gradient is rounding noise.
    return amp.initialize(model, BUILDERS[name](model.parameters()), opt_level=level, verbosity=0)


@each_optimizer_and_level
def test_trains_as_in_fp32(device, name, level):
    losses = []
    for each in ("O0", level):
        model, optimizer = initialized(name, each, device)
        before = (model(batch(0, device)) - 1).pow(2).mean().item()
        train(model, optimizer, range(30))
        losses.append((model(batch(0, device)) - 1).pow(2).mean().item())
    assert losses[1] < before / 2 and losses[1] == pytest.approx(losses[0], rel=0.02)


@each_optimizer_and_level
def test_an_overflow_changes_only_the_scale(device, name, level):
    results = []
    for overflow in (True, False):
        model, optimizer = initialized(name, level, device)
        train(model, optimizer, range(2))
        if overflow:
            train(model, optimizer, [9], factor=math.inf)
            assert scale() == 2**15
        else:
            amp._amp_state.loss_scalers[0]._loss_scale = 2**15
        train(model, optimizer, [2])
        results.append(masters(optimizer))
    assert torch.equal(*results)


@each_optimizer_and_level
@pytest.mark.parametrize("through", ["state_dict", "checkpoint"])
def test_resumes_bit_for_bit(device, name, level, through, tmp_path):
    model, optimizer = initialized(name, level, device)
    train(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file)
    pk.save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    train(model, optimizer, range(3, 6))
    expected = (model.state_dict(), masters(optimizer), amp.state_dict())
    model, optimizer = initialized(name, level, device, seed=1)
    if through == "checkpoint":
        pk.load_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    else:
        for owner, state in zip(
            (model, optimizer, amp), torch.load(io.BytesIO(file.getvalue())), strict=True
        ):
            owner.load_state_dict(state)
    train(model, optimizer, range(3, 6))
    actual = (model.state_dict(), masters(optimizer), amp.state_dict())
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
