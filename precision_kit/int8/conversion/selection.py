"""Which layers of a model convert: the user's `include` and `exclude`, then the safe defaults."""

import collections
import contextlib
import fnmatch
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from precision_kit._modules import suggest_names
from precision_kit._tensors import PLAIN_TYPES
from precision_kit._wrappers import plain_name
from precision_kit.int8.interop.diffusers_layers import is_comfy_layer
from precision_kit.int8.layers.base import Int8Layer
from precision_kit.int8.layers.registry import kind_of, why_not_convertible
from precision_kit.int8.layers.standard import StandardLayer
from precision_kit.int8.layers.weight_uses import bypassed_children, uses_of

Selector = str | Iterable[str] | Callable[[nn.Module, str], bool] | None
Names = Mapping[nn.Module, list[str]]

BYPASSED = "its parent uses its weight and never calls it"

_HEADS = ("lm_head", "head", "classifier", "score")
_GATES = ("gate", "gating", "shared_expert_gate", "wg", "w_gate")
_ROUTER_CLASS = re.compile(r"(Router|Gating|Top\w+Gate|MoEGate)$")


def identity(tensor: Tensor) -> Hashable:
    """A key that is equal for tensors that begin at one place in memory."""
    if type(tensor) in PLAIN_TYPES and not tensor.is_sparse and tensor.data_ptr():
        return tensor.device, tensor.data_ptr()
    return id(tensor)


def as_names(value: object, argument: str, alternative: str = "") -> list[str]:
    names: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} is {value!r}: pass a name or a list of names{alternative}.")
    return names


def select(
    names: Names, include: Selector, exclude: Selector, min_features: int, options: Mapping[str, bool]
) -> dict[nn.Module, str | None]:
    """Each layer that has an int8 form, with the reason to leave it as it is, or None to convert it.

    `options` has the keywords that switch kinds on. The float layers of a kind that is off are left out.
    """
    layers = {
        module: kind
        for module in names
        if (kind := kind_of(module))
        and (isinstance(module, Int8Layer) or kind.convert_option is None or options[kind.convert_option])
    }
    attention_of: dict[nn.Module, nn.Module] = {
        m.out_proj: m for m in layers if isinstance(m, nn.MultiheadAttention)
    }
    included, unread = _matching(include, "include", names, layers)
    excluded, unread_by_exclude = _matching(exclude, "exclude", names, layers)
    unread |= unread_by_exclude
    defaults = _default_reasons(names) if include is None else {}

    reasons: dict[nn.Module, str | None] = {}
    for layer, kind in layers.items():
        attention = attention_of.get(layer)
        if isinstance(layer, Int8Layer):
            reason: str | None = "already int8"
        elif layer in unread:
            reason = unread[layer]
        elif excluded & {layer, attention}:
            reason = "excluded"
        elif include is not None and not included & {layer, attention}:
            reason = "not included"
        elif is_comfy_layer(layer):  # It is quantized already.
            reason = None
        else:
            reason = why_not_convertible(layer, kind, kind.find_matrices(layer))
            own_forward = issubclass(kind, StandardLayer) and kind.keeps_forward(type(layer))
            if own_forward and kind.int8_uses and not kind.int8_uses & uses_of(layer, "weight"):
                reason = f"{type(layer).__name__} has its own forward"
            reason = reason or defaults.get(layer)
            if not reason and min(map(min, kind.matrix_shapes(layer).values())) < min_features:
                reason = f"narrower than min_features={min_features}"
        if not reason and not _is_called(layer, attention, reasons):
            reason = "its attention stays in float, and never calls it"
        reasons[layer] = reason
    return reasons


def _is_called(
    layer: nn.Module, attention: nn.Module | None, reasons: Mapping[nn.Module, str | None]
) -> bool:
    if attention is None:  # Only attention layers use this class, so one lies outside the model.
        return not isinstance(layer, NonDynamicallyQuantizableLinear)
    return isinstance(attention, Int8Layer) or reasons.get(attention, "") is None


def _matching(
    selector: Selector, argument: str, names: Names, candidates: Iterable[nn.Module]
) -> tuple[set[nn.Module], dict[nn.Module, str]]:
    """The layers that `selector` picks, and the reason for each that a function was not written for."""
    layers = {module: names[module] for module in candidates}
    if selector is None:
        return set(), {}
    if not callable(selector) or isinstance(selector, (type, nn.Module)):
        patterns = as_names(selector, argument, ", or a function of (module, name)")
        return _matching_patterns(patterns, argument, names, layers), {}
    matching, unread = set(), {}
    for layer, aliases in layers.items():
        try:
            if any(selector(layer, name) for name in aliases):
                matching.add(layer)
        except AttributeError as error:  # It reads `in_features`, say, which only nn.Linear has.
            if isinstance(layer, nn.Linear):
                raise
            unread[layer] = f"the {argument} function does not apply: {error}"
    return matching, unread


