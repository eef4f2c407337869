"""What `initialize` does to a model: cast its weights, and cast round its forward pass."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit._tensors import HALF_DTYPES, widen
from precision_kit._torch_private import REPLICATE_METHOD, convert_tensors, is_batch_norm
from precision_kit._warnings import warn_caller
from precision_kit.amp.functions import autocast, casts_are_disabled
from precision_kit.amp.model_state import widen_state
from precision_kit.amp.no_sync import note_forward
from precision_kit.samples import apply_to_sample

# The names that position embeddings give to their frequencies. Tables of cosines and sines round harmlessly.
_FREQUENCIES = re.compile(r"(?!(.*_)?(cos|sin|cis)(_|$)).*(freq|timescale|div_term)")
_POSITION_LAYERS = re.compile("Rotary|Rope|RoPE|Sinusoid")


def _frequencies(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that seem to hold the frequencies of a position embedding, with their names.

    They are known by their own name or by their layer's class, since some are called `bands` or `theta`.
    """
    for path, layer in model.named_modules():
        frozen = [item for item in layer.named_parameters(path, recurse=False) if not item[1].requires_grad]
        is_positional = _POSITION_LAYERS.search(type(layer).__name__)
        for name, tensor in (*layer.named_buffers(path, recurse=False), *frozen):
            if _FREQUENCIES.match(name.rpartition(".")[2]) or (is_positional and tensor.dim() == 1):
                yield name, tensor


def _warn_of_rounded_frequencies(model: nn.Module, before: dict[str, Tensor], dtype: torch.dtype) -> None:
    """Warn if the cast changed a frequency. The error of an angle grows with the position."""
    names = [
        name
        for name, tensor in _frequencies(model)
        if name in before and not tensor.is_meta and not torch.equal(tensor.to(before[name]), before[name])
    ]
    if names:
        others = f" and {len(names) - 1} more like it" if len(names) > 1 else ""
        warn_caller(
            f"Casting the model to {dtype} rounds {names[0]}{others}. If it holds the frequencies of a "
            "rotary or sinusoidal embedding, the cosines of far positions can be off by up to 2. Keep an "
            "fp32 copy and assign it back after the cast, or use opt_level='O1'."
        )


def cast_weights(model: nn.Module, dtype: torch.dtype, keep_batch_norm: bool) -> None:
    """Cast the float parameters and buffers in place. Affine BatchNorm, if kept, is never rounded."""
    frequencies = {name: tensor.detach() for name, tensor in _frequencies(model) if dtype in HALF_DTYPES}
    layers = [m for m in model.modules() if keep_batch_norm and is_batch_norm(m) and m.affine]
    kept = [tensor for layer in layers for tensor in (*layer.parameters(False), *layer.buffers(False))]
    kept += [tensor.grad for tensor in kept if tensor.grad is not None]
    ids = set(map(id, kept))
    # In the way that `half()` does, which RNNs and int8 layers adapt to their needs.
    convert_tensors(
        model, lambda t: t.to(torch.float32 if id(t) in ids else dtype) if t.is_floating_point() else t
    )
    _warn_of_rounded_frequencies(model, frequencies, dtype)  # Afterwards, since some layers keep theirs.


def apply_to_batch_objects(fn: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `fn` applied to a script's own batch objects: those that have a method `to`."""
    if type(value) in (list, tuple):
        return type(value)([apply_to_batch_objects(fn, item) for item in value])
    if type(value) is dict:
        return {key: apply_to_batch_objects(fn, item) for key, item in value.items()}
    walked = isinstance(value, (Tensor, tuple, Mapping)) or hasattr(type(value), "__dataclass_fields__")
    if walked or isinstance(value, nn.Module) or not hasattr(type(value), "to"):
        return value
    return fn(value)


def cast_sample(sample: Any, dtype: torch.dtype) -> Any:
    """Return the sample with its float tensors and batch objects cast to `dtype`."""
    sample = apply_to_sample(lambda t: t.to(dtype) if t.is_floating_point() else t, sample)
    return apply_to_batch_objects(lambda batch: batch.to(dtype), sample)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """Switch oneDNN off for a block. Autocast gives its LSTM half inputs even where the CPU cannot run it."""
    backend: Any = torch.backends.mkldnn
    before, backend.enabled = backend.enabled, False
    try:
        yield
    finally:
        backend.enabled = before


def _device_type(model: nn.Module) -> str:
    """Return "cuda" or "cpu" for where the model is now. DataParallel's replicas list no parameters."""
    has_parameters = False
    for param in model.parameters():
        if param.is_cuda:
            return "cuda"
        has_parameters = True
    return "cuda" if not has_parameters and torch.cuda.is_available() else "cpu"


@dataclasses.dataclass(eq=False, repr=False)
class CastingForward:
    """Stands in for one model's `forward`. It is no closure, so a copy or a pickle runs its own weights.

    Attributes:
        replaced: The instance's earlier `forward`, or None for that of its class.
        outputs: The outputs' dtype. None only widens half precision to fp32.
    """

    model: nn.Module
    replaced: Callable[..., Any] | None
    inputs: torch.dtype | None
    autocast: torch.dtype | None
    outputs: torch.dtype | None
    has_lstm: bool

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this."""
        if self.replaced is not None:
            return self.replaced
        return functools.partial(type(self.model).forward, self.model)

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this."""
        return type(self.model).forward.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        note_forward()
        forward = self.__wrapped__
        if self.inputs is not None:
            args, kwargs = cast_sample((args, kwargs), self.inputs)
        if self.autocast is None or casts_are_disabled():
            output = forward(*args, **kwargs)
        else:
            device_type = _device_type(self.model)
            if self.has_lstm and device_type == "cpu":
                forward = _without_onednn()(forward)
            with autocast(device_type, self.autocast):
                output = forward(*args, **kwargs)
        return apply_to_sample(widen, output) if self.outputs is None else cast_sample(output, self.outputs)

    def replicate(self) -> nn.Module:
        """Make a replica for DataParallel with its own casts. A copy of ours would run the first weights."""
        replica = getattr(type(self.model), REPLICATE_METHOD)(self.model)
        dtype = None if casts_are_disabled() else self.autocast  # The replica runs in another thread.
        vars(replica)["forward"] = dataclasses.replace(self, model=replica, autocast=dtype)
        return replica


def is_initialized(model: nn.Module) -> bool:
    return isinstance(vars(model).get("forward"), CastingForward)


def add_casts(
    model: nn.Module, inputs: torch.dtype | None, autocast: torch.dtype | None, outputs: torch.dtype | None
) -> None:
    """Give the model these casts, in place of any from an earlier call."""
    forward: Any = model.forward
    scripted = isinstance(model, torch.jit.ScriptModule)  # It takes no hooks.
    if isinstance(forward, CastingForward):
        replaced, widens = forward.replaced, forward.inputs in HALF_DTYPES
    else:
        replaced, widens = forward if scripted or "forward" in vars(model) else None, False
    if inputs in HALF_DTYPES and not widens and not scripted:
        model.register_state_dict_post_hook(widen_state)
    has_lstm = any(isinstance(module, nn.LSTM) for module in model.modules())
    casting = vars(model)["forward"] = CastingForward(model, replaced, inputs, autocast, outputs, has_lstm)
    if replaced is None:
        vars(model)[REPLICATE_METHOD] = functools.partial(CastingForward.replicate, casting)
