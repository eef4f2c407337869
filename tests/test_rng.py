import random

import numpy as np
import pytest
import torch

import precision_kit as pk
from tests.helpers import run_python


def draw(device="cpu"):
    return [random.gauss(0, 1), np.random.normal(), torch.rand(1).item(), torch.rand(1, device=device).item()]


def test_seeding_equals_seeding_each_library(device):
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    expected = draw(device)
    assert pk.seed_everything(np.int64(5)) == 5
    assert draw(device) == expected
    pk.seed_everything(2**32 + 5)
    assert draw(device)[1] != expected[1]


@pytest.mark.parametrize(
    ("seed", "error"), [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_bad_seeds(seed, error):
    with pytest.raises(error, match="seed must be"):
        pk.seed_everything(seed)
    with pytest.raises(error, match="seed must be"), pk.temporary_seed(seed):
        pass


def test_a_state_survives_a_safe_load(tmp_path, device):
    draw(device)  # Python and NumPy now each hold the second of a pair of normal values.
    torch.save(pk.get_rng_state(), tmp_path / "rng.pt")
    expected = draw(device)
    pk.set_rng_state(torch.load(tmp_path / "rng.pt", device, weights_only=True))
    assert draw(device) == expected


@pytest.mark.parametrize("broken", ["python", "numpy", "torch", "cuda"])
def test_a_bad_state_changes_no_generator(broken):
    state = pk.get_rng_state()
    pk.seed_everything(1)
    expected = draw()
    pk.seed_everything(1)
    with pytest.raises(ValueError, match="get_rng_state"):
        pk.set_rng_state({**state, broken: [0]})
    assert draw() == expected


def test_a_temporary_seed_leaves_no_trace_even_if_the_block_raises(device):
    pk.seed_everything(2)
    inside = draw(device)
    pk.seed_everything(1)
    expected = draw(device), draw(device)
    pk.seed_everything(1)
    first = draw(device)
    with pytest.raises(KeyError), pk.temporary_seed(2):
        assert draw(device) == inside
        raise KeyError
    assert (first, draw(device)) == expected


@pytest.mark.slow
def test_nothing_starts_cuda():
    run_python(
        "-c",
        "import torch, precision_kit as pk\n"
        "torch.cuda._lazy_init = torch.cuda.random._lazy_init = None\n"
        "pk.seed_everything(1)\n"
        "with pk.temporary_seed(2): pk.set_rng_state(pk.get_rng_state())\n"
        "assert not torch.cuda.is_initialized()",
    )


@pytest.fixture
def gpus(monkeypatch):
    """Two CPU generators under torch.cuda's own seeding code. `start()` does what starting CUDA does."""
    generators, cuda = (torch.Generator(), torch.Generator()), torch.cuda
    monkeypatch.setattr(cuda, "_initialized", False)
    monkeypatch.setattr(cuda, "_lazy_seed_tracker", type(cuda._lazy_seed_tracker)())
    monkeypatch.setattr(cuda, "default_generators", generators)
    monkeypatch.setattr(cuda, "is_available", lambda: True)

    def start():
        if not cuda._initialized:
            cuda._initialized = True
            for call, _ in filter(None, cuda._lazy_seed_tracker.get_calls()):
                call()

    class Gpus:
        current = 0

        def draw(self, index):
            start()
            return torch.rand(1, generator=generators[index]).item()

    gpus = Gpus()
    for module in (cuda, cuda.random):
        monkeypatch.setattr(module, "_lazy_init", start)
        monkeypatch.setattr(module, "device_count", lambda: 2)
        monkeypatch.setattr(module, "current_device", lambda: gpus.current)
    return gpus


def first_draw(seed):
    return torch.rand(1, generator=torch.Generator().manual_seed(seed)).item()


def test_the_current_gpu_continues_the_saved_current_one_despite_a_queued_seed(gpus):
    pk.seed_everything(1)
    gpus.draw(0)
    state = pk.get_rng_state()
    expected = gpus.draw(0), gpus.draw(1)
    torch.cuda._initialized, gpus.current = False, 1
    pk.seed_everything(9)
    pk.set_rng_state(state)
    assert (gpus.draw(1), gpus.draw(0)) == expected


def test_a_state_from_before_cuda_started_rewinds_it(gpus):
    pk.seed_everything(1)
    state = pk.get_rng_state()
    assert gpus.draw(0) == first_draw(1)
    pk.set_rng_state(state)
    assert gpus.draw(0) == first_draw(1)


@pytest.mark.parametrize("cuda_starts", ["before", "inside", "after"])
def test_a_temporary_seed_keeps_the_seeds_of_gpus(gpus, cuda_starts):
    torch.manual_seed(1)
    torch.cuda.manual_seed(3)
    if cuda_starts == "before":
        torch.cuda.init()
    with pk.temporary_seed(2):
        assert cuda_starts == "after" or gpus.draw(0) == first_draw(2)
    assert (gpus.draw(0), gpus.draw(1)) == (first_draw(3), first_draw(1))
