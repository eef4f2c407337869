"""Tuning at first use: which of a problem's kernels serves it, and which serves until that is known."""

import functools
import statistics
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from precision_kit._tensors import is_capturing
from precision_kit._warnings import FallbackWarning, warn_caller
from precision_kit.kernels import timing, tuning
from precision_kit.kernels.triton.launcher import CheckingLauncher, Launcher, launching_on

Product = Callable[..., Tensor]
"""Takes a `Launcher`, and then the arguments of an op."""

Shape = tuple[int, int, int]
"""The rows, the columns and the terms of a product."""

# Larger products are tuned at these sizes, which fill any GPU and bound the memory that tuning takes.
MAX_TUNED = 4096, 16384, 16384
# Until there is memory for that, the default tile is checked at these.
_MAX_CHECKED = 144, 272, 1024
_TIMINGS = 9


class Probe(NamedTuple):
    """Random arguments on which to time a kernel, and a check that raises a MismatchError if it is wrong."""

    arguments: tuple[Any, ...]
    check: Callable[[Callable[..., Tensor]], None]


class Problem(Hashable, Protocol):
    """The products that share one choice of kernel. Its `str` is its key on disk."""

    def candidates(self, auto: bool) -> dict[str, Product]:
        """The kernels by name, the default first. With `auto`, those of other libraries compete."""

    def probe(self, shape: Shape, device: torch.device) -> Probe:
        """The probe for a product of this shape."""


def _milliseconds(function: Callable[[], object]) -> float:
    """The GPU's own time for `function`, on the current device."""
    filler = timing.l2_filler(torch.device("cuda", torch.cuda.current_device()))
    function()  # Triton loads a kernel at its first launch.
    return statistics.median(timing.time_from_cold(function, filler)[0] for _ in range(_TIMINGS))


def _within(shape: Shape, limits: Shape) -> Shape:
    """`shape`, cut to `limits`. Triton compiles other code for columns that 16 divides, so that is kept."""
    m, n, k = map(min, shape, limits)
    return m, n - (n % 16 == 0 and shape[1] % 16 != 0), k


class Chooser:
    """Finds the kernel for each product."""

    def __init__(self, auto: bool) -> None:
        self._auto = auto
        self._tuned: dict[tuple[torch.device, Problem], Product | None] = {}
        self._untuned: dict[tuple[torch.device, Problem], Product | None] = {}
        self._retries = tuning.Retries()

    def product_for(
        self, launcher: Launcher, problem: Problem, shape: Shape, meanwhile: Product | None = None
    ) -> Product | None:
        """The kernel for a product. None if no kernel is right, which is an error unless `auto` is set.

        Until the problem is tuned, `launcher` is told so, and `meanwhile` or else the default kernel serves.
        """
        key = device, _ = launcher.device, problem
        if key not in self._tuned:
            if launcher.target.name is None:  # No GPU, so nothing to check or to time.
                return next(iter(problem.candidates(self._auto).values()))
            if not is_capturing(device):  # During a capture, nothing may wait for the GPU.
                self._retries.attempt(
                    key, "Tuning an int8 product", lambda: self._tune(launcher, problem, shape)
                )
        if key in self._tuned:
            product = self._tuned[key]
        else:
            launcher.provisional = True
            product = meanwhile or self._untuned_product(launcher, problem, shape)
        if product is None and not self._auto:
            raise RuntimeError(f"No Triton kernel passed its check for {problem}: use the 'auto' backend.")
        return product

    def _tune(self, launcher: Launcher, problem: Problem, shape: Shape) -> None:
        device, candidates = launcher.device, problem.candidates(self._auto)
        probe = problem.probe(_within(shape, MAX_TUNED), device)
        checking, plain = CheckingLauncher(device, launcher.target), Launcher(device, launcher.target)
        with launching_on(device):
            best = tuning.choose(
                str(problem),
                list(candidates),
                lambda name: probe.check(functools.partial(candidates[name], checking)),
                lambda name: _milliseconds(lambda: candidates[name](plain, *probe.arguments)),
            )
        self._tuned[device, problem] = candidates[best] if best else None

    def _untuned_product(self, launcher: Launcher, problem: Problem, shape: Shape) -> Product | None:
        """The stored choice, or else the default tile. It is checked at a small size as soon as it can be."""
        key = device, _ = launcher.device, problem
        if key in self._untuned:
            return self._untuned[key]
        candidates = problem.candidates(self._auto)
        product = candidates[tuning.stored_choice(str(problem), list(candidates)) or next(iter(candidates))]

        def check() -> None:
            run = functools.partial(product, CheckingLauncher(device, launcher.target))
            failure = tuning.verdict_of(
                lambda: problem.probe(_within(shape, _MAX_CHECKED), device).check(run)
            )
            self._untuned[key] = None if failure else product
            if failure:
                warn_caller(
                    f"An int8 kernel failed its check and is not used for {problem}. {failure}",
                    FallbackWarning,
                )

        if not is_capturing(device):
            self._retries.attempt((key, "untuned"), "Checking an int8 product", check)
        return self._untuned.get(key, product)
