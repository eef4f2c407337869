"""The C kernels of every instruction set against float64, on odd sizes, strides and values."""

import concurrent.futures
import functools
import math
import os
import platform
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import precision_kit as pk
from precision_kit import kernels
from precision_kit.clipping.norms import tensor_norms
from precision_kit.kernels import adam, reference
from precision_kit.kernels.native import library, sources
from tests.helpers import ROOT, run_python
from tests.int8.test_functional import CONFIGS, frozen, layer, passes, tensors
from tests.int8.test_plans import assert_same, unplanned
from tests.kernels import oracle
from tests.kernels.backends import DTYPES, FASTEST_WITHOUT_C, every_dtype
from tests.kernels.test_ops import LAYOUTS, assert_convrot_holds, values

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the kernels are for x86-64 Linux"
)

CPU = torch.device("cpu")


@pytest.fixture(params=library.INSTRUCTION_SETS)
def isa(request, monkeypatch):
    """Each instruction set in turn, on three threads, which no size divides evenly."""
    if request.param not in library.supported_instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setattr(library, "instruction_set", lambda: request.param)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    with pk.int8_backend("native"):
        yield request.param
    torch.set_num_threads(threads)


@pytest.fixture
def native_calls(monkeypatch):
    calls, run = [], library.run
    monkeypatch.setattr(library, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


def test_the_kernels_are_built_and_chosen():
    assert library.why_unavailable(CPU) is None
    assert pk.int8_backend_for("cpu") == "native"


def drawn_matrix(draw):
    rows = draw.choice([1, 2, 7, 8, 15, 16, 17, 33, 130, 401])
    length = draw.choice([1, 3, 8, 15, 16, 17, 63, 64, 65, 127, 200, 1031])
    return draw.choice(list(LAYOUTS.values()))(values(rows, length, draw.choice(DTYPES), CPU))


def test_any_quantizer_gives_the_nearest_codes(isa):
    draw = random.Random(0)
    for _ in range(60):
        x, rotate, per_tensor = drawn_matrix(draw), draw.random() < 0.7, draw.random() < 0.3
        oracle.assert_quantized(*kernels.quantize(x, rotate, per_tensor), x, rotate, per_tensor)

        factors = torch.rand(x.shape[1]) * 4
        scaled = (x * factors).to(torch.float32 if x.dtype == torch.float32 else torch.bfloat16)
        oracle.assert_quantized(*kernels.quantize(x, rotate, input_scale=factors), scaled, rotate)

        codes, scale, *by_column, sums = kernels.quantize_both(x, rotate)
        oracle.assert_quantized(*by_column, x.t(), rotate)
        assert ((sums - x.double().sum(0)).abs() <= 1e-6 * x.double().abs().sum(0)).all()

        options = x.shape[1], rotate, draw.choice(DTYPES)
        restored = kernels.dequantize(codes, scale, *options)
        assert torch.equal(restored, reference.dequantize(codes, scale, *options))

        stack = kernels.quantize_columns(
            codes.repeat(3, 1), scale.repeat(3), 3, *options[:2], False, options[2]
        )
        oracle.assert_quantized(*stack, restored.t().repeat(3, 1), rotate)


def test_convrot_on_any_matrix(isa):
    draw = random.Random(7)
    for _ in range(20):
        assert_convrot_holds(drawn_matrix(draw), draw.choice([16, 64]))
        x = values(draw.choice([1, 17, 50]), draw.choice([193, 256, 1023]), draw.choice(DTYPES), CPU)
        assert_convrot_holds(draw.choice(list(LAYOUTS.values()))(x), 256)


def test_without_a_rotation_the_codes_are_the_references(isa):
    draw = random.Random(1)
    for _ in range(40):
        x = drawn_matrix(draw)
        assert all(map(torch.equal, kernels.quantize(x, False), reference.quantize(x, False, False)))


def test_every_instruction_set_gives_the_same_bits(isa, monkeypatch):
    draw = random.Random(2)
    matrices = [drawn_matrix(draw) for _ in range(30)]
    ours = [kernels.quantize_both(x, True) for x in matrices]
    monkeypatch.setattr(library, "instruction_set", lambda: "avx2")
    assert_same(ours, [kernels.quantize_both(x, True) for x in matrices])


def test_any_product_is_exact(isa):
    draw = random.Random(3)
    for _ in range(60):
        m, n = (
            draw.choice([1, 2, 3, 4, 5, 6, 7, 9, 11, 16, 17, 32, 49, 65, 271, 530]),
            draw.choice([1, 7, 16, 17, 64, 129]),
        )
        k = draw.choice([64, 128, 448, 4096, 4160, 8256])
        a, a_scale, b, b_scale, bias = oracle.operands(m, n, k, CPU, bias=draw.choice([None, *DTYPES]))
        for codes in (a, b):
            if draw.random() < 0.4:
                codes[::2] = draw.choice([-128, -127, 127])
        arguments = a, a_scale, b, b_scale, bias, draw.choice(DTYPES)
        assert torch.equal(kernels.matmul(*arguments), oracle.product(*arguments)), (m, n, k)


@pytest.mark.parametrize("k", [127 * 1024, 127 * 1024 + 64, 300_032])
@pytest.mark.parametrize("m", [2, 7])
def test_the_longest_sums_of_the_largest_codes(isa, m, k):
    a, a_scale, b, b_scale, bias = oracle.operands(m, 3, k, CPU)
    a[0], a[1], b[0], b[1] = -128, 127, -128, 127
    arguments = a, a_scale, b, b_scale, bias, torch.float32
    assert torch.equal(kernels.matmul(*arguments), oracle.product(*arguments))


def test_groups_stay_inside_their_tensors_whatever_their_ends(isa):
    draw = random.Random(4)
    for _ in range(20):
        a, a_scale, b, b_scale, bias = oracle.operands(40, 5 * 19, 128, CPU, bias=draw.choice(DTYPES))
        ends = torch.tensor(sorted(draw.randint(0, 40) for _ in range(5)), dtype=torch.int32)
        arguments = a, a_scale, b, b_scale, bias, ends, draw.choice(DTYPES)
        assert torch.equal(
            kernels.grouped_matmul(*arguments), kernels.grouped_matmul(*arguments, "reference")
        )
        ends.random_(-100, 200)
        assert kernels.grouped_matmul(*arguments).isfinite().all()


def test_a_value_that_is_not_finite_reaches_its_row_and_no_other(isa):
    draw = random.Random(5)
    for _ in range(60):
        x = drawn_matrix(draw).clone()
        row, column = draw.randrange(x.shape[0]), draw.randrange(x.shape[1])
        x[row, column] = draw.choice([float("inf"), float("-inf"), float("nan"), -float("nan")])
        rotate, dtype = draw.random() < 0.7, draw.choice(DTYPES)
        weight = kernels.quantize(torch.randn(20, x.shape[1]) * draw.choice([0, 1e-3]), rotate)
        codes = kernels.quantize(x, rotate)
        for out in (
            kernels.matmul(*codes, *weight, None, dtype),
            kernels.matmul(*weight, *codes, None, dtype).T,
        ):
            assert not out[row].isfinite().any() and out.isfinite().sum() == out.numel() - 20


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_results_round_to_half_as_torchs_do(isa, dtype):
    bits = torch.randint(-(2**31), 2**31, (4096,)).int()
    ties = bits & ~0xFFFF | 0x8000, bits & ~0x1FFF | 0x1000, torch.tensor([0x7FFFFFFF, -1, 0x7F800001]).int()
    scale = torch.cat([bits, *ties]).view(torch.float32)
    out = kernels.dequantize(torch.ones(len(scale), 64, dtype=torch.int8), scale, 1, False, dtype)
    torch.testing.assert_close(out[:, 0], scale.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_adam_agrees_with_torch_in_float64(isa, dtype, amsgrad):
    draw = random.Random(6)
    for size in (1, 7, 8, 31, 32, 33, 64, 4096, 20_011, 32_768):
        start = torch.randn(size)
        exact = start.double()
        options = {"betas": draw.choice([(0.9, 0.999), (0.0, 0.5)]), "maximize": draw.random() < 0.5}
        kind = draw.choice([torch.optim.Adam, torch.optim.AdamW])
        optimizer = kind([exact], 0.01, weight_decay=0.1, amsgrad=amsgrad, **options)
        grad = torch.empty(size, dtype=draw.choice([dtype, torch.float32]))
        row = adam.Row(grad, start.to(dtype), start, *(torch.zeros(size) for _ in range(3)), torch.zeros(()))
        for skipped in (False, True, False, False):
            exact.grad = grad.normal_().double() / 3
            adam.update([(optimizer.param_groups[0], [row])], torch.tensor(3.0), torch.tensor(skipped))
            if not skipped:
                optimizer.step()
        state = optimizer.state[exact]
        ours = {name: getattr(row, name) for name in ("master", *state)}
        torch.testing.assert_close(ours, {"master": exact, **state}, rtol=2e-6, atol=1e-6, check_dtype=False)
        assert torch.equal(row.weight, row.master.to(dtype))


def test_adam_keeps_the_smallest_eps_where_denormals_are_flushed(isa):
    start = torch.randn(32)
    optimizer = torch.optim.Adam([start], eps=torch.finfo().tiny)
    zeros = [torch.zeros(32) for _ in range(4)]
    row = adam.Row(zeros[0], start.bfloat16(), start.clone(), *zeros[1:], torch.zeros(()))
    torch.set_flush_denormal(True)
    try:
        adam.update([(optimizer.param_groups[0], [row])], None, torch.tensor(False))
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(row.master, start)


@every_dtype
def test_norms_are_float64s_on_any_number_of_threads(isa, dtype):
    sizes = 1, 7, 32, 33, 16_384, 16_385, 300_001
    grads = [(torch.randn(size + 1) * 100).to(dtype)[1:] for size in sizes]
    grads += [layout(grads[-1][:6000].view(60, 100)) for layout in LAYOUTS.values()]
    grads += [torch.full((50,), value, dtype=dtype) for value in (torch.finfo(dtype).max, math.inf, math.nan)]
    norms = tensor_norms(grads, 2, CPU)
    expected = torch.stack([grad.double().norm() for grad in grads])
    torch.testing.assert_close(norms, expected, rtol=1e-12, atol=0, equal_nan=True)
    torch.set_num_threads(1)
    assert torch.equal(tensor_norms(grads, 2, CPU)[:-1], norms[:-1])


def test_threads_share_a_layer(isa):
    model = nn.Sequential(pk.Int8Linear(300, 200), pk.Int8Linear(200, 70))
    inputs = [torch.randn(rows, 300) for rows in (1, 3, 40, 300)] * 10

    def run(x):
        x = x.clone().requires_grad_()
        out = model(x)
        return out.detach(), *torch.autograd.grad(out.square().sum(), x)

    expected = [unplanned(run, x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, inputs)), expected)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: "-".join(map(str, vars(config).values())))
