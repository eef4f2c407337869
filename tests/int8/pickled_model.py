"""The model in tests/data/int8-pickles-0.1, which was written with `torch.save(model)` by release 0.1."""

from torch import nn
from transformers.pytorch_utils import Conv1D

import precision_kit as pk


class NamedLinear(nn.Linear):
    pass


def build():
    """One layer of each class that the release could pickle."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True), 1)
    built = pk.Int8Linear(6, 5, config=pk.Int8Config(rotate=False))
    model = nn.Sequential(encoder, Conv1D(10, 8), NamedLinear(10, 6, bias=False), built).eval()
    model[2].weight.requires_grad_(False)
    return model, pk.convert_to_int8(model, config=pk.Int8Config(grad_weight=True))
