"""A copy of a model without memory, on which a load can be tried."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_kit._torch_private import copy_for_loading
from precision_kit.checkpoint.formats.stored_shards import meta_like


def meta_clone(module: nn.Module) -> nn.Module:
    """A module that loads as `module` does, but into tensors without memory."""

    def replace(tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return tensor
        return (
            nn.Parameter(meta_like(tensor), False) if isinstance(tensor, nn.Parameter) else meta_like(tensor)
        )

    return copy_for_loading(module, replace)
