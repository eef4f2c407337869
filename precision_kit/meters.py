"""Training-loop meters with the interface of torchvision's reference scripts, and a parameter count."""

import datetime
import logging
import math
import numbers
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from precision_kit._modules import check_module
from precision_kit.distributed import all_gather, is_main_process

__all__ = ["MetricLogger", "SmoothedValue", "count_parameters"]

T = TypeVar("T")

_logger = logging.getLogger(__name__)
_MAX_UNREAD = 4096  # Bounds the device memory of a meter that nobody reads.


class _Sums(NamedTuple):
    total: float = 0.0
    weight: float = 0
    nonfinite: int = 0


def _add(*sums: _Sums) -> _Sums:
    return _Sums(*map(sum, zip(*sums, strict=True)))  # type: ignore[arg-type]


class SmoothedValue:
    """Tracks a series of numbers: statistics of the latest few, and the weighted mean of them all.

    A tensor stays on its device until a statistic is read, so recording one does not make the host wait.
    Sums are kept in fp64. Values that are inf or NaN are counted in `nonfinite`, and are left out of every
    statistic but `value`. A statistic of no values is NaN.

    Args:
        window_size: How many of the latest values make up the *window*, which `median`, `avg` and `max` use.
        fmt: The format string for `str(meter)`, in which each statistic is a field. The default is
            "{median:.4f} ({global_avg:.4f})".

    Example:
        >>> loss = pk.SmoothedValue(window_size=2)
        >>> for value in (6.0, 2.0, torch.tensor(1.0)):
        ...     loss.update(value)
        >>> loss.avg, loss.global_avg
        (1.5, 3.0)
    """

    def __init__(self, window_size: int = 20, fmt: str | None = None) -> None:
        _check_positive("window_size", window_size)
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt
        self._window: deque[float] = deque(maxlen=int(window_size))
        self._unread: list[tuple[Any, Any]] = []
        # Kept apart so that a second synchronization does not count the first one's sums again.
        self._local, self._shared = _Sums(), _Sums()

    def update(self, value: float | Tensor, n: float | Tensor = 1) -> None:
        """Record a value.

        Args:
            value: A number, or a one-element tensor on any device.
            n: How many items `value` is the mean of, which is its weight in `global_avg`. It may be a
                one-element tensor too.

        Raises:
            ValueError: If a tensor has more than one element, or `n` is negative.
        """
        value, n = _scalar("value", value), _scalar("n", n)
        if not isinstance(n, Tensor) and not 0 <= n < math.inf:
            raise ValueError(f"n is {n}: pass the number of items that the value is the mean of, 0 or more.")
        self._unread.append((value, n))
        if len(self._unread) >= _MAX_UNREAD:
            self._read()

    def synchronize_between_processes(self) -> None:
        """Make `count`, `total`, `global_avg` and `nonfinite` cover all ranks. Every rank must call this.

        The window still holds only this rank's values.
        """
        self._share(all_gather(self._read()._local))

    def _share(self, ranks: Iterable[_Sums]) -> None:
        self._local, self._shared = _Sums(), _add(self._shared, *ranks)

    def _read(self) -> "SmoothedValue":
        if self._unread:
            flat = _to_numbers([item for pair in self._unread for item in pair])
            total, weight, nonfinite = self._local
            for value, n in zip(flat[::2], flat[1::2], strict=True):
                self._window.append(value)
                if math.isfinite(value) and math.isfinite(n):
                    total, weight = total + value * n, weight + n
                else:
                    nonfinite += 1
            self._local, self._unread = _Sums(total, weight, nonfinite), []
        return self

    def _sums(self) -> _Sums:
        return _add(self._read()._local, self._shared)

    def _of_window(self, statistic: Callable[[list[float]], float]) -> float:
        finite = [value for value in self.deque if math.isfinite(value)]
        return statistic(finite) if finite else math.nan

    @property
    def median(self) -> float:
        """The window's median: the lower of two middle values, as in `torch.median`."""
        return self._of_window(statistics.median_low)

    @property
    def avg(self) -> float:
        """The unweighted mean of the window."""
        return self._of_window(statistics.fmean)

    @property
    def max(self) -> float:
        """The largest value in the window."""
        return self._of_window(max)

    @property
    def value(self) -> float:
        """The latest value, even if it is inf or NaN."""
        return self.deque[-1] if self.deque else math.nan

    @property
    def global_avg(self) -> float:
        """The weighted mean of all values: `total / count`."""
        sums = self._sums()
        return sums.total / sums.weight if sums.weight else math.nan

    @property
    def total(self) -> float:
        """The sum of all values, each times its `n`."""
        return self._sums().total

    @property
    def count(self) -> float:
        """The sum of the `n` of all values."""
        return self._sums().weight

    @property
    def nonfinite(self) -> int:
        """How many values were inf or NaN."""
        return self._sums().nonfinite

    @property
    def deque(self) -> deque[float]:
        """The values in the window, oldest first."""
        return self._read()._window

    def __str__(self) -> str:
        fields = ("median", "avg", "global_avg", "max", "value", "count", "total", "nonfinite")
        text = self.fmt.format(**{field: getattr(self, field) for field in fields})
        return f"{text} [{self.nonfinite} non-finite]" if self.nonfinite else text


