"""What a suite describes: cases, each with contenders that do the same work."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

Timing = Literal["kernel", "call", "host"]
"""What counts on a GPU: its own time from a cold L2 cache; calls made back to back; or, for "call",
the longer of the two, which is what a layer costs in a model whose launches run ahead of the GPU."""


class Trial(NamedTuple):
    """A contender that is ready to run."""

    run: Callable[[], Any]
    check: Callable[[Any], Any]  # Takes what `run` returned. Returns its error, or raises.
    prepare: Callable[[], object] | None = None  # Comes before every `run`, and is not timed.
    size_bytes: int | None = None  # Of its weights.


@dataclasses.dataclass(frozen=True)
class Contender:
    """One way to do a case's work. A case's first contender is the baseline of its ratios."""

    name: str
    build: Callable[[], Trial]
    library: str = "precision_kit"
    compiled: bool = False
    needs: str | None = None  # An earlier contender. Where that cannot run, this one is not tried.
    moved_bytes: int | None = None  # If given, ratios compare bandwidths instead of times.


class Target(NamedTuple):
    """`contender` should be at least `ratio` times as fast as `against`, on a "CPU" or an "H100"."""

    contender: str
    against: str
    ratio: float
    hardware: str


@dataclasses.dataclass(frozen=True)
class Case:
    """One piece of work at one size. Nothing is allocated until `contenders` is called."""

    label: str
    contenders: Callable[[], list[Contender]]
    timing: Timing
    targets: tuple[Target, ...] = ()
    grad: bool = False
    peak_memory: bool = False


class Setting(NamedTuple):
    """The device, and the float dtype that int8 competes with there."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def on(cls, device: torch.device) -> "Setting":
        if device.type != "cuda":  # Most CPUs only emulate half precision, which would flatter int8.
            return cls(device, torch.float32)
        native_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        return cls(device, torch.bfloat16 if native_bf16 else torch.float16)

    @property
    def baseline(self) -> str:
        return {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}[self.dtype]

    def randn(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)
