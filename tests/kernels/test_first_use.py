"""The checks and the tuning of first use. The interpreter stands in for a GPU where there is none."""

import contextlib
import json
import types
from unittest import mock

import pytest
import torch

from precision_kit.kernels import checks, reference, tiles, tuning
from tests.kernels import oracle
from tests.kernels.backends import INTERPRETED, int_mm_with_cuda_rules


@pytest.fixture
def gpu(triton_device, monkeypatch):
    """Timings come in order from `gpu.times`, and then are all 1."""
    from precision_kit.kernels.triton import backend, chooser, gemm, gemm_choice, launcher, one_pass, two_pass

    gpu = types.SimpleNamespace(device=triton_device, times=[], timed=0, backend=backend.TritonBackend)
    gpu.gemm, gpu.choice, gpu.one_pass, gpu.two_pass = gemm, gemm_choice, one_pass, two_pass
    gpu.launcher, gpu.chooser = launcher, chooser

    def milliseconds(function):
        gpu.timed += 1
        function()
        return gpu.times.pop(0) if gpu.times else 1.0

    monkeypatch.setattr(chooser, "_milliseconds", milliseconds)
    monkeypatch.setattr(torch, "_int_mm", int_mm_with_cuda_rules)
    if INTERPRETED:
        monkeypatch.setattr(launcher, "target_of", lambda device: launcher.Target(90, 2, "a stand-in"))
        monkeypatch.setattr(torch, "_int_mm", lambda a, b: a.int() @ b.int())  # This CPU's may saturate.
    return gpu


def multiply(backend, device, m=20):
    arguments = (*oracle.operands(m, 21, 64, device), torch.float16)
    assert torch.equal(backend.matmul(*arguments).cpu(), oracle.product(*arguments))


def stored_choices():
    return [json.loads(path.read_text())["choice"] for path in tuning.cache_directory().rglob("*.json")]


def launches_of(run, module, name):
    """How often `run()` calls this launcher. A check or a trial is one more call."""
    with mock.patch.object(module, name, wraps=getattr(module, name)) as launcher:
        run()
    return launcher.call_count


def candidates():
    """The names of the tiles that are timed for `multiply`, in order."""
    return [str(tile) for tile in tiles.gemm_candidates(90, 2, 32, 32, 64, False)]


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
    assert stored_choices() == [candidates()[1]] and gpu.timed == 3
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
    assert gpu.timed == 5 and sorted(stored_choices()) == ["cuBLASLt", candidates()[0]]


def test_cublaslt_finishes_a_sum_past_int32(gpu):
    a, a_scale, b, b_scale, bias = oracle.operands(2, 3, 133_184, gpu.device)
    arguments = a.fill_(127), a_scale, b.fill_(127), b_scale, bias, torch.float32
    out = gpu.choice.cublas_product(gpu.launcher.Launcher(gpu.device), *arguments)
    assert torch.equal(out.cpu(), oracle.product(*arguments))


def test_a_wrong_tile_is_dropped(gpu, monkeypatch):
    corrupt(monkeypatch, gpu.gemm, "matmul", lambda tile: str(tile) == candidates()[0])
    with pytest.warns(RuntimeWarning, match=f"{candidates()[0]}.*1 of 420 products differ"):
        multiply(gpu.backend(auto=False), gpu.device)
    assert stored_choices() == [candidates()[1]]


def test_when_no_triton_product_is_right(gpu, monkeypatch):
    corrupt(monkeypatch, gpu.gemm, "matmul")
    corrupt(monkeypatch, gpu.choice, "cublas_product")
    with pytest.warns(RuntimeWarning, match="failed its check"):
        multiply(gpu.backend(auto=True), gpu.device)
        with pytest.raises(RuntimeError, match="No Triton kernel passed"):
            multiply(gpu.backend(auto=False), gpu.device)
    assert not stored_choices()


