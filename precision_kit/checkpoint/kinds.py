"""Telling whether a saved optimizer or scheduler is of the same kind as the live one."""

from typing import Any

from torch.optim import Optimizer

from precision_kit.checkpoint.errors import Refusal, some

# How a step is computed belongs to the machine that resumes, not to the run.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
# What one release of an optimizer or scheduler has and another lacks, or what a scheduler adds to a group.
_INCIDENTAL = {
    *IMPLEMENTATION,
    *("amsgrad", "maximize", "decoupled_weight_decay", "param_names", "initial_lr", "max_lr", "min_lr"),
    *("base_momentum", "max_momentum", "verbose", "_get_lr_called_within_step", "_is_initial", "_last_lr"),
}
WITHOUT = "To load the weights alone, pass mode='eval' or leave out the {}."


def class_name(value: Any) -> str | None:
    """The name of torch's own optimizer or scheduler class behind `value`, if it has one."""
    if isinstance(value, Optimizer):
        value = getattr(value, "optimizer", value)
    return type(value).__name__ if type(value).__module__.startswith("torch.optim") else None


def check_kind(what: str, live: Any, saved_class: str | None, ours: Any, theirs: Any) -> None:
    """Another class shows in its name if both are torch's, or else in settings that each alone has."""
    classes = {class_name(live), saved_class}
    if None not in classes and len(classes) == 2 and classes != {"Adam", "AdamW"}:
        raise Refusal(f"its {what} is {saved_class}, not {class_name(live)}. {WITHOUT.format(what)}")
    lacking, unknown = set(ours) - set(theirs) - _INCIDENTAL, set(theirs) - set(ours) - _INCIDENTAL
    if lacking and unknown and None in classes:
        raise Refusal(
            f"its {what} is of another kind: it has {some(sorted(map(str, unknown)), 3)} where this one has "
            f"{some(sorted(map(str, lacking)), 3)}. {WITHOUT.format(what)}"
        )
