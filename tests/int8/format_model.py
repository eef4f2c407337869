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


TOKENS = torch.arange(15).view(3, 5) * 7 % 11
