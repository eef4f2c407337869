"""Notices where `AmpOptimizer`'s backward passes begin and end, whoever starts them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from precision_kit._tensors import is_dtensor, local_shard, outside_autocast, to_device
from precision_kit._torch_private import after_all_backward_callbacks, inside_reentrant_backward, map_tensors
from precision_kit._warnings import warn_caller
from precision_kit.clipping.parameters import weight_of
from precision_kit.optim import marks
from precision_kit.optim.engine import StepEngine
from precision_kit.optim.gradients import UnscaleAtStep
from precision_kit.optim.masters import masters_among, optimizer_params
from precision_kit.optim.scaler import LossScaler

CREATE_GRAPH = (
    "create_graph=True cannot be used with loss scaling, because the second derivatives would stay scaled. "
    "Use dtype=torch.bfloat16 or loss_scale=1; for a gradient penalty, call torch.autograd.grad on the "
    "unscaled output."
)


def _if_alive(method: "weakref.WeakMethod[Callable[[], None]]", *_: object) -> None:
    if (bound := method()) is not None:
        bound()


def _watched_class(base: type[Tensor], on_read: Callable[[], None]) -> type[Tensor]:
    """A subclass that differs from `base` in nothing but calling `on_read` when `.grad` is read."""
    plain: Any = base.grad

    def read(master: Tensor) -> Any:
        on_read()
        return plain.__get__(master)

    def as_base(name: str) -> Callable[..., Any]:
        def method(master: Tensor, *args: Any) -> Any:
            master.__class__ = base
            return getattr(master, name)(*args)

        return method

    def dispatch(cls: type[Tensor], func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an operator on plain DTensors. torch 2.9 refuses a view whose class is not its base's."""
        with contextlib.ExitStack() as stack:

            def as_plain(master: Tensor) -> None:
                stack.callback(setattr, master, "__class__", cls)
                master.__class__ = base

            map_tensors(cls, as_plain, (args, kwargs))
            return func(*args, **(kwargs or {}))

    members: dict[str, Any] = {name: as_base(name) for name in ("__reduce_ex__", "__deepcopy__")}
    if base is not Tensor:
        members["__torch_dispatch__"] = classmethod(dispatch)
    grad = property(read, plain.__set__)
    functions = {"__torch_function__": torch.nn.Parameter.__torch_function__}  # Results stay plain.
    return type(base.__name__, (base,), {"__slots__": (), "grad": grad, **members, **functions})