@pytest.mark.parametrize("weights", ["fp32", "fp32 under autocast", "half", "int8"])
def test_planned_and_unplanned_calls_give_equal_bits(config, weights):
    function = (frozen if weights == "int8" else layer)(config)
    dtype = torch.float32 if "fp32" in weights else torch.float16
    with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in weights):
        for _ in range(4):  # New values at new addresses each time.
            arguments = tensors(CPU, lead=(2, 5), in_features=70, out_features=9, dtype=dtype)
            assert_same(passes(function, *arguments), unplanned(passes, function, *arguments))


@pytest.mark.parametrize(("inference", "calls"), [(True, 1), (False, 2)])
def test_a_warm_pass_is_one_native_call(native_calls, inference, calls):
    model = nn.Sequential(pk.Int8Linear(70, 20, config=pk.Int8Config(grad_weight=True)))
    if inference:
        pk.convert_int8_model_to_inference_mode(model).requires_grad_(False)
    for _ in range(3):
        native_calls.clear()
        out = model(torch.randn(2, 3, 70, requires_grad=not inference))
        if not inference:
            out.backward(torch.randn_like(out))
    assert len(native_calls) == calls


@torch.no_grad()
def test_a_negation_that_torch_has_put_off_is_not_missed():
    model, z = pk.Int8Linear(64, 8, bias=False), torch.randn(4, 64, dtype=torch.complex64)
    for _ in range(3):
        assert torch.equal(model(z.conj().imag), -model(z.imag))