class MetricLogger:
    """Keeps a `SmoothedValue` for each metric, and logs the progress of a loop.

    Each meter is in the dict `meters`, and is also an attribute under its name.

    Args:
        delimiter: What separates the parts of a line.
        log: A function that is given each line, on every rank. By default only rank 0 logs. It uses the
            logger "precision_kit.meters", or standard output if logging is not set up to show the line.

    Example:
        >>> metrics = pk.MetricLogger(delimiter="  ", log=print)
        >>> for batch in metrics.log_every([4.0, 2.0], print_freq=10, header="Train"):
        ...     metrics.update(loss=batch)
        Train  [0/2]  eta: ...  loss: 4.0000 (4.0000)  time: ...
        Train Total time: ...
        >>> metrics.loss.global_avg
        3.0
    """

    def __init__(self, delimiter: str = "\t", *, log: Callable[[str], object] | None = None) -> None:
        if log is not None and not callable(log):
            raise TypeError(f"log must be a function of one string, such as logger.info, got {log!r}.")
        self.meters: defaultdict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self.delimiter = delimiter
        self._log = _log_by_default if log is None else log

    def update(self, /, **values: float | Tensor) -> None:
        """Record one value in each of the named meters. A new name makes a new meter.

        Args:
            **values: For each name, a number or a one-element tensor on any device.
        """
        for name, value in values.items():
            _check_scalar(name, value)
        for name, value in values.items():
            self.meters[name].update(value)

    def add_meter(self, name: str, meter: SmoothedValue) -> None:
        """Add a meter that has its own window or format. It replaces any meter of that name.

        Args:
            name: The name under which `update` finds it.
            meter: The meter.
        """
        if not isinstance(meter, SmoothedValue):
            raise TypeError(f"meter must be a SmoothedValue, got {meter!r}: record numbers with update().")
        self.meters[name] = meter

    def synchronize_between_processes(self) -> None:
        """Make each meter's totals cover all ranks, in one exchange.

        Every rank must call this, but the ranks need not hold the same meters.
        """
        ranks = all_gather({name: meter._read()._local for name, meter in self.meters.items()})
        for name in dict.fromkeys(name for rank in ranks for name in rank):
            self.meters[name]._share(rank[name] for rank in ranks if name in rank)

    def log_every(
        self, iterable: Iterable[T], print_freq: int, header: str | None = None, *, total: int | None = None
    ) -> Iterator[T]:
        """Wrap a loop so that it logs the meters, the time per step and the time left.

        Args:
            iterable: What to loop over, such as a data loader.
            print_freq: A line is logged after the first item, and then after every `print_freq` more.
            header: The text that starts each line.
            total: The number of items. By default it is `len(iterable)`. If neither is known, the lines
                leave out the time left.

        Returns:
            An iterator over the items of `iterable`.
        """
        _check_positive("print_freq", print_freq)
        if total is None and isinstance(iterable, Sized):
            try:
                total = len(iterable)
            except TypeError:  # A DataLoader over a stream has a __len__ that raises.
                total = None
        return self._log_every(iterable, print_freq, header or "", total)

    def _log_every(self, iterable: Iterable[T], every: int, header: str, total: int | None) -> Iterator[T]:
        step_time, data_time = SmoothedValue(), SmoothedValue()
        start = last = time.perf_counter()
        for index, item in enumerate(iterable):
            data_time.update(time.perf_counter() - last)
            yield item
            # Reading the meters waits for the device, and that wait belongs to this step's time.
            meters = str(self) if index % every == 0 else None
            now = time.perf_counter()
            step_time.update(now - last)
            if meters is not None:
                parts = [header, f"[{index}]"]
                if total is not None:
                    eta = (now - start) / (index + 1) * max(total - index - 1, 0)
                    parts = [header, f"[{index:{len(str(total))}}/{total}]", f"eta: {_clock(eta)}"]
                parts += [meters, f"time: {step_time.avg:.4f}", f"data: {data_time.avg:.4f}"]
                if torch.cuda.is_initialized():
                    parts.append(f"max mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}")
                self._log(self.delimiter.join(filter(None, parts)))
            last = time.perf_counter()
        self._log(f"{header} Total time: {_clock(time.perf_counter() - start)}".lstrip())

    def __getattr__(self, name: str) -> SmoothedValue:
        meters = vars(self).get("meters", {})  # Empty while unpickling.
        if name not in meters:
            raise AttributeError(
                f"MetricLogger has no meter or attribute {name!r}. Its meters: {list(meters)}."
            )
        return meters[name]

    def __str__(self) -> str:
        return self.delimiter.join(f"{name}: {meter}" for name, meter in self.meters.items())


