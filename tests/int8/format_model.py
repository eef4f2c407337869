"""The model of tests/data/int8_v1.safetensors. It has one of everything that the format describes."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import precision_kit as pk


class FormatModel(nn.Module):
    def __init__(self, width=20):
        super().__init__()
        self.embed = nn.Embedding(11, 16)
        self.register_buffer("positions", torch.linspace(-1, 1, 16), persistent=False)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.cross = nn.MultiheadAttention(16, 2, batch_first=True, kdim=70, vdim=70)
        self.conv = Conv1D(70, 16)
        self.plain = nn.Linear(70, width, bias=False)
        self.down = nn.Linear(width, 16)
        self.shared = self.again = nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(5)
        self.head = nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions
        x = x + self.attention(x, x, x)[0]
        wide = self.conv(x)
        x = x + self.cross(x, wide, wide)[0] + self.down(self.plain(wide))
        return self.head(self.norm(self.again(self.shared(x))))


def converted(dtype=torch.float32):
    model = FormatModel().to(dtype).eval()
    pk.convert_to_int8(model, include="plain", config=pk.Int8Config(rotate=False, weight_scale="tensor"))
    pk.convert_to_int8(model, config=pk.Int8Config(grad_input=False))
    return model


class OwnForward(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class RawWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj_weight = nn.Parameter(torch.randn(12, 12) / 3)

    def forward(self, x):
        return nn.functional.linear(x, self.in_proj_weight)


class NewKindsModel(nn.Module):
    """The model of tests/data/int8-new-kinds. Release 0.1 converted only `plain`, and version 2 holds all."""

    def __init__(self):
        super().__init__()
        self.patches, self.own, self.raw = nn.Conv1d(3, 12, 2, 2), OwnForward(12, 12, False), RawWeight()
        self.bypassed, self.plain = nn.Linear(12, 12, False), nn.Linear(12, 12)

    def forward(self, x):
        return self.plain(nn.functional.linear(self.raw(self.own(self.patches(x).mT)), self.bypassed.weight))


SIGNAL = torch.arange(48.0).sin().view(2, 3, 8)
TOKENS = torch.arange(15).view(3, 5) * 7 % 11
