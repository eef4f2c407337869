"""What every int8 layer shares: its product, and what its weights' attributes give."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._tensors import is_dtensor
from precision_kit._torch_private import is_managed_by_fsdp
from precision_kit.int8.config import Int8Config
from precision_kit.int8.interop.peft import ParametersForPeft
from precision_kit.int8.layers.codes import INPUT_SCALE
from precision_kit.int8.layers.operand import lend, plain
from precision_kit.int8.layers.scope import scoped
from precision_kit.int8.layers.state_dict import StateDictLayer
from precision_kit.int8.layers.storage import InferenceWeight, before_inference
from precision_kit.int8.ops.linear import int8_linear


class Int8Layer(ParametersForPeft, StateDictLayer):
    """A mixin for a float module class, one or more of whose weights it multiplies in int8.

    To add a kind of layer, subclass this in a file of its own, decorate the class with `registry.register`,
    and override what does not fit of `LayerKind`. Its forward pass calls `multiply`.
    """

    # Without this, torch 2.9's strict export bypasses `__getattr__`, and runs a parent's product in float.
    torchdynamo_force_dynamic = True

    lends_weights = False  # Whether the layer lies in a module that may multiply by its weights.
    _lends_everywhere = False  # Whether it may, and that module is unknown and opens no scope.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls) and not getattr(cls.forward, "__module__", "").startswith(__package__):
            cls.forward, cls.lends_weights = scoped(cls.forward), True  # type: ignore[method-assign]

    def multiply(
        self, x: Tensor, name: str, bias: Tensor | None, rows: Any = None, values: Tensor | None = None
    ) -> Tensor:
        """`x` times the matrix `name`, or a slice of its `rows`, plus a bias for those rows.

        With `values`, which stand for those rows as a cast of them does, these are multiplied instead.
        """
        config = self.int8_config
        if self._inference_weights and values is None:
            buffers, length = self._buffers, self._inference_weights[name].in_features
            codes: Any = buffers[name + "_int8"]
            scale: Any = buffers[name + "_scale"]
            if rows is not None:
                codes, scale = codes[rows], scale[rows]
            return int8_linear(x, codes, bias, config, False, scale, length, buffers.get(name + INPUT_SCALE))
        weight: Any = self._parameters.get(name) if values is None else values
        if values is None:
            weight = self.to_matrix(
                self, weight if type(weight) is nn.Parameter else plain(self.read_weight(name))
            )
        if rows is not None and config.weight_scale == "tensor":  # The other rows bear on the scale.
            if values is not None:
                others = plain(self.float_matrix(name)).detach().to(values)
                weight = torch.cat([others[: rows.start], values, others[rows.stop :]])
            bias = None if bias is None else nn.functional.pad(bias, (rows.start, len(weight) - rows.stop))
            return Int8Layer.multiply(self, x, name, bias, None, weight)[..., rows].contiguous()
        weight = weight if rows is None or values is not None else weight[rows]
        if type(weight) is nn.Parameter or not is_dtensor(weight):
            return int8_linear(x, weight, bias, config, is_managed_by_fsdp(self))
        from precision_kit.int8.ops.tensor_parallel import sharded_linear  # DTensor takes long to import.

        linear = functools.partial(int8_linear, config=config, sharded=is_managed_by_fsdp(self))
        return sharded_linear(linear, x, weight, bias)

    def multiply_in_fp32(
        self, x: Tensor, name: str, bias: Tensor | None, rows: Any = None, values: Tensor | None = None
    ) -> Tensor:
        """What `multiply` approximates, for an fp32 input and bias."""
        weight = plain(self.float_matrix(name))[rows or slice(None)] if values is None else values
        return nn.functional.linear(x, weight.float(), bias)

    def __getattr__(self, name: str) -> Any:
        if name in self._weight_names and (self._inference_weights or self._parameters.get(name) is not None):
            weight = self.read_weight(name)
            return lend(self, name, weight, self._lends_everywhere) if self.lends_weights else weight
        return super().__getattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        own = vars(self)
        if "int8_config" not in own:  # The first pickles had other names, and no operands.
            own.update(int8_config=own.pop("config"), _weight_names=self.find_matrices(self))
            for name, (length, requires_grad) in own.pop("_frozen", {}).items():
                shape = (len(self._codes(name)[0]), length)[:: -1 if self.stores_transposed else 1]
                own.setdefault("_inference_weights", {})[name] = InferenceWeight(shape, length, requires_grad)
            own["lends_weights"] = self.lends_weights
        elif "lends_weights" not in own:  # In the next ones, no parent opens a scope.
            own.update(lends_weights=True, _lends_everywhere=self.is_inference)
        for callback in before_inference if self.is_inference else ():
            callback()

    def extra_repr(self) -> str:
        default = dataclasses.asdict(Int8Config())
        recipe = [f"{k}={v!r}" for k, v in dataclasses.asdict(self.int8_config).items() if v != default[k]]
        return ", ".join(filter(None, [super().extra_repr(), *recipe, "inference=True" * self.is_inference]))
