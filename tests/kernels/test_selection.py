import concurrent.futures
import contextlib
import functools
import sys
import types

import pytest
import torch

from precision_kit import PrecisionKitWarning, kernels
from precision_kit.kernels import int8_backend, int8_backend_for, selection, tiles
from tests.helpers import run_python
from tests.kernels.backends import FASTEST_ON_CPU


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    monkeypatch.delenv("PRECISION_KIT_BACKEND", raising=False)
    for name in ("_resolve_once", "_warn_if_int8_is_slow"):
        monkeypatch.setattr(selection, name, functools.cache(getattr(selection, name).__wrapped__))


def test_blocks_nest_and_override_the_environment(monkeypatch):
    assert int8_backend_for("cpu") == FASTEST_ON_CPU
    monkeypatch.setenv("PRECISION_KIT_BACKEND", "cublas")
    assert int8_backend_for("cpu") == "cublas"
    with int8_backend("auto"):
        with contextlib.suppress(KeyError), int8_backend("cublas"):
            assert int8_backend_for("cpu") == "cublas"
            raise KeyError
        assert int8_backend_for("cpu") == FASTEST_ON_CPU
    assert int8_backend_for("cpu") == "cublas"


def test_a_thread_follows_its_own_block_or_else_the_latest():
    own = int8_backend("reference")
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with int8_backend("cublas"):
            assert thread.submit(int8_backend_for, "cpu").result() == "cublas"
            thread.submit(own.__enter__).result()
            assert (int8_backend_for("cpu"), thread.submit(int8_backend_for, "cpu").result()) == (
                "cublas",
                "reference",
            )
        thread.submit(own.__exit__, None, None, None).result()  # Blocks need not end in order.
    assert kernels.chosen_backend() is None


def test_unknown_names(monkeypatch):
    with pytest.raises(ValueError, match=r"'cuda'.*'triton'"), int8_backend("cuda"):
        pass
    monkeypatch.setenv("PRECISION_KIT_BACKEND", "Triton")
    with pytest.raises(ValueError, match="PRECISION_KIT_BACKEND is 'Triton'"):
        kernels.quantize(torch.ones(1, 1), True)


def test_a_backend_that_cannot_run_raises():
    pytest.importorskip("triton")
    with int8_backend("triton"), pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        kernels.quantize(torch.ones(1, 1), True)
    for name in ("triton", "cublas"):
        with int8_backend(name), pytest.raises(RuntimeError, match="needs a CUDA GPU"):
            int8_backend_for("mps")
    assert int8_backend_for("mps") == "reference"


@pytest.fixture
def card(monkeypatch):
    """A stand-in for a GPU on which Triton starts."""
    pytest.importorskip("triton")
    import precision_kit.kernels.triton.backend  # noqa: F401  # Imported later, it would keep the stand-in.

    card = types.SimpleNamespace(capability=(9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    monkeypatch.setattr("precision_kit.kernels.triton.launcher.start_driver", lambda: None)
    return card


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("capability", "hip", "name"),
    [((12, 0), None, "triton"), ((8, 0), None, "triton"), ((10, 0), None, "triton"),
     ((7, 5), None, "cublas"), ((9, 4), "6.4", "cublas")],
)  # fmt: skip
def test_what_auto_takes(card, monkeypatch, capability, hip, name):
    card.capability = capability
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(tiles, "triton_version", lambda: tiles.TRITON_FOR_SM_100)
    assert int8_backend_for("cuda:0") == name
    if name != "triton":
        with int8_backend("triton"), pytest.raises(RuntimeError, match=r"capability 8\.0"):
            int8_backend_for("cuda:0")


@pytest.mark.parametrize(
    ("capability", "name"), [((6, 1), "reference"), ((7, 0), "cublas"), ((10, 3), "triton")]
)
def test_a_card_without_fast_int8_gets_one_warning(card, capability, name):
    card.capability = capability
    with pytest.warns(PrecisionKitWarning, match="sm_{}{}.*no fast int8".format(*capability)) as caught:
        assert int8_backend_for("cuda:0") == int8_backend_for("cuda:0") == name
    assert len(caught) == 1


def test_a_b200_is_told_which_triton_it_needs(card, monkeypatch):
    card.capability = 10, 0
    monkeypatch.setattr(tiles, "triton_version", lambda: (3, 7))
    with pytest.warns(PrecisionKitWarning, match=r"sm_100.*Triton before 3\.8"):
        assert int8_backend_for("cuda:0") == "triton"


def test_tritons_version_is_that_of_the_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(__version__="3.41.0+git1234"))
    assert tiles.triton_version.__wrapped__() == (3, 41)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert tiles.triton_version.__wrapped__() == (0, 0)


@pytest.mark.parametrize(
    ("ranks", "carveout", "programs"), [(1, None, 132), (1, 16, 116), (8, 16, 116), (8, None, 512)]
)
@pytest.mark.parametrize("schedule", ["tma", "gluon"])
def test_persistent_tiles_leave_room_for_collectives(monkeypatch, schedule, ranks, carveout, programs):
    pytest.importorskip("triton")
    from precision_kit.kernels.triton import gemm_choice, launcher

    if not (found := [tile for tile in tiles.gemm_tiles(90) if tile.schedule == schedule]):
        pytest.skip("needs Gluon")
    monkeypatch.setattr(launcher, "get_world_size", lambda: ranks)
    monkeypatch.setattr(launcher, "sm_carveout", lambda: carveout)
    spy, grids = launcher.Launcher(torch.device("cpu"), launcher.Target(90, 132)), []
    spy.launch = lambda kernel, programs, *arguments, **options: grids.append(programs)
    codes = torch.empty(4096, 64, dtype=torch.int8), torch.empty(4096)
    gemm_choice.product_of(found[0])(spy, *codes, *codes, None, torch.bfloat16)
    assert grids == [programs]


def test_auto_says_once_why_a_good_card_gets_no_triton(card, monkeypatch):
    def start_driver():
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("precision_kit.kernels.triton.launcher.start_driver", start_driver)
    with pytest.warns(RuntimeWarning, match="Failed to find C compiler") as caught:
        assert int8_backend_for("cuda:0") == int8_backend_for("cuda:0") == "cublas"
    assert len(caught) == 1


def test_without_triton(card, monkeypatch):
    monkeypatch.delattr("precision_kit.kernels.triton.launcher")
    monkeypatch.setitem(sys.modules, "precision_kit.kernels.triton.launcher", None)
    with pytest.warns(RuntimeWarning, match="Triton cannot be imported"):
        assert int8_backend_for("cuda:0") == "cublas"


def test_a_cards_target(card, monkeypatch):
    from precision_kit.kernels.triton import launcher

    properties = types.SimpleNamespace(major=8, minor=9, multi_processor_count=58, name="L4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", {77: properties}.get)
    assert launcher.target_of(torch.device("cuda", 77)) == (89, 58, "L4")


@pytest.mark.slow
def test_the_reference_imports_no_triton():
    run_python(
        "-c",
        "import sys, torch; from precision_kit import kernels; kernels.quantize(torch.ones(2, 2), True);"
        "assert 'triton' not in sys.modules and not torch.cuda.is_initialized()",
    )
