"""Telling whether a saved optimizer or scheduler is of the same class as the live one."""

from typing import Any

from precision_kit._files import FileError
from precision_kit._messages import format_names
from precision_kit.checkpoint.arguments import class_name

# How a step is computed belongs to the machine that resumes, not to the run.
IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
# What one release of an optimizer or scheduler has and another lacks, or what a scheduler adds to a group.
_INCIDENTAL = {
    *IMPLEMENTATION,
    *("amsgrad", "maximize", "decoupled_weight_decay", "param_names", "initial_lr", "max_lr", "min_lr"),
    *("base_momentum", "max_momentum", "verbose", "_get_lr_called_within_step", "_is_initial", "_last_lr"),
}
WEIGHTS_ONLY_HINT = "To load the weights alone, pass mode='eval' or leave out the {}."


def check_class(what: str, live: Any, saved_class: str | None, ours: Any, theirs: Any) -> None:
    """Raise a FileError if the saved optimizer or scheduler is of another class than `live`.

    If both classes are torch's, their names are compared. Otherwise they are taken to differ if each of
    `ours` and `theirs`, the live and the saved settings, has a key that the other lacks.
    """
    classes = {class_name(live), saved_class}
    if None not in classes and len(classes) == 2 and classes != {"Adam", "AdamW"}:
        raise FileError(
            f"its {what} is {saved_class}, not {class_name(live)}. {WEIGHTS_ONLY_HINT.format(what)}"
        )
    lacking, unknown = set(ours) - set(theirs) - _INCIDENTAL, set(theirs) - set(ours) - _INCIDENTAL
    if lacking and unknown and None in classes:
        raise FileError(
            f"its {what} is of another kind: it has {format_names(sorted(map(str, unknown)), 3)} where "
            f"this one has {format_names(sorted(map(str, lacking)), 3)}. {WEIGHTS_ONLY_HINT.format(what)}"
        )