@pytest.mark.parametrize(
    "kernel",
    ["one_pass.quantize", "two_pass.quantize", "two_pass.quantize_both", "one_pass.dequantize",
     "two_pass.transpose_codes"],
)  # fmt: skip
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_quantizer_is_checked_once(gpu, monkeypatch, kernel):
    module, op = kernel.split(".")
    x = torch.randn(5, 70, dtype=torch.float16, device=gpu.device)
    arguments = {
        "dequantize": (*reference.quantize(x, False, False), 70, False, x.dtype),
        "transpose_codes": (*reference.quantize(x, False, False), 70, False, False, x.dtype),
    }.get(op, (x.t() if kernel == "two_pass.quantize" else x, False, op == "quantize_both"))

    def run(backend):
        torch.testing.assert_close(getattr(backend, op)(*arguments), getattr(reference, op)(*arguments))

    backend = gpu.backend(auto=False)
    first, second = (launches_of(lambda: run(backend), getattr(gpu, module), op) for _ in range(2))
    assert first > second == 1

    def quickly(launcher, *arguments, **options):
        arguments = (*arguments[:2], False) if kernel == "one_pass.quantize" else arguments
        return getattr(reference, op)(*arguments, **options)

    monkeypatch.setattr(getattr(gpu, module), op, quickly)
    corrupt(monkeypatch, getattr(gpu, module), op)
    backend = gpu.backend(auto=True)
    with pytest.warns(RuntimeWarning, match=f"{op} failed its check.*MismatchError"):
        run(backend)
    run(backend)
    with pytest.raises(RuntimeError, match="MismatchError"):
        run(gpu.backend(auto=False))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_short_of_memory_the_default_tile_serves_and_tuning_comes_later(gpu, monkeypatch):
    def out_of_memory(function):
        raise torch.OutOfMemoryError

    backend = gpu.backend(auto=True)
    with monkeypatch.context() as patch:
        patch.setattr(gpu.chooser, "_milliseconds", out_of_memory)
        for _ in range(3):
            multiply(backend, gpu.device)
    assert not stored_choices()
    multiply(backend, gpu.device)
    assert gpu.timed == 3 and stored_choices()


def test_an_interrupted_check_condemns_no_quantizer(gpu, monkeypatch):
    def refuse(*arguments, **options):
        raise RuntimeError("called a synchronizing CUDA operation")

    backend, x = gpu.backend(auto=False), torch.randn(5, 70, device=gpu.device)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="tried again.*synchronizing"):
        patch.setattr(checks, "check_quantize", refuse)
        oracle.assert_quantized(*backend.quantize(x, True, False), x, True)
    corrupt(monkeypatch, gpu.one_pass, "quantize")
    with pytest.raises(RuntimeError, match="MismatchError"):
        backend.quantize(x, True, False)


def test_no_plan_keeps_a_kernel_that_is_not_tuned_yet(gpu, monkeypatch):
    backend, operands = gpu.backend(auto=False), oracle.operands(20, 21, 64, gpu.device)

    def record():
        return backend.record(lambda ops: [ops.matmul(*operands, torch.float16)], operands)

    with monkeypatch.context() as patch:
        patch.setattr(gpu.chooser, "is_capturing", lambda device: True)
        assert record()[1:] == (None, True)
    assert record().replay is not None


@pytest.mark.parametrize(
    ("error", "is_verdict"), [(ValueError("bad tile"), True), (OSError(28, "Full"), False)]
)
def test_only_the_kernels_own_compile_error_is_a_verdict(gpu, monkeypatch, error, is_verdict):
    def compile_for(kernel, arguments, options):
        if options["num_warps"] == 2:
            raise error

    monkeypatch.setattr(gpu.launcher, "compile_for", compile_for)
    with pytest.warns(RuntimeWarning, match="failed its check" if is_verdict else "could not be tried"):
        multiply(gpu.backend(auto=False), gpu.device)
    assert stored_choices() == [candidates()[1]] * is_verdict


def test_nothing_is_checked_or_tuned_during_graph_capture(gpu, monkeypatch):
    backend, x = gpu.backend(auto=True), torch.randn(5, 70, device=gpu.device)

    def quantize():
        oracle.assert_quantized(*backend.quantize(x, True, False), x, True)

    with monkeypatch.context() as patch:
        for module in ("backend", "chooser"):
            patch.setattr(f"precision_kit.kernels.triton.{module}.is_capturing", lambda device: True)
        assert launches_of(lambda: multiply(backend, gpu.device), gpu.gemm, "matmul") == 1
        assert launches_of(quantize, gpu.one_pass, "quantize") == 1
    assert gpu.timed == 0
    multiply(backend, gpu.device)
    assert gpu.timed == len(candidates()) + 1
    assert launches_of(quantize, gpu.one_pass, "quantize") > 1


