"""The checks and the tuning of first use. The interpreter stands in for a GPU where there is none."""

import json
import types

import pytest
import torch

from precision_kit.kernels import reference, tiles, tuning
from tests.kernels import oracle
from tests.kernels.backends import INTERPRETED, int_mm_with_cuda_rules


@pytest.fixture
def gpu(triton_device, monkeypatch):
    """Timings come in order from `gpu.times`, and then are all 1."""
    from precision_kit.kernels.gpu import dispatch, gemm, rows, two_pass

    gpu = types.SimpleNamespace(device=triton_device, times=[], timed=0, backend=dispatch.TritonBackend)
    gpu.dispatch, gpu.gemm, gpu.rows, gpu.two_pass = dispatch, gemm, rows, two_pass

    def milliseconds(function):
        gpu.timed += 1
        return gpu.times.pop(0) if gpu.times else 1.0

    monkeypatch.setattr(dispatch, "_milliseconds", milliseconds)
    monkeypatch.setattr(torch, "_int_mm", int_mm_with_cuda_rules)
    if INTERPRETED:
        monkeypatch.setattr(dispatch, "target_of", lambda device: dispatch.Target(90, 2, "a stand-in"))
    return gpu


def multiply(backend, device, m=20):
    arguments = (*oracle.operands(m, 21, 64, device), torch.float16)
    assert torch.equal(backend.matmul(*arguments).cpu(), oracle.product(*arguments))


def stored_choices():
    return [json.loads(path.read_text())["choice"] for path in tuning.cache_directory().rglob("*.json")]


def corrupt(monkeypatch, module, name, when=lambda **kwargs: True):
    original = getattr(module, name)

    def wrong(*args, **kwargs):
        result = original(*args, **kwargs)
        if when(**kwargs):
            (result[0] if isinstance(result, tuple) else result)[-1, -1] += 5
        return result

    monkeypatch.setattr(module, name, wrong)


def test_a_bucket_is_tuned_once_and_the_next_process_reads_the_choice(gpu):
    gpu.times = [2.0, 1.0, 3.0]
    backend, rng = gpu.backend(auto=True), torch.get_rng_state()
    codes, scale = torch.ones(21, 64, dtype=torch.int8, device=gpu.device), torch.ones(21, device=gpu.device)
    backend.matmul(codes, scale, codes, scale, scale, torch.float16)
    assert torch.equal(torch.get_rng_state(), rng)
    assert stored_choices() == ["plain 64x64x128 w4 s4"] and gpu.timed == 3
    multiply(backend, gpu.device, m=31)
    multiply(gpu.backend(auto=True), gpu.device)
    assert gpu.timed == 3
    multiply(backend, gpu.device, m=33)
    assert gpu.timed == 6


def test_cublaslt_competes_under_auto_alone(gpu):
    gpu.times = [2.0, 2.0, 1.0]
    multiply(gpu.backend(auto=True), gpu.device)
    assert stored_choices() == ["cuBLASLt"]
    multiply(gpu.backend(auto=False), gpu.device)
    assert gpu.timed == 5 and sorted(stored_choices()) == ["cuBLASLt", "plain 16x32x256 w2 s5"]


def test_cublaslt_finishes_a_sum_past_int32(gpu):
    a, a_scale, b, b_scale, bias = oracle.operands(2, 3, 133_184, gpu.device)
    arguments = a.fill_(127), a_scale, b.fill_(127), b_scale, bias, torch.float32
    assert torch.equal(gpu.dispatch._cublas_matmul(*arguments).cpu(), oracle.product(*arguments))


def test_a_wrong_tile_is_dropped(gpu, monkeypatch):
    corrupt(monkeypatch, gpu.gemm, "matmul", lambda tile, processors: tile.m == 16)
    with pytest.warns(RuntimeWarning, match="16x32x256.*1 of 420 products differ"):
        multiply(gpu.backend(auto=False), gpu.device)
    assert stored_choices() == ["plain 64x64x128 w4 s4"]


def test_when_no_triton_product_is_right(gpu, monkeypatch):
    corrupt(monkeypatch, gpu.gemm, "matmul")
    corrupt(monkeypatch, gpu.gemm, "finish")
    with pytest.warns(RuntimeWarning, match="failed its check"):
        multiply(gpu.backend(auto=True), gpu.device)
        with pytest.raises(RuntimeError, match="No Triton kernel passed"):
            multiply(gpu.backend(auto=False), gpu.device)
    assert not stored_choices()


@pytest.mark.parametrize(
    "kernel", ["rows.quantize", "two_pass.quantize", "two_pass.quantize_both", "rows.dequantize"]
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_quantizer_is_checked_once(gpu, monkeypatch, kernel):
    module, op = kernel.split(".")
    x = torch.randn(5, 70, dtype=torch.float16, device=gpu.device)
    if op == "dequantize":
        arguments = *reference.quantize(x, False, False), 70, False, torch.float16
    else:
        arguments = (
            (x, False) if op == "quantize_both" else (x.t() if module == "two_pass" else x, False, False)
        )

    def run(backend):
        torch.testing.assert_close(getattr(backend, op)(*arguments), getattr(reference, op)(*arguments))

    backend = gpu.backend(auto=False)
    run(backend)
    with monkeypatch.context() as patch:
        patch.delattr(tuning, "failure_of")
        run(backend)

    monkeypatch.setattr(getattr(gpu, module), op, getattr(reference, op))
    corrupt(monkeypatch, getattr(gpu, module), op)
    if kernel == "rows.quantize":
        wrong = gpu.rows.quantize
        monkeypatch.setattr(gpu.rows, op, lambda x, rotate, tile, processors: wrong(x, rotate, False))
    backend = gpu.backend(auto=True)
    with pytest.warns(RuntimeWarning, match=f"{op} failed its check.*MismatchError"):
        run(backend)
    run(backend)
    with pytest.raises(RuntimeError, match="MismatchError"):
        run(gpu.backend(auto=False))


def test_nothing_is_checked_or_tuned_during_graph_capture(gpu, monkeypatch):
    backend, x = gpu.backend(auto=True), torch.randn(5, 70, device=gpu.device)
    with monkeypatch.context() as patch:
        patch.setattr(gpu.dispatch, "is_capturing", lambda device: True)
        patch.delattr(gpu.dispatch, "checks")
        multiply(backend, gpu.device)
        oracle.assert_quantized(*backend.quantize(x, True, False), x, True)
    assert gpu.timed == 0
    multiply(backend, gpu.device)
    assert gpu.timed == len(tiles.gemm_candidates(90, 2, 32, 32, 64, False)) + 1
