import copy
import io
import pickle
import weakref

import pytest
import torch
import torchvision
from timm.layers import BatchNormAct2d
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import precision_kit as pk
from tests.helpers import relative_error, run_python
from tests.vision.norms import with_statistics


def pair(kind=nn.BatchNorm2d, **settings):
    norm = with_statistics(kind(4, **settings)).eval()
    return norm, pk.freeze_batch_norm_2d(norm)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_output_and_gradient_keep_dtype_and_layout(dtype, layout, affine, device):
    norm, frozen = pair(affine=affine)
    x, grad = (torch.randn(2, 4, 5, 3).to(device, dtype, memory_format=layout) for _ in range(2))
    y = frozen.to(device)(x.requires_grad_())
    exact = x.detach().cpu().double().requires_grad_()
    expected = norm.double()(exact)
    results = (
        (y, expected),
        (*torch.autograd.grad(y, x, grad), *torch.autograd.grad(expected, exact, grad.cpu().double())),
    )
    for actual, wanted in results:
        assert actual.dtype == dtype and actual.is_contiguous(memory_format=layout)
        assert relative_error(actual, wanted) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_between_convolutions_under_autocast_and_in_a_half_model(dtype, device):
    model = with_statistics(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)))
    pk.freeze_batch_norm_2d(model.to(device))
    x, state = torch.randn(2, 3, 4, 4, device=device), copy.deepcopy(model[1].state_dict())
    with torch.autocast(device.type, dtype):
        assert model[:2](x).dtype == dtype
    assert model.to(dtype)(x.to(dtype)).dtype == dtype
    torch.testing.assert_close(model[1].state_dict(), state, rtol=0, atol=0)


def test_large_mean_and_small_variance_in_fp16(device):
    norm = nn.BatchNorm2d(4, device=device).eval()
    norm.running_mean.fill_(100.03)
    norm.running_var.fill_(0.1)
    x = (100 + torch.randn(8, 4, 8, 8, device=device) * 0.1**0.5).half()
    y = pk.freeze_batch_norm_2d(norm).half()(x)
    assert (y - norm.double()(x.double())).abs().max() < 0.002


@pytest.mark.parametrize("shape", [(8, 4), (8, 4, 3), (2, 4, 4, 4, 4), (0, 4, 2, 2)], ids=str)
def test_sync_batch_norm_at_any_rank(shape):
    norm, frozen = pair(nn.SyncBatchNorm)
    x = torch.randn(shape, requires_grad=True)
    torch.testing.assert_close(frozen(x), norm(x))
    torch.testing.assert_close(*(torch.autograd.grad(layer(x).sum(), x) for layer in (frozen, norm)))


def test_one_pass_each_way_and_no_activation_saved(device):
    frozen = pair()[1].to(device)
    x = torch.randn(2, 4, 8, 8, dtype=torch.float16, device=device, requires_grad=True)
    grad, passes = torch.ones_like(x), []

    class Passes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view and any(
                isinstance(arg, torch.Tensor) and arg.shape == x.shape for arg in args
            ):
                passes.append(func)
            return func(*args, **(kwargs or {}))

    activation = x.clone()
    memory = weakref.ref(activation.untyped_storage())
    with Passes():
        y = frozen(activation)
        assert len(passes) == 1 and memory() is not None
        del activation
        assert memory() is None
        torch.autograd.grad(y, x, grad)
    assert len(passes) == 2


def test_buffers_may_be_rewritten_between_forward_and_backward():
    norm, frozen = pair()
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    y = frozen(x).relu_()
    frozen.load_state_dict(norm.state_dict())  # As DDP's broadcast does.
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(norm(x).relu().sum(), x))


@pytest.mark.slow
def test_higher_order_and_functional_gradients():
    norm, frozen = (layer.double() for layer in pair())
    x = torch.randn(2, 4, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(frozen, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(frozen, x)

    def per_sample(layer):
        return torch.func.vmap(torch.func.grad(lambda one: layer(one[None]).square().sum()))(x)

    torch.testing.assert_close(per_sample(frozen), per_sample(norm))
    frozen.weight.requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(layer(x).sum(), layer.weight) for layer in (frozen, norm))
    )


def saved_and_loaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


COPIES = {
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model)),
    "script": lambda model, x: saved_and_loaded(torch.jit.script(model)),
    "trace": lambda model, x: saved_and_loaded(torch.jit.trace(model, x)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("how", COPIES)
def test_copied_traced_and_compiled(how):
    live = with_statistics(nn.Sequential(nn.BatchNorm2d(4, affine=False), BatchNormAct2d(4))).eval()
    x = torch.randn(2, 4, 3, 3, requires_grad=True)
    y = COPIES[how](pk.freeze_batch_norm_2d(copy.deepcopy(live)).train(), x)(x)
    torch.testing.assert_close(y, live(x))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(live(x).sum(), x))


def test_compiled_layer_saves_no_activation():
    saved, x = [], torch.randn(2, 4, 8, 8, requires_grad=True)
    compiled = torch.compile(pair()[1], fullgraph=True, backend="aot_eager_decomp_partition")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        compiled(x)
    assert max(saved) == 4


def test_state_loads_strictly_between_all_three_layers():
    norm, frozen = pair()
    makers = [
        lambda: nn.BatchNorm2d(4).eval(),
        lambda: pk.freeze_batch_norm_2d(nn.BatchNorm2d(4)),
        lambda: pk.FrozenBatchNorm2d(4),
        lambda: torchvision.ops.FrozenBatchNorm2d(4),
    ]
    x = torch.randn(2, 4, 3, 3)
    for make_source in makers:
        source = make_source()
        source.load_state_dict(frozen.state_dict())
        for make_target in makers:
            target = make_target()
            target.load_state_dict(source.state_dict())
            torch.testing.assert_close(target(x), norm(x))


def test_half_state_assigned_to_a_meta_layer_is_widened():
    frozen = pk.freeze_batch_norm_2d(nn.BatchNorm2d(4, device="meta")).half()
    state = pair()[0].half().state_dict()
    frozen.load_state_dict(state, assign=True)
    assert frozen.running_var.dtype == torch.float32 and state["running_var"].dtype == torch.float16
    assert torch.equal(frozen.running_var, state["running_var"].float())


def test_statistics_follow_a_move_and_cast_to_a_gpu():
    with FakeTensorMode():
        frozen = pk.freeze_batch_norm_2d(nn.BatchNorm2d(4)).to("cuda:0", torch.float16)
        assert {buffer.device.type for buffer in frozen.buffers()} == {"cuda"}
        assert frozen.running_var.dtype == torch.float32
        y = frozen(torch.empty(2, 4, 3, 3, dtype=torch.float16, device="cuda:0"))
        assert y.is_cuda and y.dtype == torch.float16


def test_is_a_torchvision_layer():
    assert isinstance(pair()[1], torchvision.ops.FrozenBatchNorm2d)
    assert repr(pair(affine=False)[1]) == "FrozenBatchNorm2d(4, eps=1e-05)"


@pytest.mark.slow
def test_without_torchvision_the_error_names_the_extra():
    script = """
import sys
sys.modules["torchvision"] = None
import torch, precision_kit as pk
norm = torch.nn.BatchNorm2d(1)
for use in lambda _: pk.FrozenBatchNorm2d, pk.freeze_batch_norm_2d, pk.unfreeze_batch_norm_2d:
    try:
        use(norm)
    except ImportError as error:
        print(error)
"""
    assert run_python("-c", script).stdout.count("precision_kit[vision]") == 3