@pytest.mark.parametrize(
    ("op", "kernel"),
    [("quantize_columns", "quantize_columns"),
     ("grouped_float_matmul", "float_matmul"), ("grouped_outer", "outer")],
)  # fmt: skip
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_grouped_kernel_is_checked_once(gpu, monkeypatch, op, kernel):
    from precision_kit.kernels.triton import grouped

    x, ends = (
        torch.randn(6, 20, device=gpu.device),
        torch.tensor([2, 5], dtype=torch.int32, device=gpu.device),
    )
    arguments = {
        "quantize_columns": (x, None, 2, 20, False, False),
        "grouped_float_matmul": (x, torch.randn(2, 20, 3, device=gpu.device), ends),
        "grouped_outer": (x, x, ends, False, False),
    }[op] + (torch.float32,)
    plain = getattr(reference.ReferenceBackend(), op)

    def run(backend):
        torch.testing.assert_close(getattr(backend, op)(*arguments), plain(*arguments))

    backend = gpu.backend(auto=False)
    first, second = (launches_of(lambda: run(backend), grouped, kernel) for _ in range(2))
    assert first > second == 1

    monkeypatch.setattr(grouped, kernel, lambda launcher, *arguments, **tile: plain(*arguments))
    corrupt(monkeypatch, grouped, kernel)
    with pytest.warns(RuntimeWarning, match=f"{op} failed its check.*MismatchError"):
        run(gpu.backend(auto=True))
    with pytest.raises(RuntimeError, match="MismatchError"):
        run(gpu.backend(auto=False))


@pytest.mark.parametrize("gathered", [False, True])
def test_the_grouped_product_is_tuned_and_a_wrong_tile_is_dropped(gpu, monkeypatch, gathered):
    from precision_kit.kernels.triton import grouped

    a, a_scale, *rest = oracle.operands(6, 8, 64, gpu.device)
    index = [torch.tensor([5, 0, 5, 2], device=gpu.device)] * gathered
    arguments = (
        a,
        a_scale,
        *index,
        *rest,
        torch.tensor([2, 4], dtype=torch.int32, device=gpu.device),
        torch.float32,
    )
    op = "gathered_matmul" if gathered else "grouped_matmul"
    names = [str(tile) for tile in tiles.grouped_tiles(90, torch.float32).candidates(3)]

    def run(backend):
        assert torch.equal(
            getattr(backend, op)(*arguments), getattr(reference.ReferenceBackend(), op)(*arguments)
        )

    gpu.times = [3.0, 1.0, 2.0]
    run(gpu.backend(auto=False))
    assert stored_choices() == [names[1]] and gpu.timed == len(names) == 3
    corrupt(monkeypatch, grouped, "matmul")
    with pytest.warns(RuntimeWarning, match="failed its check.*groups"):
        run(gpu.backend(auto=True))
        with pytest.raises(RuntimeError, match="No Triton kernel passed"):
            run(gpu.backend(auto=False))


@pytest.mark.parametrize("fault", [None, "slower", "other bits", "captured"])
def test_decoding_takes_one_launch_if_that_is_faster_and_has_the_same_bits(gpu, monkeypatch, fault):
    from precision_kit.kernels.triton import few_rows

    backend, x = gpu.backend(auto=False), torch.randn(2, 64, device=gpu.device)
    arguments = x, 1, None, *oracle.operands(1, 21, 64, gpu.device)[2:], torch.float32
    expected = backend.matmul(*backend.quantize(x, 1, False), *arguments[3:])
    gpu.times = [2.0, 2.0, 1.0] if fault == "slower" else []
    monkeypatch.setattr(gpu.chooser, "is_capturing", lambda device: fault == "captured")
    if fault == "other bits":
        real = few_rows.quantize_matmul
        monkeypatch.setattr(
            few_rows, "quantize_matmul", lambda *a, **k: real(*a, **k).nextafter(x.new_zeros(()))
        )
    with (
        pytest.warns(RuntimeWarning, match="one launch")
        if fault == "other bits"
        else contextlib.nullcontext()
    ):
        assert torch.equal(backend.quantize_matmul(*arguments), expected)
    assert launches_of(lambda: backend.quantize_matmul(*arguments), gpu.one_pass, "quantize") == bool(fault)
