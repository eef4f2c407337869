"""What an int8 layer puts into a state dict, and what it takes from one."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from precision_kit._torch_private import ASSIGN_FLAG
from precision_kit.int8.layers.codes import (
    INPUT_SCALE,
    Quantized,
    config_of_codes,
    is_placeholder,
    placeholder,
    pop_layer,
)
from precision_kit.int8.layers.storage import WeightStorage


@contextlib.contextmanager
def dequantizing_loads(model: nn.Module) -> Iterator[None]:
    """In this block, codes that are loaded into a layer whose weights train go into its Parameters."""
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, StateDictLayer) and not layer.is_inference:
                layer._stays_in_training = any(layer.read_weight(n).requires_grad for n in layer.matrix_names)
                stack.callback(vars(layer).pop, "_stays_in_training", None)
        yield


class StateDictLayer(WeightStorage):
    """Saves codes beside a placeholder, and loads float weights or codes into either form of layer."""

    _stays_in_training = False

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._inference_weights:
            destination[prefix + name] = placeholder(self.int8_original_dtype, self._codes(name)[0].device)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        # `state_dict` is torch's own copy. Whatever form the matrices have in it, give them ours.
        shapes, stored = self.matrix_shapes(self), state_dict.get(prefix + self._weight_names[0])
        try:
            matrices = pop_layer(state_dict, prefix, shapes, self.takes_convrot)
            if matrices:
                self.check_quantizable(f"The layer {prefix[:-1]!r}")
            elif self.is_inference:
                matrices = self._pop_float(state_dict, prefix)
        except (TypeError, ValueError) as error:
            args[-1].append(str(error))  # The list of torch's error messages.
            return
        if self._stays_in_training:
            state_dict |= {
                prefix + n: self._dequantize(n, m, self.read_weight(n)) for n, m in matrices.items()
            }
        elif matrices:
            device = self.read_weight(self._weight_names[0]).device
            if not self.is_inference:
                self.set_codes({name: matrix.copy_to(device) for name, matrix in matrices.items()})
            vars(self)["int8_config"] = config_of_codes(self.int8_config, matrices, shapes)
            for name, matrix in matrices.items():
                state_dict |= matrix.entries(prefix + name)
                if matrix.input_scale is None:  # Only calibrated layers have one.
                    self._buffers.pop(name + INPUT_SCALE, None)
                elif name + INPUT_SCALE not in self._buffers:
                    self._buffers[name + INPUT_SCALE] = matrix.copy_to(device).input_scale
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        if self.is_inference and local_metadata.get(ASSIGN_FLAG):
            # A float weight or its placeholder says the dtype. Other libraries' codes have only their bias.
            for tensor in (*self.parameters(recurse=False), stored):
                if isinstance(tensor, Tensor) and tensor.is_floating_point():
                    self.int8_original_dtype = tensor.dtype

    def _pop_float(self, state: dict[str, Any], prefix: str) -> dict[str, Quantized]:
        matrices = {}
        for name, (shape, *_) in self._inference_weights.items():
            if (weight := state.pop(prefix + name, None)) is None or is_placeholder(weight):
                continue
            if weight.shape != shape:
                raise ValueError(
                    f"{prefix}{name} has shape {tuple(weight.shape)}, and the layer needs {shape}."
                )
            if (codes := self._codes(name)[0]).is_meta:
                matrices[name] = self._quantize(weight, None)
            else:
                matrices[name] = self._quantize(
                    weight.to(codes.device), self._buffers.get(name + INPUT_SCALE)
                )
        return matrices