def _matching_patterns(patterns: list[str], argument: str, names: Names, layers: Names) -> set[nn.Module]:
    owners = collections.defaultdict(list)
    for module, aliases in names.items():
        for name in {*aliases, *map(plain_name, aliases)}:
            owners[name].append(module)
    matching: set[nn.Module] = set()
    for pattern in patterns:
        tried = (
            filter(re.compile(fnmatch.translate(pattern)).match, owners)
            if re.search(r"[*?[]", pattern)
            else [pattern]
        )
        modules = [module for name in tried for module in owners.get(name, ())]
        found = {module for module in modules if module in layers}
        matching |= found
        if found:
            continue
        if any(child in layers for module in modules for child in module.modules()):
            hint = f"It names a block: for the layers inside, use {pattern + '.*'!r}."
        elif modules and argument == "exclude":
            continue  # An embedding, say, which stays in float anyway.
        elif options := {kind.convert_option for module in modules if (kind := kind_of(module))}:
            hint = f"To convert what it names, pass {options.pop()}=True."
        else:
            hint = "Patterns match full names. " + suggest_names(pattern, itertools.chain(*layers.values()))
        raise ValueError(f"The {argument} pattern {pattern!r} matches no linear or attention layer. {hint}")
    return matching


def _default_reasons(names: Names) -> dict[nn.Module, str]:
    """The modules that are safer in float."""
    found: dict[nn.Module, list[str]] = collections.defaultdict(list)
    bypassed = ((layer, BYPASSED) for layer in layers_used_in_float(names))
    for module, reason in itertools.chain(_heads(names), _tied(names), _by_parent(names), bypassed):
        if reason not in found[module]:
            found[module].append(reason)
    by_file = dict.fromkeys(names, "in float in its file") if any(map(is_comfy_layer, names)) else {}
    return by_file | {module: ", ".join(reasons) for module, reasons in found.items()}


def layers_used_in_float(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The layers whose parent never calls them, and does with their weight what int8 cannot take over."""
    return {
        layer
        for child, uses in bypassed_children(m for m in modules if not isinstance(m, nn.MultiheadAttention))
        for layer in child.modules()  # A wrapper, such as peft's, hands out its inner layer's weight.
        if (kind := kind_of(layer)) and not kind.int8_uses & uses
    }


def _heads(names: Names) -> Iterator[tuple[nn.Module, str]]:
    for module, aliases in names.items():
        heads: list[object] = []
        # The two attributes mark a head inside one of peft's wrappers.
        if any(plain_name(name).rpartition(".")[2] in _HEADS for name in aliases) and (
            kind_of(module) or hasattr(module, "base_layer") or hasattr(module, "modules_to_save")
        ):
            heads.append(module)
        for getter in ("get_output_embeddings", "get_classifier"):
            with contextlib.suppress(AttributeError, NotImplementedError, TypeError):  # It has no such head.
                head = getattr(module, getter)()
                heads += head if isinstance(head, (tuple, list)) else [head]
        for head in heads:
            if isinstance(head, nn.Module):
                yield from ((layer, "output head") for layer in head.modules())


def _tied(names: Names) -> Iterator[tuple[nn.Module, str]]:
    owners: dict[Hashable, dict[nn.Module, str]] = collections.defaultdict(dict)
    for module, aliases in names.items():
        for name, parameter in module.named_parameters(aliases[0], recurse=False):
            if not nn.parameter.is_lazy(parameter) and parameter.dim() > 1:
                owners[identity(parameter)][module] = name
    for group in owners.values():
        for module in group if len(group) > 1 else ():
            yield module, f"tied to {next(name for other, name in group.items() if other is not module)}"


def is_router(module: nn.Module, name: str) -> bool:
    return name.endswith("router") or bool(_ROUTER_CLASS.search(type(module).__name__))


def _by_parent(names: Names) -> Iterator[tuple[nn.Module, str]]:
    for parent in names:
        for name, child in parent.named_children():
            if is_router(child, name) or (name in _GATES and _gates_experts(parent, child)):
                yield from ((layer, "MoE router") for layer in child.modules())
            elif name.startswith("lora_"):
                yield from ((layer, "LoRA adapter") for layer in child.modules())


def _gates_experts(parent: nn.Module, gate: nn.Module) -> bool:
    """Tells a router from the gate of a gated MLP, which has a twin and a layer that reads them both."""
    beside_experts = any("expert" in name for name in (*vars(parent), *dict(parent.named_children())))
    if not isinstance(gate, nn.Linear):
        return beside_experts
    shapes = [(m.in_features, m.out_features) for m in parent.children() if isinstance(m, nn.Linear)]
    if shapes.count((gate.in_features, gate.out_features)) > 1 and gate.out_features in dict(shapes):
        return False
    return beside_experts or gate.out_features < gate.in_features
