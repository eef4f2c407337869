"""Under torch.compile, layers that take one input share one quantizer, as q, k and v do.

torch merges equal ops only in a graph that has a backward pass. So `quantize` has a rule for the tracer that
records a graph: a call that repeats an earlier one returns that one's results, and leaves its own node dead.
Two inputs are equal if the graph makes them from one node, and never because their sample tensors are.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_mode

from precision_kit._torch_private import may_write

_COPIES = ("aten.clone.default", "aten._unsafe_view.default")  # What reshaping takes where no view will do.


class _Values:
    """What the nodes of one graph hold, as far as it has been recorded. It lives on that graph's tracer."""

    def __init__(self) -> None:
        self._seen: set[fx.Node] = set()
        self._names: dict[fx.Node, Hashable] = {}  # Each layer flattens its input with nodes of its own.
        self._results: dict[Hashable, Any] = {}

    def _name(self, argument: Any) -> Hashable:
        if isinstance(argument, list | tuple):
            return tuple(map(self._name, argument))
        return self._names.get(argument, argument) if isinstance(argument, fx.Node) else argument

    def _name_of_call(self, node: fx.Node) -> Hashable:
        place = str(node.meta.get("custom")), node.meta.get("ac_graph_id")  # Its stream, and its checkpoint.
        return node.target, self._name(node.args), self._name([*node.kwargs.items()]), place

    def first_results(self, graph: fx.Graph, op: Any, results: Any) -> Any:
        """The results of the first call that equals the call of `op` which has just given `results`."""
        new = [*itertools.takewhile(lambda node: node not in self._seen, reversed(graph.nodes))]
        self._seen.update(new)
        for node in reversed(new):
            if may_write(node.target):
                self._names.clear()
                self._results.clear()
            elif isinstance(size := node.meta.get("val"), torch.SymInt):
                self._names[node] = str(size)
            elif getattr(node.target, "is_view", False) or str(node.target) in _COPIES:
                self._names[node] = self._name_of_call(node)
        call = next((node for node in new if node.target is op), None)
        return results if call is None else self._results.setdefault(self._name_of_call(call), results)


def _trace_once(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    results = mode.__torch_dispatch__(op, types, args, kwargs)
    if results is NotImplemented:  # A tensor subclass goes first, and comes back with plain tensors.
        return results
    values = vars(mode.tracer).setdefault("precision_kit_values", _Values())
    return values.first_results(mode.tracer.graph, op, results)


def share_in_graphs(op: Any, library: torch.library.Library) -> None:
    """Have equal calls of `op`, whose results no one writes to, made once in each traced graph."""
    torch.library.register_torch_dispatch(op, ProxyTorchDispatchMode, _trace_once, lib=library)


def once_in_graph(make: Callable[[Any], torch.Tensor], argument: Hashable) -> torch.Tensor:
    """`make(argument)`, a constant, which is recorded only once in the graph that is being traced."""
    mode = get_proxy_mode()
    made = {} if mode is None else vars(mode.tracer).setdefault("precision_kit_constants", {})
    if (make, argument) not in made:
        made[make, argument] = make(argument)
    return made[make, argument]
