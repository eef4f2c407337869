"""The layer's launches compile, also where Triton specializes an odd size. The audit covers every tile."""

import importlib
import re

import pytest
import torch

from precision_kit.int8.config import Int8Config
from precision_kit.int8.ops.linear import int8_linear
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


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "shape"), [(89, (1, 1, 1)), (90, (67, 131, 33))])
def test_odd_sizes(arch, shape):
    launches = launches_of(arch, *shape, Int8Config(grad_weight=True))
    launches += launches_of(arch, *shape, Int8Config(save_int8_input=True))
    assert sum(launch.kernel == "gemm_kernel" for launch in launches) == 3 + 2
    assert max(launch.shared_bytes for launch in launches) <= tiles.SHARED_MEMORY[arch]


def operands(m, n, k):
    a, b = (torch.empty(rows, k, dtype=torch.int8) for rows in (m, n))
    return a, torch.empty(m), b, torch.empty(n), torch.empty(n, dtype=torch.bfloat16), torch.bfloat16


def compiled_for(arch, kernel, *arguments):
    from precision_kit.kernels.triton import launcher
    from precision_kit.kernels.triton.compile_only import compile_only

    module, function = kernel.split(".")
    module = importlib.import_module(f"precision_kit.kernels.triton.{module}")
    with compile_only(arch) as launches:
        getattr(module, function)(launcher.Launcher(torch.device("cpu")), *arguments)
    return launches[0]


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "width", "most"), [(90, 4096, 2), (100, 4096, 4), (100, 256, 8)])
def test_the_row_quantizer_divides_only_for_its_own_rows(arch, width, most):
    """A scale and its inverse are two divisions. sm_100 peels the last step off, which doubles them."""
    x = torch.empty(256, width, dtype=torch.bfloat16)
    launch = compiled_for(arch, "one_pass.quantize", x, True, tiles.row_tile(arch, x.dtype, width // 64))
    assert launch.ptx.count("div.rn.f32") <= most


@pytest.mark.slow
@pytest.mark.parametrize("arch", [100, 120])
def test_no_product_is_fused_with_the_bias(arch):
    sass = compiled_for(arch, "gemm.matmul", *operands(256, 256, 1024), tiles.gemm_tiles(arch)[0]).sass()
    assert "FMUL" in sass and not re.search(r"\bFFMA", sass)


def test_a_gemm_that_quantizes_reads_its_codes_only_after_a_barrier():
    x, tile = torch.empty(1, 1024, dtype=torch.bfloat16), tiles.few_rows_tiles(90)[0]
    ptx = compiled_for(90, "few_rows.quantize_matmul", x, 1, None, *operands(1, 256, 1024)[2:], tile).ptx
    before_the_first_copy = ptx[: ptx.index("cp.async")]
    assert re.search(r"bar(rier)?\.sync", before_the_first_copy[before_the_first_copy.rindex("st.global") :])
