"""The devices and backends that tests run on.

Triton's interpreter must be switched on before Triton is imported. So the cases whose id holds
"interpreter" exist only in the process that `test_in_subprocess.py` starts.
"""

import os

import pytest
import torch

from precision_kit.kernels import int8_backend, onednn
from precision_kit.kernels.native import library

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]

HAS_NATIVE = library.why_unavailable(torch.device("cpu")) is None
FASTEST_WITHOUT_C = "onednn" if onednn.is_fast() else "reference"
FASTEST_ON_CPU = "native" if HAS_NATIVE else FASTEST_WITHOUT_C

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp32", "fp16", "bf16"])

_real_int_mm = torch._int_mm


def int_mm_with_cuda_rules(a, b):
    """On a CPU, `torch._int_mm` checks none of this."""
    assert a.shape[0] > 16
    assert a.shape[1] > 0 and a.shape[1] % 8 == 0
    assert b.shape[1] > 0 and b.shape[1] % 8 == 0
    assert a.is_contiguous() and b.t().is_contiguous()  # The layout that every GPU supports, and the fastest.
    assert a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0
    assert a.shape[1] <= 133_144
    return _real_int_mm(a, b)


def launcher_on(device, num_sms):
    """A launcher that takes the device to have `num_sms` multiprocessors."""
    from precision_kit.kernels.triton.launcher import Launcher, target_of

    return Launcher(device, target_of(device)._replace(num_sms=num_sms))


def _case(device, name):
    label = "interpreter" if (device, name) == ("cpu", "triton") else f"{device}-{name}"
    return pytest.param((device, name), id=label, marks=[pytest.mark.cuda] if device == "cuda" else [])


TRITON = [_case("cpu" if INTERPRETED else "cuda", "triton")]
OTHERS = [
    _case("cpu", "reference"),
    _case("cpu", "cublas"),
    *([_case("cpu", "onednn")] if onednn.is_exact() else []),
    *([_case("cpu", "native")] if HAS_NATIVE else []),
    *(_case("cuda", name) for name in ("reference", "cublas", "auto")),
]


def _enter(case, monkeypatch):
    device, name = case
    if name == "cublas":
        onednn.is_exact()  # Its one check is for a CPU's rules.
        monkeypatch.setattr(torch, "_int_mm", int_mm_with_cuda_rules)
    with int8_backend(name):
        yield torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")


@pytest.fixture(params=TRITON + OTHERS)
def backend_device(request, monkeypatch):
    """A device, with each backend that can run on it in force in turn."""
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=TRITON)
def triton_device(request, monkeypatch):
    """The device on which Triton kernels run in this process."""
    yield from _enter(request.param, monkeypatch)
