"""What `convert_to_int8` did, and what it left in float."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from torch import Tensor, nn

from precision_kit import kernels
from precision_kit.int8.conversion.selection import Names, is_router
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.convolution import CONVOLUTIONS
from precision_kit.int8.layers.registry import kind_of
from precision_kit.int8.layers.standard import StandardLayer

_TABLES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_IN_PLACE = "convert_to_int8 changes the model in place, and returns a report: keep using the model itself."
_NOT_MULTIPLIED = re.compile(r"bias|embed|latent|pos|query$|table|token")


def format_table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> str:
    """Aligned columns, of which those in `right` are numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )


def _size(count: int) -> str:
    unit, name = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{count / unit:.1f} {name}"


@dataclasses.dataclass(frozen=True, repr=False)
class ConversionReport:
    """The result of `convert_to_int8`. Print it for a table.

    Attributes:
        converted: The names of the layers that this call converted.
        skipped: By name, why each other layer was not converted. It also lists the convolutions and the raw
            weight matrices that stay in float.
        share: Of the weights that the model multiplies as matrices, the fraction that is now in int8 layers.
        bytes_before: The size of the model's parameters and buffers now.
        bytes_after: Their size once `convert_int8_model_to_inference_mode` has run.
    """

    converted: list[str]
    skipped: dict[str, str]
    share: float
    bytes_before: int
    bytes_after: int
    _weights: dict[str, int]

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"A ConversionReport cannot be called. {_IN_PLACE}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A ConversionReport has no attribute {name!r}. {_IN_PLACE}")

    def __repr__(self) -> str:
        groups: dict[tuple[str, str], list[str]] = {}  # The blocks of a stack share a row.
        for name in self._weights:
            result = f"skipped: {self.skipped[name]}" if name in self.skipped else "int8"
            groups.setdefault((re.sub(r"(?<![^._])\d+(?![^.])", "*", name), result), []).append(name)
        rows = [("Layer", "Count", "Weights", "Result")]
        for (pattern, result), names in groups.items():
            label = pattern if len(names) > 1 else names[0] or "(the model)"
            rows.append((label, str(len(names)), f"{sum(map(self._weights.__getitem__, names)):,}", result))
        return (
            f"{format_table(rows, right=(1, 2))}\n"
            f"Converted {len(self.converted)}, skipped {len(self.skipped)}: "
            f"{self.share:.1%} of the matmul weights are in int8 layers.\n"
            f"Size: {_size(self.bytes_before)} now, {_size(self.bytes_after)} once converted for inference."
        )


def _count(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) else tensor.numel()


def _other_weights(module: nn.Module, name: str, known: Sequence[str]) -> Iterator[tuple[str, int, str]]:
    """The matrices that a module multiplies by itself: name, size, and why they stay in float."""
    if isinstance(module, _TABLES) or ".parametrizations." in f".{name}":
        return
    for attribute, parameter in module.named_parameters(recurse=False):
        if attribute in known or not _count(parameter):
            continue
        if isinstance(module, CONVOLUTIONS) and parameter.dim() > 1:
            reason = "convolution"
        elif sum(size > 1 for size in parameter.shape) < 2 or _NOT_MULTIPLIED.search(attribute):
            continue
        elif is_router(module, name):
            reason = "MoE router"
        elif parameter.dim() >= 3 and "expert" in f"{name}{attribute}{type(module).__name__}".lower():
            reason = "stacked experts, which stay in float unless they call int8_grouped_mm"
        else:
            reason = f"a raw parameter of {type(module).__name__}, which stays in float"
        full_name = name if attribute == "weight" and not known else f"{name}.{attribute}".lstrip(".")
        yield full_name, parameter.numel(), reason


def _bytes(names: Names, for_inference: bool) -> int:
    sizes, codes = {}, 0
    for module in names:
        trains = isinstance(module, Int8Layer) and not module.is_inference
        shapes = module.matrix_shapes(module) if for_inference and trains else {}  # type: ignore[operator]
        codes += sum(rows * (kernels.padded(length) + 4) + 4 for rows, length in shapes.values())
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if name not in shapes:
                sizes[id(tensor)] = _count(tensor) * tensor.dtype.itemsize
    return codes + sum(sizes.values())


def make_report(names: Names, reasons: Mapping[nn.Module, str | None]) -> ConversionReport:
    converted, skipped, weights, in_int8 = [], {}, {}, 0
    for module, (name, *_) in names.items():
        kind = kind_of(module) if module in reasons else None
        if kind is None or not issubclass(kind, StandardLayer):
            for key, count, reason in _other_weights(
                module, name, kind.find_matrices(module) if kind else ()
            ):
                weights[key], skipped[key] = count, reason
        if kind is None:
            continue
        weights[name] = kind.count_matrix_weights(module)
        in_int8 += weights[name] * isinstance(module, Int8Layer)
        if why := reasons[module]:
            skipped[name] = why
        else:
            converted.append(name)
    share = in_int8 / max(sum(weights.values()), 1)
    return ConversionReport(converted, skipped, share, _bytes(names, False), _bytes(names, True), weights)
