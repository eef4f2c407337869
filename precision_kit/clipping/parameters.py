"""What callers may pass as parameters."""

from collections.abc import Iterable

from torch import Tensor, nn

Parameters = nn.Module | Tensor | Iterable[Tensor]


def unique_parameters(params: Parameters, argument: str) -> list[Tensor]:
    if isinstance(params, nn.Module):
        return list(params.parameters())
    items = list(params) if isinstance(params, Iterable) and not isinstance(params, Tensor) else [params]
    unique: dict[int, Tensor] = {}
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"{argument} must be a module, a tensor or an iterable of tensors, but got "
                f"{type(item).__name__}: pass model.parameters()."
            )
        unique[id(item)] = item
    return list(unique.values())
