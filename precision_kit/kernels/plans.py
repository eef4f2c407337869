"""Launch plans, which make a warm eager call cheap for the host.

A computation is a function of the `Ops`, some tensors and some hashable options. It may look at the
shapes, strides, dtypes and devices of its tensors, and never at their values. Those facts and the
options are its signature. The first call with a signature goes through the registered ops, which validate
it. The second goes straight to the backend, which records its launches if it can. Later calls replay them.

A plan holds no tensor, so layers of one shape share it, and it cannot go stale when a weight changes.
"""

import collections
import contextlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from precision_kit._tensors import PLAIN_TYPES
from precision_kit._torch_private import ops_are_intercepted
from precision_kit.kernels.ops import RegisteredOps
from precision_kit.kernels.protocol import Backend, Tensors
from precision_kit.kernels.selection import backend_for, requested_backend

MAX_PLANS = 4096  # A few KB each. Each new number of tokens is a new signature, and the oldest makes room.


class _Plan(NamedTuple):
    backend: Backend
    recorded: bool = False
    replay: Callable[[list[int]], Tensors] | None = None


_plans: collections.OrderedDict[Hashable, _Plan] = collections.OrderedDict()


def forget_plans() -> None:
    """Drop every plan. The next calls validate and record again."""
    _plans.clear()


def run(computation: Callable[..., Tensors], tensors: Tensors, options: Hashable, backend: str | None) -> Any:
    """Return `computation(ops, *tensors, options)` on the named backend, or else on the one in force.

    No gradient may be wanted of the results. Each result is None or a tensor that an op made.
    """
    if is_dynamo_compiling() or ops_are_intercepted():
        return computation(RegisteredOps(backend), *tensors, options)

    # This runs in every call of every layer, so it enters no other Python function if it can help it.
    facts: list[Hashable] = [computation, options, backend or requested_backend()]
    addresses = []
    for tensor in tensors:
        if tensor is None:
            address = 0
            facts.append(None)
        elif (
            type(tensor) in PLAIN_TYPES
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_neg())  # A kernel would miss a negation that is put off.
            and (address := tensor.data_ptr()) != tensor.storage_offset() * tensor.itemsize  # `has_memory`.
        ):  # Triton compiles other code for addresses that 16 divides.
            facts += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15
        else:
            return computation(RegisteredOps(backend), *tensors, options)
        addresses.append(address)
    signature = tuple(facts)

    plan = _plans.get(signature)
    if plan is None:
        results = computation(RegisteredOps(backend), *tensors, options)
        _admit(signature, tensors, backend)
        return results
    if plan.replay is not None:
        return plan.replay(addresses)
    if plan.recorded:
        return computation(plan.backend, *tensors, options)
    recording = plan.backend.record(lambda ops: computation(ops, *tensors, options), tensors)
    if not recording.provisional:
        _store(signature, _Plan(plan.backend, True, recording.replay))
    return recording.results


def _admit(signature: Hashable, tensors: Tensors, backend: str | None) -> None:
    """Note that a signature is valid, unless the registered ops answer it without any backend."""
    given = [tensor for tensor in tensors if tensor is not None]
    if all(tensor.numel() and not tensor.is_meta for tensor in given):
        _store(signature, _Plan(backend_for(given[0].device, backend)))


def _store(signature: Hashable, plan: _Plan) -> None:
    _plans[signature] = plan
    if len(_plans) > MAX_PLANS:
        with contextlib.suppress(KeyError):  # Another thread has just emptied it.
            _plans.popitem(last=False)
