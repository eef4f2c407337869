"""Keeps a fused optimizer's state in the memory format of its parameters."""

import torch
from torch.optim import Optimizer

from precision_kit._tensors import PLAIN_TYPES


def lay_out_state(optimizer: Optimizer) -> None:
    """Give each state tensor of a parameter's shape that parameter's strides, if the optimizer is fused.

    torch's fused kernels walk all their tensors' memory in step. After a load from another memory format, or
    `model.to(memory_format=...)`, they would pair each element with the moments of another.
    """
    if not any(group.get("fused") for group in optimizer.param_groups):
        return
    tensors = [each for param, entry in optimizer.state.items() if entry for each in (param, *entry.values())]
    if all(map(torch.Tensor.is_contiguous, [each for each in tensors if type(each) in PLAIN_TYPES])):
        return
    for param, entry in optimizer.state.items():
        if type(param) not in PLAIN_TYPES or param.dim() < 2 or param.layout != torch.strided:
            continue
        strides = param.stride()
        for key, value in entry.items():
            if type(value) is torch.Tensor and value.shape == param.shape and value.stride() != strides:
                entry[key] = torch.empty_like(param, dtype=value.dtype, device=value.device).copy_(value)
