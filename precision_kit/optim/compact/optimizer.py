"""AdamW whose state takes three bytes a parameter."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from precision_kit._checks import check_number
from precision_kit._masters import optimizer_params
from precision_kit._tensors import HALF_DTYPES, is_capturing, is_dtensor, local_shard, to_device
from precision_kit._torch_private import not_compiled
from precision_kit.kernels import FLOAT_DTYPES, compact
from precision_kit.kernels.compact_codes import floor_for
from precision_kit.kernels.compact_rows import Batch, Row, Settings
from precision_kit.optim.compact import state as entries
from precision_kit.optim.compact.sharding import resharded, state_placements
from precision_kit.optim.compact.state import VERSION, VERSION_KEY

# What the groups of torch's AdamW have beside ours, at their defaults.
ADAMW_OPTIONS = {
    "amsgrad": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}


def _number(name: str, value: object, accepts: Callable[[float], bool], wanted: str) -> float:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return check_number(name, number, accepts, wanted)


def settings_of(group: Mapping[str, Any]) -> Settings:
    """A group's settings, checked. An `lr` on an accelerator is not read."""
    if group.get(VERSION_KEY, VERSION) != VERSION:
        raise ValueError(
            f"CompactAdamW's state has version {group[VERSION_KEY]!r}, and this release reads version "
            f"{VERSION}: upgrade precision_kit."
        )
    lr, betas, size = group["lr"], group["betas"], "a finite number of 0 or more"
    if not (isinstance(lr, Tensor) and lr.numel() == 1 and not lr.is_cpu):
        lr = _number("lr", lr, lambda value: 0 <= value < math.inf, size)
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise TypeError(f"betas must be two numbers, such as (0.9, 0.999), got {betas!r}.")
    beta1, beta2 = (
        _number(f"betas[{at}]", beta, lambda value: 0 <= value < 1, "at least 0 and less than 1")
        for at, beta in enumerate(betas)
    )
    eps = _number(
        "eps", group["eps"], lambda value: 1e-37 <= value < math.inf, "a finite number from 1e-37 up"
    )
    decay = _number("weight_decay", group["weight_decay"], lambda value: 0 <= value < math.inf, size)
    if group["maximize"] not in (True, False):
        raise TypeError(f"maximize must be True or False, got {group['maximize']!r}.")
    if group.get("amsgrad"):
        raise ValueError("CompactAdamW has no amsgrad: use torch.optim.AdamW for a group that sets it.")
    if decay and not group.get("decoupled_weight_decay", True):
        raise ValueError(
            f"This group adds its weight_decay of {decay} to the gradient, as Adam does, and CompactAdamW "
            "decays the weight as AdamW does. Set decoupled_weight_decay=True to accept that."
        )
    return Settings(lr, beta1, beta2, eps, decay, bool(group["maximize"]))


def _label(group: Mapping[str, Any], number: int, index: int) -> str:
    return group["param_names"][index] if "param_names" in group else f"param_groups[{number}][{index}]"


def _problem(param: Tensor, grad: Tensor, entry: entries.Entry) -> str | None:
    if param.dtype not in FLOAT_DTYPES or grad.dtype not in FLOAT_DTYPES:
        dtype = grad.dtype if param.dtype in FLOAT_DTYPES else param.dtype
        return (
            f"is {dtype}, and CompactAdamW takes bfloat16, float16 and float32. Cast it, or give it to AdamW"
        )
    if param.layout != torch.strided or grad.layout != torch.strided:
        return "has a sparse gradient. Build its layer with sparse=False, or give it to SparseAdam"
    if grad.shape != param.shape or grad.device != param.device:
        return (
            f"has shape {tuple(param.shape)} on {param.device}, and its gradient {tuple(grad.shape)} on "
            f"{grad.device}. Call zero_grad() after replacing a weight's data"
        )
    if not entries.is_backed(param):
        return "has no memory, or too little. If FSDP has freed it, build the optimizer after fully_shard()"
    if not entries.is_backed(grad, lazy_zeros=True):
        return "has a gradient whose memory was freed. Set its .grad to None to leave it out of the step"
    for name, value in entry.items():
        if isinstance(value, Tensor) and (value.is_meta > param.is_meta or not entries.is_backed(value)):
            return f"has a {name!r} with no memory in its state. Bring that back, or load a saved state"
    return None


