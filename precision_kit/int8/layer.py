"""What every int8 layer shares: float weights while it trains, and codes alone for inference."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_kit import kernels
from precision_kit._torch_private import is_managed_by_fsdp
from precision_kit.int8.config import Int8Config
from precision_kit.int8.functional import int8_linear, int8_linear_prequantized
from precision_kit.int8.stored import SUFFIXES, Quantized, pop_layer, rotation_marker
from precision_kit.int8.weight_view import READ_ONLY, WeightView


class _Frozen(NamedTuple):
    """What the codes do not say about the matrix that they replaced."""

    in_features: int
    requires_grad: bool


def checked_config(config: object) -> Int8Config:
    if config is None:
        return Int8Config()
    if not isinstance(config, Int8Config):
        raise TypeError(f"config is {config!r}: pass an Int8Config, or None for the default.")
    return config


def is_plain(tensor: object) -> bool:
    """Whether this is a Parameter that holds all of its own values."""
    return type(tensor) is nn.Parameter


class Int8Layer(nn.Module):
    """A mixin for a float module class, one or more of whose matrices it multiplies in int8."""

    config: Int8Config
    int8_original_dtype: torch.dtype
    _float_class: type[nn.Module]
    _transposed = False  # Whether the float matrices are stored as (in, out).
    _frozen: Mapping[str, _Frozen] = {}  # By matrix. Empty while the layer trains.

    @staticmethod
    def _matrix_names(module: Any) -> tuple[str, ...]:
        """The attributes that hold the matrices, in an int8 layer or in its float class."""
        return ("weight",)

    @classmethod
    def _shapes(cls, module: nn.Module) -> dict[str, tuple[int, int]]:
        """Each matrix's (out, in), in an int8 layer or in its float class."""
        shapes = {name: getattr(module, name).shape for name in cls._matrix_names(module)}
        return {name: (b, a) if cls._transposed else (a, b) for name, (a, b) in shapes.items()}

    def _matrix(self, name: str) -> Tensor:
        """A float matrix, as (out, in)."""
        weight = getattr(self, name)
        return weight.t() if self._transposed else weight

    def _linear(self, x: Tensor, name: str, bias: Tensor | None, rows: slice | None = None) -> Tensor:
        """`x` times the matrix `name`, or some of its rows, plus a bias for those rows."""
        if not self._frozen:
            weight = self._matrix(name)
            return int8_linear(
                x, weight if rows is None else weight[rows], bias, self.config, is_managed_by_fsdp(self)
            )
        codes, scale = self._codes(name)
        if rows is not None:
            codes, scale = codes[rows], scale[rows]
        return int8_linear_prequantized(x, codes, scale, bias, self._frozen[name].in_features, self.config)

    def _codes(self, name: str) -> tuple[Any, Any]:
        return self._buffers[name + "_int8"], self._buffers[name + "_scale"]

    def prepare_for_eval(self) -> None:
        """Replace the float weights by their int8 codes, in place. The output stays exactly the same."""
        if not self._frozen:
            self._check_freezable("This layer")
            self._adopt(self._quantized())

    def _check_freezable(self, subject: str) -> None:
        for name in () if self._frozen else self._matrix_names(self):
            weight = self._parameters.get(name)
            if weight is None or not is_plain(weight):
                raise ValueError(
                    f"{subject} has a sharded or parametrized {name}, which cannot be stored as int8. "
                    "Load its full state dict into a plain copy of the model, and convert that."
                )
            if weight.dtype not in kernels.FLOAT_DTYPES:
                raise TypeError(f"{subject} is {weight.dtype}: cast it to float32, float16 or bfloat16.")

    def _quantized(self) -> dict[str, Quantized]:
        """The codes that the forward pass uses. The layer does not change."""
        if self._frozen:
            return {name: Quantized(*self._codes(name), self.config.rotate) for name in self._frozen}
        return {name: self._quantize(self._matrix(name)) for name in self._matrix_names(self)}

    def _quantize(self, matrix: Tensor) -> Quantized:
        rotate, per_tensor = self.config.rotate, self.config.weight_scale == "tensor"
        with torch.inference_mode(False):  # Adapters may train through these codes later.
            codes, scale = kernels.quantize(matrix.detach(), rotate, per_tensor)
        return Quantized(codes, scale, rotate)

    def _adopt(self, matrices: Mapping[str, Quantized]) -> None:
        """Become an inference layer that holds these very tensors, one entry for each matrix."""
        if not self._frozen:
            shapes = self._shapes(self)
            weights: dict[str, Any] = {name: self._parameters.pop(name) for name in shapes}
            self.int8_original_dtype = next(iter(weights.values())).dtype
            self._frozen = {name: _Frozen(shapes[name][1], weights[name].requires_grad) for name in shapes}
        for name, matrix in matrices.items():
            self._buffers.update(matrix.entries(name))
            self.__dict__["config"] = dataclasses.replace(self.config, rotate=matrix.rotate)

    def _dequantize(self, name: str) -> Tensor:
        """A new float matrix, laid out as the float class stores it."""
        length, dtype = self._frozen[name].in_features, self.int8_original_dtype
        values = kernels.dequantize(*self._codes(name), length, self.config.rotate, dtype)
        return values.t().contiguous() if self._transposed else values

    def _thaw(self) -> None:
        """Undo `prepare_for_eval`, as far as the codes allow."""
        others = list(self._parameters)
        for name, frozen in self._frozen.items():
            with torch.inference_mode(False):
                self._parameters[name] = nn.Parameter(self._dequantize(name), frozen.requires_grad)
            for suffix in SUFFIXES:
                del self._buffers[name + suffix]
        for name in others if self._frozen else ():  # Optimizers know parameters by their order.
            self._parameters[name] = self._parameters.pop(name)
        for name in ("_frozen", "int8_original_dtype"):
            self.__dict__.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name not in self._frozen:
            return super().__getattr__(name)
        if torch.compiler.is_dynamo_compiling():  # The compiler drops this if only the dtype is read.
            return self._dequantize(name)
        codes = self._codes(name)[0]
        shape = (codes.shape[0], self._frozen[name].in_features)[:: -1 if self._transposed else 1]
        return WeightView(lambda: self._dequantize(name), shape, self.int8_original_dtype, codes.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._frozen:
            raise RuntimeError(READ_ONLY)
        if name == "config":
            value = checked_config(value)
            if self._frozen and value.rotate != self.config.rotate:
                raise ValueError(
                    f"This inference layer's codes were made with rotate={self.config.rotate}: "
                    "call convert_to_float(model), and convert again with the new config."
                )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not self._frozen:
            return super()._apply(fn, recurse)
        own = {id(tensor) for name in self._frozen for tensor in self._codes(name)}
        device = self._codes(next(iter(self._frozen)))[0].device
        target = fn(torch.empty(0, dtype=self.int8_original_dtype, device=device))

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if id(tensor) in own and moved.dtype != tensor.dtype else moved

        super()._apply(keeping_dtype, recurse)
        self.int8_original_dtype = target.dtype
        for name in self._frozen:  # `to_empty` leaves garbage in it.
            self._buffers[name + "_rotation"] = rotation_marker(self.config.rotate, target.device)
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        # `state_dict` is torch's own copy. Whatever form the matrices have in it, give them ours.
        shapes, error_messages = self._shapes(self), args[-1]
        try:
            matrices = pop_layer(state_dict, prefix, shapes)
            if matrices:
                self._check_freezable(f"The layer {prefix[:-1]!r}")
            elif self._frozen:
                matrices = self._pop_float(state_dict, prefix)
        except (TypeError, ValueError) as error:
            error_messages.append(str(error))
            return
        for name, matrix in matrices.items():
            state_dict.update(matrix.entries(prefix + name))
            self.__dict__["config"] = dataclasses.replace(self.config, rotate=matrix.rotate)
        if matrices and not self._frozen:
            self._adopt({name: m.copy_to(getattr(self, name).device) for name, m in matrices.items()})
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        if self._frozen and local_metadata.get("assign_to_params_buffers"):
            for bias in self.parameters(recurse=False):
                self.int8_original_dtype = bias.dtype

    def _pop_float(self, state: dict[str, Any], prefix: str) -> dict[str, Quantized]:
        matrices = {}
        for name in self._frozen:
            if (weight := state.pop(prefix + name, None)) is not None:
                if weight.shape != (shape := getattr(self, name).shape):
                    raise ValueError(
                        f"{prefix}{name} has shape {tuple(weight.shape)}, and the layer needs {tuple(shape)}."
                    )
                if not (codes := self._codes(name)[0]).is_meta:
                    weight = weight.to(codes.device)
                matrices[name] = self._quantize(weight.t() if self._transposed else weight)
        return matrices

    def extra_repr(self) -> str:
        default = dataclasses.asdict(Int8Config())
        recipe = [f"{k}={v!r}" for k, v in dataclasses.asdict(self.config).items() if v != default[k]]
        parts = [super().extra_repr(), *recipe, "inference=True" if self._frozen else ""]
        return ", ".join(filter(None, parts))
