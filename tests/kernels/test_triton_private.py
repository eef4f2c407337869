"""Each private Triton name that the package uses still means what the package takes it to mean."""

import inspect

import pytest
import torch

pytest.importorskip("triton")

from precision_kit.kernels.triton import private, two_pass
from precision_kit.kernels.triton.compile_only import _AbsentGpu
from precision_kit.kernels.triton.launcher import Launcher

known_release = pytest.mark.skipif(not private.can_launch_directly(), reason="plans replay nothing here")


def compiled_by(work):
    kernels = []
    with private.intercept_launches(_AbsentGpu(90), kernels.append):
        work(torch.ones(4, dtype=torch.int32))
    return kernels


def test_an_intercepted_launch_compiles_and_does_not_run():
    (kernel,) = compiled_by(lambda out: two_pass.zero_kernel[(1,)](out, 4, 1024))
    assert kernel.name == "zero_kernel" and ".target sm_90" in kernel.asm["ptx"]
    assert kernel.packed_metadata is not None and kernel.function is None  # It is set when it is loaded.


def test_a_kernel_compiles_as_its_launch_would():
    def both(out):
        private.compile_for(two_pass.zero_kernel, (out, 4, 1024), {"num_warps": 2})
        two_pass.zero_kernel[(1,)](out, 4, 1024, num_warps=2)

    ahead, launched = compiled_by(both)
    assert ahead is launched


@known_release
def test_the_launcher_takes_the_grid_the_stream_and_the_function_first():
    from triton.backends.nvidia.driver import CudaLauncher

    names = list(inspect.signature(CudaLauncher.__call__).parameters)[1:]
    assert names[: private.STREAM_POSITION + 2] == ["gridX", "gridY", "gridZ", "stream", "function"]


@known_release
@pytest.mark.cuda
def test_a_direct_launch_takes_an_address():
    first, second = torch.ones(2, 2000, dtype=torch.int32, device="cuda")
    compiled = Launcher(first.device).launch(two_pass.zero_kernel, 2, first, 2000, 1024)
    run, arguments = private.direct_launch(compiled, 2)
    arguments[private.STREAM_POSITION] = torch.cuda.current_stream().cuda_stream
    run(*arguments, second.data_ptr(), 1999, 1024)
    assert second.nonzero().tolist() == [[1999]]
