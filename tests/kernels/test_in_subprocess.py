"""Runs the interpreter's cases of the other files, in a process where it is on."""

import numpy as np
import pytest

from precision_kit.kernels.tiles import triton_version
from tests.helpers import run_python


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        "kernels/test_ops.py kernels/test_grouped.py kernels/test_few_rows.py",
        "kernels/test_tiles.py kernels/test_large.py kernels/test_first_use.py kernels/test_norms.py",
        "int8/test_functional.py cli/test_doctor.py",
        "int8/test_plans.py int8/test_experts.py int8/test_grouped_mm.py",
        "kernels/test_compact.py",
        "optim/test_triton_adam.py",
    ],
)
def test_triton_kernels(files):
    pytest.importorskip("triton")
    if triton_version() < (3, 7) and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("before Triton 3.7, the interpreter cannot run a loop with NumPy 2.4 or later")
    paths = [f"tests/{name}" for name in files.split()]
    options = "-q", "-k", "interpreter", "-p", "no:cacheprovider"
    result = run_python("-m", "pytest", *options, *paths, env={"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""})
    assert "skipped" not in result.stdout
