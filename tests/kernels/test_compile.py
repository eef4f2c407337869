"""The layer's launches compile, also where Triton specializes an odd size. The audit covers every tile."""

import pytest
import torch

from precision_kit.int8.config import Int8Config
from precision_kit.int8.functional import int8_linear
from precision_kit.kernels import int8_backend, tiles

pytest.importorskip("triton")


def launches_of(arch, tokens, in_features, out_features, config):
    from precision_kit.kernels.triton.compile_only import compile_only

    x, weight, bias = (
        torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)
        for shape in ((tokens, in_features), (out_features, in_features), (out_features,))
    )
    with compile_only(arch) as launches, int8_backend("triton"):
        out = int8_linear(x, weight, bias, config)
        out.backward(torch.zeros_like(out))
    return launches


@pytest.mark.parametrize(
    ("config", "backward"),
    [
        (Int8Config(), "quantize_rows zero absmax codes gemm"),
        (Int8Config(save_int8_input=True), "quantize_rows zero absmax codes gemm dequantize"),
        (Int8Config(grad_weight=True), "zero absmax codes zero absmax codes gemm zero absmax codes gemm"),
    ],
)
def test_the_launches_of_a_training_step(config, backward):
    from precision_kit.cli.audit import faults_of

    launches = launches_of(90, 256, 1024, 512, config)
    names = " ".join(launch.kernel.removesuffix("_kernel") for launch in launches)
    assert names == f"quantize_rows quantize_rows gemm {backward}"
    assert not any(faults_of(launch, 90) for launch in launches)


@pytest.mark.parametrize(("arch", "shape"), [(89, (1, 1, 1)), (90, (67, 131, 33))])
def test_odd_sizes(arch, shape):
    launches = launches_of(arch, *shape, Int8Config(grad_weight=True))
    launches += launches_of(arch, *shape, Int8Config(save_int8_input=True))
    assert sum(launch.kernel == "gemm_kernel" for launch in launches) == 3 + 2
    assert max(launch.shared_bytes for launch in launches) <= tiles.SHARED_MEMORY[arch]