class _ScaledLoss(torch.autograd.Function):
    """Multiplies a loss by the loss scale, and tells the optimizers when its backward pass begins.

    The backward pass uses the scale in force when it runs, since a step may have changed it meanwhile.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, passes: "BackwardPasses", others: Sequence["BackwardPasses"]
    ) -> Tensor:
        ctx.passes, ctx.others, ctx.loss = passes, others, _summed(loss)
        scale = passes.coming_scale(shared=bool(others))
        return loss.clone() if scale is None else loss * to_device(scale, loss.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        for passes in (ctx.passes, *ctx.others):
            passes.refuse_if_scaled_twice(passes.in_backward)
            passes.begin_inside_backward(ours=True, shared=bool(ctx.others))
            passes.gradients.losses.append(ctx.loss)
        scale = ctx.passes.gradients.scale
        return grad if scale is None else grad * to_device(scale, grad.device), None, None


def _summed(loss: Tensor) -> Tensor:
    return local_shard(loss.detach()).sum(dtype=torch.float64)


def _widened(loss: Tensor) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


class BackwardPasses:
    """Keeps `gradients` and the engine's fp32 sums up to date round each pass.

    Attributes:
        scaled_a_loss: Whether any pass has started from a loss that was given to this object.
        in_backward: Whether the method `backward` is running.
    """

    def __init__(self, engine: StepEngine, scaler: LossScaler | None, in_pipeline: bool) -> None:
        self._engine, self.scaler, self._in_pipeline = engine, scaler, in_pipeline
        self.gradients, self.scaled_a_loss = UnscaleAtStep(in_pipeline), False
        self.in_backward = False
        self._open: weakref.ref[Any] | None = None  # Alive while a pass that began in a hook runs.
        self._listeners: dict[Tensor, RemovableHandle] = {}
        self._watched: list[tuple[Tensor, type[Tensor]]] = []
        on_read = functools.partial(_if_alive, weakref.WeakMethod(self._on_master_read))
        self._watched_class = functools.cache(functools.partial(_watched_class, on_read=on_read))
        self._warned, self._can_listen = False, True
        self._scale_updates = 0  # The scaler's count when `gradients` took their scale from it.

    def params(self) -> list[Tensor]:
        """The engine's parameters, with their gradients free to read."""
        self.release_masters()
        return self._engine.params()

    def coming_scale(self, shared: bool) -> Tensor | None:
        """Return the scale that the next backward pass will use, or None without loss scaling.

        The passes of one step keep the first one's scale, unless the loss is `shared` with other optimizers.
        """
        if self.scaler is None or (self.gradients.has_run and not shared):
            return self.gradients.scale
        return self.scaler.scale_on(self._engine.params()[0].device)

    @contextlib.contextmanager
    def _pass(self, ours: bool, shared: bool = False) -> Iterator[None]:
        engine, gradients, params = self._engine, self.gradients, self.params()
        first = not gradients.has_run
        with contextlib.ExitStack() as stack:
            with outside_autocast():
                gradients.begin_backward(params, self.scaler, ours)
                if self.scaler is not None:
                    if first:
                        self._scale_updates = self.scaler._updates
                    elif shared and self._scale_updates != self.scaler._updates:
                        self._scale_updates = self.scaler._updates  # Another optimizer has stepped meanwhile.
                        engine.sums.multiply_(gradients.rescale(params, self.scaler))
                    stack.enter_context(marks.marking_others(engine.optimizer, engine.model, params))
                stack.enter_context(engine.backward_pass(params, first))
            if ours and not self.scaled_a_loss:
                self.scaled_a_loss = True
                self.listen(params)
            yield
        gradients.mark(params)
        self.watch_masters(params)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with outside_autocast(), self._pass(ours=True):
            self.gradients.losses.append(_summed(loss))
            if (scale := self.gradients.scale) is not None:
                loss = _widened(loss) * to_device(scale, loss.device)
            self.in_backward = True
            try:
                loss.backward(**kwargs)
            finally:
                self.in_backward = False

    def refuse_if_scaled_twice(self, twice: bool) -> None:
        if twice and self.scaler is not None:
            raise ValueError(
                "This loss has already been through optimizer.scale(), and would be scaled twice. Write "
                "optimizer.backward(loss) or optimizer.scale(loss).backward(), not both."
            )

    def scale(self, loss: Tensor, others: Sequence["BackwardPasses"]) -> Tensor:
        self.refuse_if_scaled_twice(getattr(loss.grad_fn, "passes", None) is self)
        return _ScaledLoss.apply(loss if self.scaler is None else _widened(loss), self, others)

    def begin_inside_backward(self, ours: bool = False, shared: bool = False) -> None:
        """From a hook: begin a pass, unless one is open, and have it end with autograd's."""
        if self.in_backward or (self._open is not None and self._open() is not None):
            return
        if not ours and inside_reentrant_backward():
            # This pass is part of another, whose start and end cannot be seen, and DDP may be mid-reduction.
            self._can_listen = False
        if not ours and not self._can_listen:
            return
        context = self._pass(ours, shared)

        def end() -> None:
            self._open = None
            with outside_autocast():
                context.__exit__(None, None, None)
            self._refuse_second_derivatives()

        context.__enter__()
        self._open = weakref.ref(end)  # If the pass raises, autograd drops `end`, and with it the context.
        after_all_backward_callbacks(end)

    def _refuse_second_derivatives(self) -> None:
        grads = (
            marks.weight_gradients(optimizer_params(self._engine.optimizer))
            if self.scaler is not None
            else ()
        )
        if any(grad.requires_grad for grad in grads):
            raise ValueError(CREATE_GRAPH)

    def listen(self, params: Sequence[Tensor]) -> None:
        """Hook the weights to notice backward passes that do not start from `scale(loss)`, if any may come.

        A pipeline stage may never see the loss. Without a scaler, a plain `loss.backward()` is allowed, and
        its micro-batches must sum in fp32 too.
        """
        plain = self.scaler is None and not self.scaled_a_loss and masters_among(params)
        weights = map(weight_of, params) if self._can_listen and (self._in_pipeline or plain) else ()
        wanted = dict.fromkeys(weight for weight in weights if weight.requires_grad)
        for weight in self._listeners.keys() - wanted.keys():
            self._listeners.pop(weight).remove()
        for weight in wanted.keys() - self._listeners.keys():
            hook = functools.partial(_if_alive, weakref.WeakMethod(self.begin_inside_backward))
            self._listeners[weight] = weight.register_hook(hook)

    def watch_masters(self, params: Sequence[Tensor]) -> None:
        """Until `release_masters`, notice code that looks for gradients on masters that have none yet."""
        if not self.gradients.unscaled:
            for master in masters_among(params):
                if type(master) is Tensor or is_dtensor(master):
                    self._watched.append((master, type(master)))
                    master.__class__ = self._watched_class(type(master))

    def release_masters(self) -> None:
        while self._watched:
            master, base = self._watched.pop()
            master.__class__ = base

    def _on_master_read(self) -> None:
        params = self.params()
        if self.gradients.scale is None:
            self.unscale(params)
        elif not self._warned and marks.weight_gradients(masters_among(params)):
            self._warned = True
            warn_caller(
                "The .grad of an fp32 master in optimizer.param_groups was read, but it is None: the "
                "gradients are still on the model, multiplied by the loss scale. Call optimizer.unscale_() "
                "first, or clip with max_grad_norm= or optimizer.clip_grad_norm_()."
            )

    def unscale(self, params: Sequence[Tensor]) -> None:
        self.gradients.check(params, self.scaler)
        self.gradients.unscale(params)

    def __del__(self) -> None:
        self.release_masters()
        for handle in self._listeners.values():
            handle.remove()
