"""The helpers of `apex.fp16_utils`, for scripts that manage half precision by hand."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._modules import check_module
from precision_kit._tensors import copy_
from precision_kit._torch_private import is_batch_norm
from precision_kit.amp.model import cast_sample, cast_weights


class tofp16(nn.Module):
    """Casts a float input to fp16. Token ids pass as they are."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half() if input.is_floating_point() else input


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast the network in place, except for its affine BatchNorm layers, and return it."""
    check_module(network, "network")
    cast_weights(network, dtype, keep_batch_norm=True)
    return network


def network_to_half(network: nn.Module) -> nn.Sequential:
    """An input cast followed by the fp16 network, whose state-dict keys so begin with "1."."""
    return nn.Sequential(tofp16(), convert_network(network, torch.float16))


class FP16Model(nn.Module):
    """Casts the network to fp16 in place, except for its affine BatchNorm layers, and casts its float inputs.

    The outputs stay half, and the state-dict keys begin with "network.".
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        inputs, named = cast_sample((inputs, named), torch.float16)
        return self.network(*inputs, **named)


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast each affine BatchNorm layer to fp32 in place, and return the module."""
    check_module(module, "module")
    for layer in module.modules():
        if is_batch_norm(layer) and layer.affine:
            layer.float()
    return module


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The trainable parameters, and fp32 copies of them: one each, or one flat tensor for all."""
    params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in params]
    if flat_master:
        copies = [torch.cat([copy.reshape(-1) for copy in copies])]
    return params, [nn.Parameter(copy) for copy in copies]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Give the masters fp32 copies of the model's gradients."""
    if flat_master:
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in model_params]
        master_params[0].grad = torch.cat([grad.reshape(-1).float() for grad in grads])
        return
    for param, master in zip(model_params, master_params, strict=True):
        master.grad = None if param.grad is None else param.grad.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model."""
    params = list(model_params)
    if flat_master:
        pieces = master_params[0].split([param.numel() for param in params])
        master_params = [piece.view(param.shape) for piece, param in zip(pieces, params, strict=True)]
    copy_(params, master_params)


def to_python_float(t: Any) -> float:
    return t.item() if hasattr(t, "item") else t[0]
