import os

import pytest
import torch

from precision_kit.kernels.plans import forget_plans

if "PYTEST_XDIST_WORKER" in os.environ:  # One thread per worker, and per process that it starts.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# torch lists the functions that `torch.device` redirects once, on first use. Were that inside transformers'
# `from_pretrained`, which patches `torch.linspace`, later tests would not get its results on meta.
with torch.device("meta"):
    torch.empty(0)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_plans_of_other_tests():
    forget_plans()
