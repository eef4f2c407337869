"""The names under which a checkpoint knows the parameters of a run's optimizers.

A parameter of the model has its clean name, and one of a module in `stateful` has that behind a prefix, as in
`stateful['head'].weight`. Any other lies *outside*: it has no name, and is stored with its optimizer.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from precision_kit._files import FileError
from precision_kit._masters import optimizer_params, weight_of
from precision_kit.checkpoint.arguments import class_name

# The key that is added to the state of an optimizer in `stateful`, for the result of `describe_optimizer`.
DESCRIPTION_KEY = "precision_kit_parameters"


def module_prefix(name: str) -> str:
    return f"stateful[{name!r}]."


def prefix_of(name: str) -> str:
    """The prefix in a parameter's name, which is empty for the model's."""
    return name[: name.find("].") + 2] if name.startswith("stateful[") else ""


def parameter_names(parameters: Mapping[str, Tensor], optimizer: Any) -> list[str | None]:
    """The first name in `parameters` of each of the optimizer's, or None for one that lies outside."""
    known = {id(param): name for name, param in reversed(list(parameters.items()))}
    return [known.get(id(weight_of(param))) for param in optimizer_params(optimizer)]


def check_trains_the_run(parameters: Mapping[str, Tensor], optimizer: Any) -> None:
    if (found := parameter_names(parameters, optimizer)) and not any(found):
        raise FileError(
            "none of the optimizer's parameters belongs to the model. Pass the model that it trains, and "
            "build the optimizer after sharding or copying the model."
        )


def describe_optimizer(parameters: Mapping[str, Tensor], optimizer: Any) -> dict[str, Any]:
    """What is stored beside an optimizer's state. `optimizer` may be None."""
    if optimizer is None:
        return dict.fromkeys(("optimizer_class", "parameter_names", "parameter_dtypes")) | {"outside": {}}
    params, listed = optimizer_params(optimizer), parameter_names(parameters, optimizer)
    return {
        "optimizer_class": class_name(optimizer),
        "parameter_names": listed,
        "parameter_dtypes": [param.dtype for param in params],
        "outside": {at: weight_of(params[at]) for at, name in enumerate(listed) if name is None},
    }


def is_described(state: object) -> bool:
    """Whether this is an optimizer's state that names its parameters."""
    return isinstance(state, Mapping) and DESCRIPTION_KEY in state