@torch.no_grad()
@pytest.mark.parametrize("offset", [0, 512])
def test_a_weight_whose_memory_was_freed_is_refused(offset):
    model, x = pk.Int8Linear(64, 8), torch.randn(4, 64)
    model.weight.data = torch.randn(offset + 512)[offset:].view(8, 64)
    for _ in range(3):
        model(x)
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        model(x)


def test_a_gradient_of_zeros_that_has_no_memory_reaches_no_kernel():
    weight = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
    (zeros,) = torch.autograd.grad(weight.sgn().sum(), weight)
    assert not zeros.data_ptr()
    assert tensor_norms([zeros, weight], 2, CPU).tolist() == [0, 2]
    row = adam.Row(weight, weight, *torch.ones(4, 4), torch.tensor(0.0))
    assert row.fits() and not row._replace(grad=zeros).fits()


def test_other_threads_run_during_a_kernel():
    arguments, inside = (*oracle.operands(2000, 2000, 2048, CPU), torch.float32), []
    out_of_kernel = threading.Event()

    def watch():
        while not out_of_kernel.is_set():
            inside.append(sys._current_frames()[main].f_code is library.run.__code__)
            time.sleep(0.0005)

    main, watcher, interval = threading.get_ident(), threading.Thread(target=watch), sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The watcher then runs only where this thread lets go of the GIL.
    try:
        watcher.start()
        for _ in range(200):
            if not any(inside):
                kernels.matmul(*arguments, "native")
    finally:
        out_of_kernel.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert any(inside)


