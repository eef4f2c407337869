"""A call that replays a launch plan gives the bits of one that goes through the registered ops."""

import concurrent.futures
import copy
import gc
import weakref

import pytest
import torch

from precision_kit import Int8Config, Int8Linear, kernels
from precision_kit._torch_private import ops_are_intercepted
from precision_kit.kernels import ops, plans, tiles
from tests.int8.test_functional import CONFIGS, Ops, frozen, layer, passes, tensors
from tests.kernels import oracle
from tests.kernels.backends import backend_device, triton_device  # noqa: F401

# ruff: noqa: F811


def unplanned(function, *arguments):
    with Ops():  # A dispatch mode must see the ops, so no plan is used or made.
        return function(*arguments)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each replay."""
    from precision_kit.kernels.triton.replay import Replay

    if ops_are_intercepted():
        pytest.skip("the tests run inside a dispatch mode, where no plan is used")
    seen, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *arguments: seen.append(1) or run(*arguments))
    return seen


def small(device, **options):
    return tensors(device, lead=(2, 3), in_features=20, out_features=9, **options)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, vars(config).values())))
@pytest.mark.parametrize("weights", ["fp32 under autocast", "half", "int8"])
def test_planned_and_unplanned_calls_give_equal_bits(triton_device, replays, config, weights):
    function = (frozen if weights == "int8" else layer)(config)
    dtype = torch.float32 if "fp32" in weights else torch.float16
    with torch.autocast(triton_device.type, torch.bfloat16, enabled="fp32" in weights):
        for _ in range(3):  # New values at new addresses each time.
            arguments = small(triton_device, dtype=dtype)
            actual = passes(function, *arguments)
        assert len(replays) == 2
        assert_same(actual, unplanned(passes, function, *arguments))


def test_every_backend_follows_changed_weights_layouts_and_shapes(backend_device):
    model = Int8Linear(20, 9, device=backend_device, config=Int8Config(grad_weight=True))
    wide = torch.randn(6, 41, device=backend_device)
    for x in (
        wide[:, :20],
        wide[:, 1:21],
        wide[:, :40:2],
        wide[:3, :20],
        wide.flatten()[:120].view(20, 6).t(),
    ):
        for _ in range(3):
            model.weight.data.normal_()
            wide.normal_()
            with torch.no_grad():
                actual = model(x)
        assert_same(actual, unplanned(model, x).detach())


def test_one_tensor_in_two_roles_is_not_recorded(triton_device):
    x, weight = torch.randn(2, 9, 20, device=triton_device)
    function = layer(Int8Config())
    for _ in range(3):
        function(x, x, None)
    assert_same(function(x, weight, None), unplanned(function, x, weight, None))


@pytest.mark.parametrize("schedule", ["split", "tma"])
def test_a_plan_moves_workspaces_and_tma_descriptors(triton_device, schedule):
    from precision_kit.kernels.triton import gemm
    from precision_kit.kernels.triton.replay import Recorder

    first, second = (oracle.operands(20, 16, 640, triton_device) for _ in range(2))
    recorder, tile = Recorder(first), tiles.GemmTile(64, 64, 64, 4, 2, schedule)
    if schedule == "tma" and recorder.target.arch < 90:
        pytest.skip("needs TMA")
    replay = recorder.finish([gemm.matmul(recorder, *first, torch.float16, tile)]).replay
    (out,) = replay([tensor.data_ptr() for tensor in second])
    assert torch.equal(out.cpu(), oracle.product(*second, torch.float16))


@pytest.mark.slow
def test_a_plan_keeps_no_tensor_alive(backend_device):
    model, storages = Int8Linear(20, 9, device=backend_device), []
    for _ in range(3):
        x = torch.randn(4, 20, device=backend_device)
        out = model(x)
        storages += [weakref.ref(tensor.untyped_storage()) for tensor in (x, out, model.weight)]
    del model, x, out
    gc.collect()
    assert not any(storage() for storage in storages)


def test_a_warm_call_skips_the_ops_unless_a_mode_must_see_them(monkeypatch):
    model, x = Int8Linear(20, 9), torch.randn(4, 20)
    expected = model(x)
    with Ops() as seen:
        model(x)
    assert seen.names.count("matmul") == 1
    monkeypatch.delattr(ops, "matmul")
    assert torch.equal(model(x), expected) and torch.equal(copy.deepcopy(model)(x), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # torch.jit is deprecated, and still in use.
def test_a_warm_layer_still_traces_compiles_exports_and_checks_its_input():
    model, (x, other) = Int8Linear(20, 9), torch.randn(2, 4, 20)
    model.prepare_for_eval()
    with torch.no_grad():
        _, _, expected = (model(other) for _ in range(3))
        assert torch.equal(torch.jit.trace(model, x)(other), expected)
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(other), expected)
        assert torch.equal(torch.export.export(model, (x,)).module()(other), expected)
        assert torch.equal(torch.vmap(model)(torch.stack([x, other]))[1], expected)
        with pytest.raises(ValueError, match="must be 20"):
            model(x[:, 1:])


def test_a_plan_belongs_to_one_backend(monkeypatch):
    model, x = Int8Linear(20, 9), torch.randn(4, 20)
    for _ in range(3):
        model(x)
    monkeypatch.setenv("PRECISION_KIT_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="cannot run on cpu"):
        model(x)


def test_plans_are_bounded_also_under_threads(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 5)
    model, x = Int8Linear(20, 9), torch.randn(30, 20)
    with kernels.int8_backend("reference"), concurrent.futures.ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda rows: model(x[:rows]), [*range(1, 31)] * 3))
    assert len(plans._plans) <= 5
    torch.testing.assert_close(outputs, [model(x)[: len(out)] for out in outputs])


@pytest.mark.cuda
def test_a_plan_launches_on_the_current_stream():
    model, stream = Int8Linear(512, 256, device="cuda"), torch.cuda.Stream()
    x = torch.zeros(64, 512, device="cuda")
    with torch.no_grad():
        for _ in range(3):
            model(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # A kernel on any other stream would still read zeros.
            out = model(x.fill_(1))
        torch.cuda.synchronize()
        assert torch.equal(out, model(x))
