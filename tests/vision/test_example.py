import numpy as np
import pytest
from PIL import Image

from tests.helpers import run_python


@pytest.mark.slow
def test_finetune_resnet_learns_a_folder_of_images_and_draws(tmp_path):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green"]):
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for number in range(20):
            pixels = rng.integers(0, 100, (20, 24, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / f"{number}.png")
    plot = tmp_path / "plots" / "maps.png"
    options = [
        "--no-pretrained",
        "--dtype",
        "bfloat16",
        "--size",
        "16",
        "--batch-size",
        "8",
        "--stages",
        "-1",
        "0",
    ]
    output = run_python(
        "examples/finetune_resnet.py", "--data", folder.parent, "--output", plot, *options
    ).stdout
    assert "Epoch 2  [0/4]" in output and "8 held-out images: 100.0%" in output
    assert "Drew layer4, act1" in output and np.asarray(Image.open(plot)).std() > 0
