"""How an int8 layer holds its weights: as Parameters while it trains, and as codes alone for inference."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_kit import kernels
from precision_kit._values import same_values
from precision_kit.clipping.experts import ExpertMark, expert_marks
from precision_kit.int8.config import Int8Config, checked_config
from precision_kit.int8.layers.codes import INPUT_SCALE, SUFFIXES, Quantized, config_of_codes, is_placeholder
from precision_kit.int8.layers.kind import LayerKind
from precision_kit.int8.layers.scope import is_plain
from precision_kit.int8.layers.weight_view import WeightView, read_only_error
from precision_kit.int8.ops import onnx
from precision_kit.kernels.arithmetic import group_of

before_inference: list[Callable[[], None]] = []  # Called whenever an inference layer is about to appear.


class InferenceWeight(NamedTuple):
    """What an inference layer remembers of a float weight, besides its codes (its int8 values)."""

    shape: tuple[int, ...]  # As the float class stores it.
    in_features: int
    requires_grad: bool
    marks: Mapping[str, object] = {}


def marks_on(weight: Tensor) -> dict[str, object]:
    """The plain attributes of a Parameter, by which we and other libraries mark experts, for example."""
    return {k: v for k, v in vars(weight).items() if isinstance(v, (ExpertMark, int, float, str))}


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate's hook puts back, before each call, the tensors that the module had at dispatch."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


class WeightStorage(LayerKind):
    """The weights of an `Int8Layer`. A change of their form either happens whole or not at all.

    Attributes:
        int8_config: The layer's recipe.
        int8_original_dtype: The dtype of the float weights that an inference layer has dropped.
    """

    int8_config: Int8Config
    int8_original_dtype: torch.dtype

    _layer_name = ""  # Its name in the model that was converted, for messages.
    _weight_names: tuple[str, ...] = ("weight",)
    _inference_weights: Mapping[str, InferenceWeight] = {}  # By name. Empty while the layer trains.

    @property
    def is_inference(self) -> bool:
        """Whether the layer holds codes in place of float weights."""
        return bool(self._inference_weights)

    @property
    def matrix_names(self) -> tuple[str, ...]:
        """The attributes whose products run in int8."""
        return self._weight_names

    def read_weight(self, name: str) -> Tensor:
        """A weight as the float class stores it. An inference layer's is read-only."""
        if not self._inference_weights:
            weight = self._parameters.get(name)
            return getattr(self, name) if weight is None else weight  # It may be pruned or parametrized.
        if torch.compiler.is_dynamo_compiling():  # The compiler drops this if only the dtype is read.
            return self._dequantize(name)
        shape, device = self._inference_weights[name].shape, self._codes(name)[0].device
        label = f"{self._layer_name}.{name}"
        return WeightView(lambda: self._dequantize(name), shape, self.int8_original_dtype, device, label)

    def float_matrix(self, name: str) -> Tensor:
        """A weight's float values as (rows, in). An inference layer dequantizes them."""
        return self.to_matrix(self, self._dequantize(name) if self.is_inference else self.read_weight(name))

    def _codes(self, name: str) -> tuple[Any, Any]:
        return self._buffers[name + "_int8"], self._buffers[name + "_scale"]

    def prepare_for_eval(self) -> None:
        """Drop the float weights and keep them only as int8, in place. The output stays exactly the same.

        Raises:
            ValueError: If a weight is sharded, parametrized or offloaded.
        """
        if not self.is_inference:
            self.check_quantizable("This layer")
            self.set_codes(self.quantized_matrices())

    def check_quantizable(self, subject: str) -> None:
        """Raise, naming the layer as `subject`, unless its weights can be replaced by codes."""
        for name in () if self.is_inference else self._weight_names:
            weight = self._parameters.get(name)
            if weight is None or not is_plain(weight):
                raise ValueError(
                    f"{subject} has a sharded or parametrized {name}, which cannot be stored as int8. "
                    "Load its full state dict into a plain copy of the model, and convert that."
                )
            if weight.is_meta and is_offloaded(self):
                raise ValueError(
                    f"{subject} is offloaded by accelerate, which would go on loading its float {name}. "
                    "Convert the model for inference first, and dispatch it afterwards."
                )
            if weight.dtype not in kernels.FLOAT_DTYPES:
                raise TypeError(f"{subject} is {weight.dtype}: cast it to float32, float16 or bfloat16.")

    def quantized_matrices(self, input_scales: Mapping[str, Tensor] | None = None) -> dict[str, Quantized]:
        """The codes that the forward pass uses, or would with these input scales. Nothing changes."""
        if not self.is_inference:
            scales = input_scales or {}
            return {n: self._quantize(self.read_weight(n), scales.get(n)) for n in self._weight_names}
        return {name: self._quantized(name) for name in self._weight_names}

    def _quantized(self, name: str) -> Quantized:
        rotate = self.int8_config.rotation(self._inference_weights[name].in_features)
        return Quantized(*self._codes(name), rotate, self._buffers.get(name + INPUT_SCALE))

    def _quantize(self, weight: Tensor, input_scale: Tensor | None) -> Quantized:
        per_tensor = self.int8_config.weight_scale == "tensor"
        with torch.inference_mode(False):  # Adapters may train through these codes later.
            matrix = self.to_matrix(self, weight.detach())
            rotate = self.int8_config.rotation(matrix.shape[1])
            matrix = matrix if input_scale is None else matrix / input_scale
            codes = kernels.quantize(matrix, rotate > 0, per_tensor, None, None, group_of(rotate))
        return Quantized(codes[0], codes[1], rotate, input_scale)

    def set_codes(self, matrices: Mapping[str, Quantized]) -> None:
        """Become an inference layer that holds these very tensors, one entry for each matrix."""
        entries = {key: t for name, matrix in matrices.items() for key, t in matrix.entries(name).items()}
        shapes = self.matrix_shapes(self)
        config = config_of_codes(self.int8_config, matrices, shapes)
        if not self.is_inference:
            for callback in before_inference:
                callback()
            weights = {n: self.read_weight(n) for n in self._weight_names}
            if mark := next(filter(None, expert_marks(list(weights.values()))), None):
                vars(self)["_buffers_expert_mark"] = mark
            self.int8_original_dtype = weights[self._weight_names[0]].dtype
            self._inference_weights = {
                name: InferenceWeight(tuple(w.shape), shapes[name][1], w.requires_grad, marks_on(w))
                for name, w in weights.items()
            }
        for name in matrices:
            self._parameters.pop(name, None)
            self._buffers.pop(name + INPUT_SCALE, None)
        vars(self)["int8_config"] = config
        self._buffers.update(entries)

    def _dequantize(self, name: str, matrix: Quantized | None = None, like: Tensor | None = None) -> Tensor:
        """A new float weight from the layer's codes, or from `matrix` for the Parameter `like`."""
        if matrix is None or like is None:
            shape, length = self._inference_weights[name][:2]
            matrix, dtype = self._quantized(name), self.int8_original_dtype
        else:
            shape, length, dtype = like.shape, self.matrix_shapes(self)[name][1], like.dtype
        codes, (rotate, input_scale) = matrix[:2], matrix[2:]
        wide = dtype if input_scale is None else torch.float32
        if onnx.is_exporting_to_onnx():
            values = onnx.dequantize(*codes, length, rotate, wide)
        else:
            values = kernels.dequantize(*codes, length, rotate > 0, wide, None, group_of(rotate))
        return self.from_matrix(values if input_scale is None else (values * input_scale).to(dtype), shape)

    def restore_float_weights(self) -> None:
        """Undo `prepare_for_eval`, as far as the codes allow."""
        stored = self._inference_weights
        with torch.inference_mode(False):
            weights = {
                name: nn.Parameter(self._dequantize(name), w.requires_grad) for name, w in stored.items()
            }
        for name, weight in weights.items():
            vars(weight).update(stored[name].marks)
            for suffix in ("", *SUFFIXES):
                self._buffers.pop(name + suffix, None)
        ordered = weights | self._parameters  # Optimizers know parameters by their order.
        self._parameters.clear()
        self._parameters.update(ordered)
        for name in ("_inference_weights", "int8_original_dtype", "_buffers_expert_mark"):
            vars(self).pop(name, None)

    def _refuse_write(self, name: str, value: object) -> None:
        """An inference weight takes back only what it gave, as `functional_call` and peft's copies do."""
        own, value = self.read_weight(name), getattr(value, "_plain", value)  # It may be an operand.
        if not (is_placeholder(value) or (isinstance(value, WeightView) and same_values(value, own))):
            raise read_only_error(f"{self._layer_name}.{name}")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        (self._refuse_write if name in self._inference_weights else super().register_parameter)(name, param)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "int8_config":
            value = self.fitted_config(self, checked_config(value))
            if self.is_inference and value.rotate != self.int8_config.rotate:
                raise ValueError(
                    f"This inference layer's codes were made with rotate={self.int8_config.rotate}: "
                    "call convert_to_float(model), and convert again with the new config."
                )
        (self._refuse_write if name in self._inference_weights else super().__setattr__)(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._inference_weights and name not in self._buffers:
            self._refuse_write(name, None)
        super().__delattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not self.is_inference:
            return super()._apply(fn, recurse)
        own = {id(self._buffers.get(name + suffix)) for name in self._weight_names for suffix in SUFFIXES}
        device = self._codes(self._weight_names[0])[0].device
        target = fn(torch.empty(0, dtype=self.int8_original_dtype, device=device))

        def keeping_dtype(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device) if id(tensor) in own and moved.dtype != tensor.dtype else moved

        markers = {name: self._buffers[name + "_rotation"] for name in self._weight_names}
        super()._apply(keeping_dtype, recurse)
        self.int8_original_dtype = target.dtype
        for name, marker in markers.items():
            if self._buffers[name + "_rotation"] is not marker:  # `to_empty` leaves garbage in a new one.
                self._buffers[name + "_rotation"] = self._quantized(name).marker()
        return self
