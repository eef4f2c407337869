"""A sample of benchmarks/int8_sweep.py, and the share of full-size models that converts."""

import runpy

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import precision_kit as pk
from tests.helpers import ROOT

open_clip = pytest.importorskip("open_clip")

SWEEP = runpy.run_path(str(ROOT / "benchmarks/int8_sweep.py"))
SAMPLE = """
transformers/bloom transformers/deepseek_v3 transformers/falcon transformers/jamba transformers/xlnet
transformers/switch_transformers timm/eva02_tiny_patch14_224 timm/swinv2_tiny_window8_256 timm/test_nfnet
torchvision/SwinTransformer torchvision/squeezenet1_1 open_clip/CoCa
"""


@pytest.mark.parametrize("name", SAMPLE.split())
def test_what_is_reported_as_int8_runs_in_int8(name, tmp_path):
    result = SWEEP["check"](SWEEP["architectures"]()[name], tmp_path)
    assert result.faults == [] and result.share > 0 and 0 < result.error < 0.06


def test_the_sweep_finds_a_layer_that_runs_in_float(tmp_path):
    class Hidden(nn.Sequential):
        def forward(self, x):
            return self[0](x) @ self[1].weight

    model = SWEEP["Architecture"](lambda: Hidden(nn.Linear(8, 8), nn.Linear(8, 8)), (torch.ones(2, 8),))
    assert SWEEP["check"](model, tmp_path).faults[0] == "reported as int8 and not run in int8: 1"


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.FalconForCausalLM(transformers.FalconConfig()),
        lambda: open_clip.CLIP(**open_clip.get_model_config("ViT-B-16")),
        lambda: timm.create_model("beit_base_patch16_224"),
        lambda: timm.create_model("eva02_base_patch14_224"),
        lambda: timm.create_model("swinv2_base_window8_256"),
        torchvision.models.swin_b,
    ],
    ids=["falcon", "clip", "beit", "eva02", "swinv2", "swin"],
)
def test_over_nine_tenths_of_a_full_size_model_converts(build):
    with torch.device("meta"):
        model = build()
    assert pk.convert_to_int8(model).share > 0.9
