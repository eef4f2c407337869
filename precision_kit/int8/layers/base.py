"""What every int8 layer shares: float weights while it trains, and codes alone for inference."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_kit import kernels
from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import ASSIGN_FLAG, is_forward_pass, is_managed_by_fsdp
from precision_kit.int8 import onnx
from precision_kit.int8.config import Int8Config
from precision_kit.int8.functional import int8_linear, int8_linear_prequantized
from precision_kit.int8.operand import operand_for
from precision_kit.int8.state_dict import INPUT_SCALE, SUFFIXES, Quantized, pop_layer
from precision_kit.int8.weight_uses import Use
from precision_kit.int8.weight_view import WeightView, read_only_error


class InferenceWeight(NamedTuple):
    """What an inference layer remembers of a float weight, besides its codes (its int8 values)."""

    shape: tuple[int, ...]  # As the float class stores it.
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


def _watch_for_frameworks() -> None:
    from precision_kit.int8.peft_training import watch_for_peft  # Both import this module.
    from precision_kit.int8.save_pretrained import watch_for_transformers

    watch_for_peft()
    watch_for_transformers()


def _reader(frame: FrameType) -> FrameType:
    """The frame that asked for an attribute, past the wrappers that passed the question on."""
    while frame.f_code.co_name == "__getattr__" and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _runs_in(frame: FrameType, package: str) -> bool:
    return frame.f_globals.get("__name__", "").startswith(package)


class Int8Layer(nn.Module):
    """A mixin for a float module class, one or more of whose weights it multiplies in int8.

    To add a kind of layer, subclass this in a file of its own, and decorate the class with
    `registry.register`. Override `_recognises`, and whichever of the next methods do not fit. They are asked
    of float modules too, which is why they take the module as an argument. The forward pass multiplies
    with `_linear`, or else reads `_float_weight` while the layer trains and `_codes` afterwards.

    Each weight is quantized and stored as one (rows, in) matrix. A stack of shape (experts, out, in) has
    experts * out rows.

    Attributes:
        int8_config: The layer's recipe.
        int8_original_dtype: The dtype of the float weights that an inference layer has dropped.
    """

    # Without this, torch 2.9's strict export bypasses `__getattr__`, and runs a parent's product in float.
    torchdynamo_force_dynamic = True

    int8_config: Int8Config
    int8_original_dtype: torch.dtype
    _float_class: type[nn.Module]
    _option: str | None = None  # The keyword of `convert_to_int8` that switches this kind on and off.
    _transposed = False  # Whether 2-D weights are stored as (in, out).
    _parametrizable = False  # Whether an inference layer's weights can be parametrized, as peft does.
    _int8_uses = Use.NONE  # The products with a weight that run in int8 when other code computes them.

    _layer_name = ""  # Its name in the model that was converted, for messages.
    _weight_names: tuple[str, ...] = ("weight",)  # The result of `_matrix_names`, which is slower to ask.
    _inference_weights: Mapping[str, InferenceWeight] = {}  # By name. Empty while the layer trains.

    @classmethod
    def _recognises(cls, module: nn.Module) -> bool:
        """Whether a float module is of this kind."""
        raise NotImplementedError

    @classmethod
    def _why_unsupported(cls, module: Any) -> str | None:
        """Why a float module of this kind must stay in float, apart from the reasons that all kinds share."""
        return None

    @classmethod
    def _keeps_forward(cls, float_class: type) -> bool:
        """Whether the float class's `forward` runs, although this kind has one."""
        return False

    @staticmethod
    def _matrix_names(module: Any) -> tuple[str, ...]:
        """The attributes that hold the weights."""
        return ("weight",)

    @staticmethod
    def _to_matrix(module: Any, weight: Tensor) -> Tensor:
        """A float weight as (rows, in)."""
        return weight

    def _from_matrix(self, matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The inverse of `_to_matrix`: a contiguous weight of `shape`."""
        return matrix.reshape(shape)

    @classmethod
    def _count_weights(cls, module: Any) -> int:
        """How many values the weights have, also in a module that cannot convert."""
        weights = (getattr(module, name) for name in cls._matrix_names(module))
        return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))

    @classmethod
    def _shapes(cls, module: nn.Module) -> dict[str, tuple[int, int]]:
        """The (rows, in) of each weight's matrix."""
        shapes = {}
        for name in cls._matrix_names(module):
            weight = torch.empty(getattr(module, name).shape, device="meta")
            rows, length = cls._to_matrix(module, weight).shape
            shapes[name] = rows, length
        return shapes

    def _is_calibrated(self, name: str) -> bool:
        """Whether calibration gives the weight `name` an input scale."""
        return True

    def _float_weight(self, name: str) -> Tensor:
        """A weight of a training layer, as the float class stores it."""
        weight = self._parameters.get(name)
        return getattr(self, name) if weight is None else weight  # It may have been pruned or parametrized.

    def _weight(self, name: str) -> Tensor:
        """A weight as its attribute gives it outside a forward pass. An inference layer's is read-only."""
        if not self._inference_weights:
            return self._float_weight(name)
        if torch.compiler.is_dynamo_compiling():  # The compiler drops this if only the dtype is read.
            return self._dequantize(name)
        shape, device = self._inference_weights[name].shape, self._codes(name)[0].device
        dtype = self.int8_original_dtype
        return WeightView(lambda: self._dequantize(name), shape, dtype, device, self._label(name))

    def _label(self, name: str) -> str:
        return f"{self._layer_name}.{name}".lstrip(".")

    def _matrix(self, name: str) -> Tensor:
        """A weight's float values as (rows, in). An inference layer dequantizes them."""
        weight = self._dequantize(name) if self._inference_weights else self._float_weight(name)
        return self._to_matrix(self, weight)

    def _linear(
        self,
        x: Tensor,
        name: str,
        bias: Tensor | None,
        rows: slice | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """`x` times the matrix `name`, or some of its rows, plus a bias for those rows.

        With a `dtype`, the result has it outside autocast, whatever the weight's dtype is.
        """
        config = self.int8_config
        if self._inference_weights:
            codes, scale = self._codes(name)
            if rows is not None:
                codes, scale = codes[rows], scale[rows]
            length, input_scale = (
                self._inference_weights[name].in_features,
                self._buffers.get(name + INPUT_SCALE),
            )
            return int8_linear_prequantized(x, codes, scale, bias, length, config, input_scale)
        weight: Any = self._to_matrix(self, self._float_weight(name))
        weight, sharded = weight if rows is None else weight[rows], is_managed_by_fsdp(self)
        if type(weight) is nn.Parameter or not is_dtensor(weight):
            return int8_linear(x, weight, bias, config, sharded, dtype)
        from precision_kit.int8.tensor_parallel import sharded_linear  # DTensor takes long to import.

        linear = functools.partial(int8_linear, config=config, sharded=sharded, dtype=dtype)
        return sharded_linear(linear, x, weight, bias)

    def _float_linear(self, x: Tensor, name: str, bias: Tensor | None, rows: slice | None) -> Tensor:
        """What `_linear` approximates, for an fp32 input and bias."""
        return nn.functional.linear(x, self._matrix(name)[rows or slice(None)].float(), bias)

    def _codes(self, name: str) -> tuple[Any, Any]:
        return self._buffers[name + "_int8"], self._buffers[name + "_scale"]

    def prepare_for_eval(self) -> None:
        """Drop the float weights and keep them only as int8, in place. The output stays exactly the same.

        Raises:
            ValueError: If a weight is sharded, parametrized or offloaded.
        """
        if not self._inference_weights:
            self._check_quantizable("This layer")
            self._set_quantized(self._quantized())

    def _check_quantizable(self, subject: str) -> None:
        for name in () if self._inference_weights else self._matrix_names(self):
            weight = self._parameters.get(name)
            if weight is None or not is_plain(weight):
                raise ValueError(
                    f"{subject} has a sharded or parametrized {name}, which cannot be stored as int8. "
                    "Load its full state dict into a plain copy of the model, and convert that."
                )
            if weight.is_meta and getattr(vars(self).get("_hf_hook"), "offload", False):
                raise ValueError(
                    f"{subject} is offloaded by accelerate, which would go on loading its float {name}. "
                    "Convert the model for inference first, and dispatch it afterwards."
                )
            if weight.dtype not in kernels.FLOAT_DTYPES:
                raise TypeError(f"{subject} is {weight.dtype}: cast it to float32, float16 or bfloat16.")

    def _quantized(self, input_scales: Mapping[str, Tensor] | None = None) -> dict[str, Quantized]:
        """The codes that the forward pass uses, or would with these input scales. Nothing changes."""
        if self._inference_weights:
            rotate = self.int8_config.rotate
            return {
                name: Quantized(*self._codes(name), rotate, self._buffers.get(name + INPUT_SCALE))
                for name in self._inference_weights
            }
        scales = input_scales or {}
        return {name: self._quantize(self._matrix(name), scales.get(name)) for name in self._weight_names}

    def _quantize(self, matrix: Tensor, input_scale: Tensor | None = None) -> Quantized:
        rotate, per_tensor = self.int8_config.rotate, self.int8_config.weight_scale == "tensor"
        with torch.inference_mode(False):  # Adapters may train through these codes later.
            matrix = matrix.detach() if input_scale is None else matrix.detach() / input_scale
            codes, scale = kernels.quantize(matrix, rotate, per_tensor)
        return Quantized(codes, scale, rotate, input_scale)

    def _set_quantized(self, matrices: Mapping[str, Quantized]) -> None:
        """Become an inference layer that holds these very tensors, one entry for each matrix."""
        if not self._inference_weights:
            shapes = self._shapes(self)
            weights: dict[str, Any] = {name: self._parameters.pop(name) for name in shapes}
            _watch_for_frameworks()
            self.int8_original_dtype = next(iter(weights.values())).dtype
            self._inference_weights = {
                name: InferenceWeight(tuple(w.shape), shapes[name][1], w.requires_grad)
                for name, w in weights.items()
            }
        for name, matrix in matrices.items():
            self._buffers.pop(name + INPUT_SCALE, None)
            self._buffers.update(matrix.entries(name))
            self.__dict__["int8_config"] = dataclasses.replace(self.int8_config, rotate=matrix.rotate)

    def _dequantize(self, name: str) -> Tensor:
        """A new float matrix, laid out as the float class stores it."""
        shape, length, _ = self._inference_weights[name]
        rotate, dtype = self.int8_config.rotate, self.int8_original_dtype
        dequantize = onnx.dequantize if onnx.is_exporting_to_onnx() else kernels.dequantize
        if (input_scale := self._buffers.get(name + INPUT_SCALE)) is None:
            values = dequantize(*self._codes(name), length, rotate, dtype)
        else:
            values = dequantize(*self._codes(name), length, rotate, torch.float32) * input_scale
        return self._from_matrix(values.to(dtype), shape)

    def _restore_float_weights(self) -> None:
        """Undo `prepare_for_eval`, as far as the codes allow."""
        others = list(self._parameters)
        for name, weight in self._inference_weights.items():
            with torch.inference_mode(False):
                self._parameters[name] = nn.Parameter(self._dequantize(name), weight.requires_grad)
            for suffix in SUFFIXES:
                self._buffers.pop(name + suffix, None)
        for name in others if self._inference_weights else ():  # Optimizers know parameters by their order.
            self._parameters[name] = self._parameters.pop(name)
        for name in ("_inference_weights", "int8_original_dtype"):
            self.__dict__.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name not in self._weight_names or not (
            self._inference_weights or self._parameters.get(name) is not None
        ):
            return super().__getattr__(name)
        if torch.compiler.is_dynamo_compiling() or is_forward_pass(reader := _reader(sys._getframe())):
            return operand_for(self, name, self._weight(name))
        if self._inference_weights and _runs_in(reader, "torch.distributed.tensor.parallel."):
            raise read_only_error(self._label(name))  # On every rank, before one waits for another's shards.
        return self._weight(name)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        found = super().named_parameters(*args, **kwargs)
        if not self._inference_weights or torch.compiler.is_compiling() or kwargs != {"recurse": False}:
            return found
        if not _runs_in(sys._getframe(1), "peft."):
            return found
        # peft may be looking for its `target_parameters`: see peft_training.py.
        weights: list[Any] = [(name, self._weight(name)) for name in self._inference_weights]
        return iter([*weights, *found])

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name not in self._inference_weights:
            super().register_parameter(name, param)
        elif not _runs_in(sys._getframe(1), "peft."):  # peft hands a copy what it found in the original.
            raise read_only_error(self._label(name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "int8_config" not in state:
            from precision_kit.int8.old_names import upgrade_state  # It imports this module.

            upgrade_state(self)
        if self._inference_weights:
            _watch_for_frameworks()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._inference_weights:
            raise read_only_error(self._label(name))
        if name == "int8_config":
            value = checked_config(value)
            if self._inference_weights and value.rotate != self.int8_config.rotate:
                raise ValueError(
                    f"This inference layer's codes were made with rotate={self.int8_config.rotate}: "
                    "call convert_to_float(model), and convert again with the new config."
                )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not self._inference_weights:
            return super()._apply(fn, recurse)
        own = {
            id(self._buffers.get(name + suffix)) for name in self._inference_weights for suffix in SUFFIXES
        }
        device = self._codes(next(iter(self._inference_weights)))[0].device
        target = fn(torch.empty(0, dtype=self.int8_original_dtype, device=device))

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if id(tensor) in own and moved.dtype != tensor.dtype else moved

        super()._apply(keeping_dtype, recurse)
        self.int8_original_dtype = target.dtype
        for name, matrix in self._quantized().items():  # `to_empty` leaves garbage in it.
            self._buffers[name + "_rotation"] = matrix.marker()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        # `state_dict` is torch's own copy. Whatever form the matrices have in it, give them ours.
        shapes, error_messages = self._shapes(self), args[-1]
        try:
            matrices = pop_layer(state_dict, prefix, shapes)
            if matrices:
                self._check_quantizable(f"The layer {prefix[:-1]!r}")
            elif self._inference_weights:
                matrices = self._pop_float(state_dict, prefix)
        except (TypeError, ValueError) as error:
            error_messages.append(str(error))
            return
        for name, matrix in matrices.items():
            state_dict.update(matrix.entries(prefix + name))
            self.__dict__["int8_config"] = dataclasses.replace(self.int8_config, rotate=matrix.rotate)
            if self._inference_weights:  # Only calibrated layers have input scales.
                self._buffers.pop(name + INPUT_SCALE, None)
                if matrix.input_scale is not None:
                    self._buffers[name + INPUT_SCALE] = matrix.input_scale.to(
                        self._codes(name)[0].device, copy=True
                    )
        if matrices and not self._inference_weights:
            self._set_quantized({name: m.copy_to(self._weight(name).device) for name, m in matrices.items()})
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        if self._inference_weights and local_metadata.get(ASSIGN_FLAG):
            for bias in self.parameters(recurse=False):
                self.int8_original_dtype = bias.dtype

    def _pop_float(self, state: dict[str, Any], prefix: str) -> dict[str, Quantized]:
        matrices = {}
        for name in self._inference_weights:
            if (weight := state.pop(prefix + name, None)) is not None:
                if weight.shape != (shape := getattr(self, name).shape):
                    raise ValueError(
                        f"{prefix}{name} has shape {tuple(weight.shape)}, and the layer needs {tuple(shape)}."
                    )
                if not (codes := self._codes(name)[0]).is_meta:
                    weight = weight.to(codes.device)
                input_scale = None if codes.is_meta else self._buffers.get(name + INPUT_SCALE)
                matrices[name] = self._quantize(self._to_matrix(self, weight), input_scale)
        return matrices

    def extra_repr(self) -> str:
        default = dataclasses.asdict(Int8Config())
        recipe = [f"{k}={v!r}" for k, v in dataclasses.asdict(self.int8_config).items() if v != default[k]]
        parts = [super().extra_repr(), *recipe, "inference=True" if self._inference_weights else ""]
        return ", ".join(filter(None, parts))