THREADS = """
import os, torch
from precision_kit import kernels

count = lambda: len(os.listdir("/proc/self/task"))
x = torch.empty(512, 512).uniform_()
torch.set_num_threads(1)
before = count()
kernels.quantize(x, True)
assert count() == before
torch.set_num_threads(3)
before = count()
kernels.quantize(x, True)
assert count() == before + 2
x.mul_(2)
assert count() == before + 2, "torch started threads of its own"
"""


@pytest.mark.slow
def test_the_threads_are_torchs():
    run_python("-c", THREADS, env={"OMP_NUM_THREADS": "1"})


SMALLER_TEAM = """
import torch
from precision_kit import kernels
from tests.kernels import oracle

operands = *oracle.operands(700, 330, 192, torch.device("cpu")), torch.float32
torch.set_num_threads(1)
expected = kernels.matmul(*operands, "reference")
torch.set_num_threads(5)
assert torch.equal(kernels.matmul(*operands, "native"), expected)
"""


def test_the_work_of_threads_that_openmp_withholds_is_done():
    run_python("-c", SMALLER_TEAM, env={"OMP_THREAD_LIMIT": "2"})


@pytest.fixture
def loading_again(monkeypatch):
    for name in ("_load", "instruction_set"):
        monkeypatch.setattr(library, name, functools.cache(getattr(library, name).__wrapped__))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing", "install gcc or clang"), ("damaged", "cannot be loaded"), ("stale", "sources have changed")],
)
def test_without_a_fit_library_the_other_backends_run(loading_again, monkeypatch, tmp_path, fault, message):
    if fault == "stale":
        monkeypatch.setattr(sources, "checksum", lambda: 0)
    else:
        monkeypatch.setattr(library, "PATH", tmp_path / "kernels.so")
    if fault == "damaged":
        library.PATH.write_bytes(b"no library")
    assert pk.int8_backend_for("cpu") == FASTEST_WITHOUT_C
    with pk.int8_backend("native"), pytest.raises(RuntimeError, match=message):
        pk.Int8Linear(8, 8)(torch.randn(2, 8))


@pytest.mark.parametrize("written", ["avx2", " AVX2 "])
def test_the_environment_limits_the_instruction_set(loading_again, monkeypatch, written):
    monkeypatch.setenv("PRECISION_KIT_CPU_ISA", "sse2")
    with pytest.raises(ValueError, match="PRECISION_KIT_CPU_ISA is 'sse2'"):
        library.instruction_set()
    monkeypatch.setenv("PRECISION_KIT_CPU_ISA", written)
    assert library.instruction_set() == "avx2"


SANITIZED = """
import sys, pathlib, pytest
from precision_kit.kernels.native import library

library.PATH = pathlib.Path(sys.argv[1])
sys.exit(pytest.main(["-q", "-s", "-p", "no:cacheprovider", "-k", "avx or amx", *sys.argv[2:]]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_under_the_sanitizers(tmp_path):
    """Run the tests of each instruction set again, on kernels that check every access and every sum."""
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("gcc has no AddressSanitizer")
    # A prefetch may point anywhere, so pointers may leave their arrays.
    checks = (
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize=pointer-overflow",
        "-fno-sanitize-recover=all",
    )
    output = "-shared", "-fPIC", f"-DSOURCE_CHECKSUM={sources.checksum()}u", "-o", tmp_path / "kernels.so"
    subprocess.run(["gcc", *sources.FLAGS, *checks, *output, *sources.FOLDER.glob("*.c"), "-lm"], check=True)
    env = {"LD_PRELOAD": f"{runtime} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0", "PYTEST_ADDOPTS": ""}
    tests = __file__, Path(__file__).with_name("test_compact.py")
    assert " passed" in run_python("-c", SANITIZED, tmp_path / "kernels.so", *tests, env=env, cwd=ROOT).stdout