class CompactAdamW(Optimizer):
    """AdamW that trains bf16 or fp16 weights in 7 bytes a parameter, with their gradients and its state.

    It keeps 8 more bits of each half weight, so that small updates add up as they do in an fp32 master, and
    each of Adam's moments in 8 bits. fp32 weights take 10 bytes. Vectors, tensors of under 4,096 elements and
    those with rows of under 64 keep their state in fp32.

    Args:
        params: The parameters, or groups of them, as for any torch optimizer.
        lr: The learning rate.
        betas: The decay rates of the means of the gradient and of its square.
        eps: What is added to the root of the second of those. It must be above 0.
        weight_decay: Each step shrinks the weights by this times `lr`.
        maximize: Go up the gradient.

    Raises:
        TypeError: If a setting is no number.
        ValueError: If a setting is out of range.

    Example:
        >>> model = nn.Linear(256, 64).bfloat16()
        >>> optimizer = pk.CompactAdamW(model.parameters(), lr=1e-5)
        >>> model(torch.ones(256, dtype=torch.bfloat16)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.master(model.weight).dtype
        torch.float32
    """

    # For the length of a step, `AmpOptimizer` sets what the gradients are divided by, and whether to skip.
    _divisor: Tensor | None = None
    _skipped: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        settings_of(defaults)
        super().__init__(params, {**defaults, VERSION_KEY: VERSION})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, once its settings have been checked.

        Args:
            param_group: The parameters under "params", and their settings, as for any torch optimizer.
        """
        if isinstance(param_group, dict):
            settings_of({**self.defaults, **param_group})
        super().add_param_group(param_group)

    @not_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. As in AdamW, an inf or NaN there makes its element NaN.

        Args:
            closure: A function that computes the loss and the gradients first.

        Returns:
            What `closure` returned, or None.

        Raises:
            ValueError: If a gradient is sparse, complex or float64, or a setting is out of range. Nothing
                has changed then.
            RuntimeError: If a CUDA graph is being captured.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update(list(self._checked()))
        return loss

    def _checked(self) -> Iterator[tuple[Settings, list[tuple[Tensor, bool]]]]:
        """For each group, its parameters that have gradients, and whether their state is ready."""
        for number, group in enumerate(self.param_groups):
            params, seen = [], set()
            for index, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                twice = "is listed twice. List each parameter once" if id(param) in seen else None
                entry = self.state.get(param, {})
                if problem := twice or _problem(param, param.grad, entry):
                    raise ValueError(f"The parameter {_label(group, number, index)} {problem}.")
                if not (ready := entries.is_ready(entry, param)) and entry:
                    entries.check_entry(entry, param.shape, _label(group, number, index))
                params.append((param, ready))
                seen.add(id(param))
            if params and is_capturing(params[0][0].device):
                raise RuntimeError(
                    "A CUDA graph cannot capture CompactAdamW's step: call it outside the graph."
                )
            yield settings_of(group), params

    def _update(self, groups: list[tuple[Settings, list[tuple[Tensor, bool]]]]) -> None:
        by_device: dict[torch.device, list[Batch]] = {}
        moved: list[tuple[Settings, Tensor]] = []  # Those whose state is sharded otherwise than they are.
        for settings, params in groups:
            rows: dict[torch.device, list[Row]] = {}
            for param, ready in params:
                if not ready:
                    floor = floor_for(settings.beta2, settings.eps)
                    self.state[param] = entries.fitted(self.state.get(param, {}), param, floor)
                placements = state_placements(param, "blocks" in self.state[param])
                if placements and placements != tuple(param.placements):  # type: ignore[attr-defined]
                    moved.append((settings, param))
                else:
                    rows.setdefault(param.device, []).append(self._row(param, param, placements))
            for device, members in rows.items():
                by_device.setdefault(device, []).append((settings, members))
        kernels = {device: compact.choose_kernel(device, batches) for device, batches in by_device.items()}
        torch.autograd.graph.increment_version([param for _, params in groups for param, _ in params])
        for device, batches in by_device.items():
            compact.update(kernels[device], batches, *self._scalars(device))
        for settings, param in moved:
            placements = state_placements(param, True)
            weight = resharded(param.detach(), placements)
            batches = [(settings, [self._row(param, weight, placements)])]
            compact.update(
                compact.choose_kernel(param.device, batches), batches, *self._scalars(param.device)
            )
            param.copy_(resharded(weight, state_placements(param, False)))

    def _scalars(self, device: torch.device) -> list[Tensor | None]:
        return [
            value if value is None else to_device(value, device) for value in (self._divisor, self._skipped)
        ]

    def _row(self, param: Tensor, weight: Tensor, placements: tuple[Any, ...] | None) -> Row:
        entry = self.state[param]
        coded = "blocks" in entry
        low = entry[entries.low_name(coded)] if param.dtype in HALF_DTYPES else weight
        first, second = map(entry.__getitem__, entries.CODED[:2] if coded else entries.PLAIN)
        row = Row(
            resharded(param.grad, placements), weight, low, first, second, entry.get("blocks"), entry["step"]
        )
        return Row._make(_local(tensor) for tensor in row) if is_dtensor(param) else row

    @not_compiled
    def master(self, param: Tensor) -> Tensor:
        """Work out a weight's value with its stored low bits, as a moving average of the weights needs it.

        Args:
            param: One of the optimizer's parameters. If it is sharded, every rank must make this call.

        Returns:
            A new fp32 tensor, which rounds to the weight.

        Raises:
            ValueError: If the optimizer does not have this parameter.
        """
        if not isinstance(param, Tensor):
            raise TypeError(f"master takes one parameter, got {type(param).__name__}: pass module.weight.")
        if not (entry := self.state.get(param, {})) and id(param) not in map(id, optimizer_params(self)):
            raise ValueError(
                f"This tensor of shape {tuple(param.shape)} is not among the optimizer's parameters: pass "
                "the Parameter itself, and not its .data or a state dict's entry."
            )
        return entries.master_of(entry, param)

    @not_compiled
    def adamw_state_dict(self) -> dict[str, Any]:
        """Decode the state into 12 bytes a parameter, for a run that goes on with `torch.optim.AdamW`.

        Returns:
            A state dict for an AdamW with the same groups. Masters, if it has any, get the low bits.
        """
        groups, state, masters = self.state_dict()["param_groups"], {}, {}
        keys = [key for group in groups for key in group["params"]]
        for at, (key, param) in enumerate(zip(keys, optimizer_params(self), strict=True)):
            if entry := self.state.get(param):
                state[key] = entries.as_adamw(entry, param)
                if param.dtype in HALF_DTYPES:
                    masters[at] = entries.master_of(entry, param)
        groups = [
            {**ADAMW_OPTIONS, **{k: v for k, v in group.items() if k != VERSION_KEY}} for group in groups
        ]
        amp = {"version": 1, "scaler": None, "master_weights": masters}
        return {"state": state, "param_groups": groups, "amp": amp}

    @not_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a saved state, or take over that of an AdamW. The weights may be loaded before or after.

        Args:
            state_dict: That of a `CompactAdamW` or of a `torch.optim.AdamW`, alone or in an `AmpOptimizer`.
                The masters of the latter give the weights their low bits.

        Raises:
            ValueError: If it was saved for other parameters, another optimizer or a newer release.
        """
        loaded: dict[Tensor, entries.Entry] = {}

        def set_aside(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, entries_by_param = self._converted(saved)
            loaded.update(entries_by_param)
            return {"state": {}, "param_groups": groups}

        # torch would cast the codes to the weight's dtype. So they pass it by, within the user's own hooks.
        with (
            self.register_load_state_dict_pre_hook(set_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _converted(
        self, saved: Mapping[str, Any]
    ) -> tuple[list[dict[str, Any]], dict[Tensor, entries.Entry]]:
        if not {"state", "param_groups"} <= saved.keys():
            raise ValueError(
                f"This is not an optimizer's state: its keys begin {list(saved)[:5]}. Pass what "
                "optimizer.state_dict() returned."
            )
        theirs, ours = (
            [len(g["params"]) for g in each] for each in (saved["param_groups"], self.param_groups)
        )
        if theirs != ours:
            raise ValueError(
                f"The state has groups of {theirs} parameters, and this optimizer of {ours}: build it as "
                "it was saved."
            )
        masters = (saved.get("amp") or {}).get("master_weights", {})
        groups, state, place = [], {}, 0
        for number, (group, live) in enumerate(zip(saved["param_groups"], self.param_groups, strict=True)):
            if lacking := sorted({"lr", "betas", "eps", "weight_decay"} - group.keys()):
                raise ValueError(
                    f"The state's groups lack {lacking}, so it is neither CompactAdamW's nor AdamW's. Load "
                    "it into the kind of optimizer that saved it."
                )
            group = {"maximize": False, VERSION_KEY: VERSION, **group}
            settings = settings_of(group)
            groups.append({key: value for key, value in group.items() if key not in ADAMW_OPTIONS})
            for index, (key, param) in enumerate(zip(group["params"], live["params"], strict=True)):
                entry, master, label = (
                    dict(saved["state"].get(key, {})),
                    masters.get(place),
                    _label(live, number, index),
                )
                place += 1
                if entry:
                    entries.check_entry(entry, param.shape, label)
                if master is not None:
                    if master.shape != param.shape:
                        raise ValueError(
                            f"The state's master of {label} has shape {tuple(master.shape)}, not "
                            f"{tuple(param.shape)}: build the model as it was saved."
                        )
                    entry["master"] = master
                if entry:
                    state[param] = entries.fitted(entry, param, floor_for(settings.beta2, settings.eps))
        return groups, state


def _local(tensor: Tensor | None) -> Tensor | None:
    """A shard as a plain tensor. One that a collective is still writing is waited for."""
    shard: Any = None if tensor is None else local_shard(tensor)
    return shard.wait() if hasattr(shard, "wait") else shard
