import importlib
import importlib.metadata
import importlib.util
import os
import sys

import pytest

from precision_kit import amp, compat
from precision_kit.compat.finder import _PROVIDED
from precision_kit.compat.optimizers import FusedSGD
from tests.helpers import run_python

pytestmark = pytest.mark.usefixtures("isolated")

no_real_apex = pytest.mark.skipif(importlib.util.find_spec("apex") is not None, reason="apex is installed")


@no_real_apex
def test_nothing_resolves_until_asked():
    assert importlib.util.find_spec("apex") is None
    compat.install()
    finders = list(sys.meta_path)
    compat.install()
    assert sys.meta_path == finders and "apex" not in sys.modules
    import apex

    assert apex.amp is amp is importlib.import_module("apex.amp")
    assert amp.__name__ == amp.__spec__.name == "precision_kit.amp" and amp.__path__
    assert apex.optimizers.FusedSGD is FusedSGD
    compat.install()


@no_real_apex
def test_every_listed_name_resolves():
    compat.install()
    for module, sources in _PROVIDED.items():
        for name in " ".join(sources.values()).split() if module.startswith("apex") else ():
            exec(f"from {module} import {name}")
    star = {}
    exec("from apex.fp16_utils import *", star)
    assert {"FP16_Optimizer", "network_to_half", "to_python_float"} <= star.keys()


@no_real_apex
@pytest.mark.parametrize(
    ("statement", "error", "name"),
    [
        ("import apex.contrib.sparsity", ImportError, "apex.contrib.sparsity"),
        ("from apex import RNN", ImportError, "apex.RNN. Use torch.nn.LSTM"),
        ("from apex.optimizers import FusedLion", ImportError, "apex.optimizers.FusedLion. Install a rel"),
        ("from apex.amp import lists", ImportError, "apex.amp.lists"),
        ("import amp_C", ModuleNotFoundError, "amp_C. Use torch.nn.utils.get_total_norm"),
        ("from fused_layer_norm_cuda import forward", ImportError, "fused_layer_norm_cuda. Use torch.nn"),
        ("import apex.amp.model", ImportError, "apex.amp.model"),
        ("import apex; apex.normalization.FusedRMSNorm", AttributeError, "apex.normalization.FusedRMSNorm"),
    ],
)
def test_other_names_say_that_they_are_not_provided(statement, error, name):
    compat.install()
    with pytest.raises(error, match=f"precision_kit does not provide {name}"):
        exec(statement)


@no_real_apex
def test_the_ways_in_which_scripts_reach_a_name():
    compat.install()
    import apex
    from apex.amp._initialize import applier
    from apex.parallel.LARC import LARC

    assert applier is apex.amp._initialize.applier and sys.modules["apex.amp._initialize"] is amp._initialize
    assert apex.parallel.LARC.LARC is LARC and apex.contrib.xentropy.SoftmaxCrossEntropyLoss
    assert apex.optimizers.FP16_Optimizer is not apex.fp16_utils.FP16_Optimizer


@no_real_apex
def test_scripts_detect_apex():
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("apex")
    listed = len(list(importlib.metadata.distributions()))
    compat.install()
    import apex

    assert importlib.metadata.version("apex") == "0.1" and importlib.util.find_spec("apex")
    assert os.path.samefile(apex.__file__, compat.__file__)
    assert len(list(importlib.metadata.distributions())) == listed


def test_a_real_apex_keeps_its_version(tmp_path, monkeypatch):
    (tmp_path / "apex-25.7.dist-info").mkdir()
    (tmp_path / "apex-25.7.dist-info/METADATA").write_text("Name: apex\nVersion: 25.7\n")
    monkeypatch.syspath_prepend(tmp_path)
    compat.install()
    assert [found.version for found in importlib.metadata.distributions(name="apex")] == ["25.7"]


@no_real_apex
def test_an_extension_is_found_only_if_it_is_real(tmp_path, monkeypatch):
    compat.install()
    assert importlib.util.find_spec("amp_C") is None
    (tmp_path / "amp_C.py").write_text("real = True")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("amp_C").real
    del sys.modules["amp_C"]


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_real_apex_only_gains_what_it_lacks(tmp_path, monkeypatch, imported_first):
    (tmp_path / "apex/parallel/__pycache__").mkdir(parents=True)  # Left behind by an upgrade.
    (tmp_path / "apex/__init__.py").write_text("from . import optimizers\nreal = True")
    (tmp_path / "apex/optimizers.py").write_text("FusedAdam = FusedLAMB = 'real'")
    (tmp_path / "apex/contrib.py").write_text("real = True")
    monkeypatch.syspath_prepend(tmp_path)
    if imported_first:
        importlib.import_module("apex")
    compat.install()
    import apex.contrib

    assert apex.real and apex.contrib.real and apex.amp is amp and apex.parallel.DistributedDataParallel
    assert (apex.optimizers.FusedAdam, apex.optimizers.FusedSGD) == ("real", FusedSGD)
    assert type(apex.__loader__) is type(apex.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_real_amp_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").touch()
    (tmp_path / "apex/amp.py").write_text("initialize = 'real'")
    monkeypatch.syspath_prepend(tmp_path)
    compat.install()
    from apex.amp import initialize

    assert initialize == "real"


REAL_BITSANDBYTES = """
import sys, precision_kit.compat as compat
compat.install()
assert "bitsandbytes" not in sys.modules
import bitsandbytes as bnb
from bitsandbytes.nn.triton_based_modules import SwitchBackLinear
assert bnb.nn.SwitchBackLinear is SwitchBackLinear and bnb.nn.Linear8bitLt and bnb.optim.Adam8bit
"""

NO_BITSANDBYTES = """
import importlib.machinery, sys, torch, precision_kit.compat as compat

class WithoutBitsandbytes(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "bitsandbytes" else super().find_spec(name, path, target)

    @staticmethod
    def find_distributions(context):
        found = importlib.machinery.PathFinder.find_distributions(context)
        return [] if context.name == "bitsandbytes" else found

sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutBitsandbytes
compat.install()
import bitsandbytes as bnb
assert not hasattr(bnb, "optim")
layer = bnb.nn.triton_based_modules.SwitchBackLinearGlobal(8, 8)

# Libraries that look for bitsandbytes must not be misled into using it.
import peft, transformers
assert not transformers.utils.is_bitsandbytes_available()
model = peft.get_peft_model(torch.nn.Sequential(layer), peft.LoraConfig(target_modules=["0"]))
model(torch.ones(2, 8)).sum().backward()
"""


@pytest.mark.slow
@pytest.mark.parametrize("script", [REAL_BITSANDBYTES, NO_BITSANDBYTES], ids=["installed", "absent"])
def test_bitsandbytes(script):
    run_python("-c", script)


@no_real_apex
@pytest.mark.parametrize(
    ("statement", "listed"),
    [
        ("from apex.optimizers import Missing", "From apex.optimizers, precision_kit provides .*FusedAdam, "),
        ("import apex.contrib.missing", "From apex.contrib, precision_kit provides clip_grad, xentropy.$"),
        ("from apex.amp import missing", "From apex, precision_kit provides amp, contrib, "),
        ("import amp_C", "From apex, precision_kit provides amp, contrib, "),
    ],
)
def test_the_error_for_a_missing_name_lists_those_that_are_provided(statement, listed):
    compat.install()
    with pytest.raises(ImportError, match=listed):
        exec(statement, {})