def count_parameters(model: nn.Module, trainable_only: bool = False) -> int:
    """Count a model's weights. Tied weights count once.

    Args:
        model: The model. Weights that are stored as int8, or packed in 4 bits by bitsandbytes, count as the
            float weights that they replace.
        trainable_only: Count only the parameters that require a gradient.

    Returns:
        The number of weights.

    Example:
        >>> pk.count_parameters(nn.Linear(4, 2))
        10
    """
    check_module(model)
    sizes: dict[Tensor, int] = {
        # bitsandbytes packs two 4-bit weights into a byte, and keeps their true shape apart.
        p: math.prod((getattr(p, "quant_state", None) or p).shape)
        for p in model.parameters()
        if p.requires_grad or not trainable_only
    }
    for layer in () if trainable_only else model.modules():
        if hasattr(layer, "int8_original_dtype"):
            for name, codes in layer.named_buffers(recurse=False):
                if name.endswith("_int8"):  # The codes are padded, and their matrix has the true shape.
                    sizes[codes] = math.prod(getattr(layer, name.removesuffix("_int8")).shape)
    return sum(sizes.values())


def _check_positive(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, 1 or more, got {value!r}.")
    if int(value) < 1:
        raise ValueError(f"{name} must be 1 or more, got {value}.")


def _check_scalar(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            raise ValueError(
                f"{name} must be one real number, got a {value.dtype} tensor of shape {tuple(value.shape)}: "
                "reduce it first, with .mean() for instance."
            )
    elif not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number or a one-element tensor, got {value!r}.")


def _scalar(name: str, value: Any) -> Any:
    _check_scalar(name, value)
    if isinstance(value, Tensor):
        return value.detach().reshape(()).clone()  # The caller, or a CUDA graph, may overwrite its own.
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _to_numbers(items: list[Any]) -> list[Any]:
    """`items` with each tensor as a Python number, in one transfer per device and dtype."""
    groups = defaultdict(list)
    for index, item in enumerate(items):
        if isinstance(item, Tensor):
            groups[item.device, item.dtype].append(index)
    for indices in groups.values():
        for index, number in zip(indices, torch.stack([items[i] for i in indices]).tolist(), strict=True):
            items[index] = number
    return items


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def _log_by_default(line: str) -> None:
    if not is_main_process():
        return
    shown = _logger.isEnabledFor(logging.INFO)
    silenced = not shown and (_logger.level or logging.getLogger("precision_kit").level)
    if shown and _logger.hasHandlers():
        _logger.info(line)
    elif not silenced:
        logging.StreamHandler(sys.stdout).handle(logging.makeLogRecord({"msg": line}))
