"""A model's names without its wrappers, and the matching of saved keys to them."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from precision_kit._files import FileError
from precision_kit._modules import check_module
from precision_kit._torch_private import CHECKPOINTED_CHILD, COMPILED_CHILD, child_modules

_WRAPPER_CHILDREN = (COMPILED_CHILD, CHECKPOINTED_CHILD)


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, (DistributedDataParallel, nn.DataParallel)):
        return "module"
    return next((name for name in _WRAPPER_CHILDREN if name in child_modules(module)), None)


def _without(name: str, dropped: Collection[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in dropped)


def plain_name(name: str) -> str:
    """A module's or tensor's name without what `torch.compile` and checkpoint wrappers add to it."""
    return _without(name, _WRAPPER_CHILDREN)


def _loose(name: str) -> str:
    """Drop every "module" from a name too, since a file does not say which of them came from DDP."""
    return _without(name, ("module", *_WRAPPER_CHILDREN))


class ModelNames:
    """Translates between the names in a model and their clean forms, which checkpoints store.

    A *clean name* is what a tensor or a module would be called without DDP, `torch.compile` and the like.

    Attributes:
        model: The model without its outer wrappers.
        state: Its state dict.
        parameters: Its parameters under every clean name.
    """

    def __init__(self, model: nn.Module) -> None:
        check_module(model)
        if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
            raise FileError(
                "FullyShardedDataParallel flattens its parameters, so their state cannot be matched by name. "
                "Shard the model with torch.distributed.fsdp.fully_shard."
            )
        while child := _wrapped_child(model):
            model = model.get_submodule(child)
        self.model = model
        self.state = model.state_dict()  # First, because it makes FSDP2 put its sharded parameters back.
        self._clean_names: dict[str, str] = {}  # From the prefix of a module's keys to its clean name.
        self._visit(model, "", "")
        self.parameters: dict[str, Tensor] = {
            self.clean(name): param for name, param in model.named_parameters(remove_duplicate=False)
        }

    def _visit(self, module: nn.Module, actual: str, clean: str) -> None:
        self._clean_names[actual], wrapped = clean, _wrapped_child(module)
        for name, child in child_modules(module).items():
            if child is not None:
                # The activation-checkpoint wrapper takes its child's name out of the state dict itself.
                child_actual = actual if name == CHECKPOINTED_CHILD else _join(actual, name)
                self._visit(child, child_actual, clean if name == wrapped else _join(clean, name))

    def clean_module(self, name: str) -> str:
        """The clean name of the module that `named_modules` or the state dict calls `name`."""
        name = _without(name, (CHECKPOINTED_CHILD,))
        return self._clean_names.get(name, name)

    def clean(self, key: str) -> str:
        """The clean name of a tensor."""
        module, _, leaf = key.rpartition(".")
        return _join(self.clean_module(module), leaf)

    def match_modules(self, saved: Iterable[str]) -> dict[str, str]:
        """For the names of saved modules, those of the model's modules that they stand for."""
        exact = {clean: actual for actual, clean in self._clean_names.items()}
        loose = {_loose(actual): actual for actual in self._clean_names}
        found = {name: exact.get(name, loose.get(_loose(name))) for name in saved}
        return {name: actual for name, actual in found.items() if actual is not None}

    def match(self, saved: Iterable[str]) -> dict[str, str]:
        """For each saved key, the key to give the model: the same but for wrappers on either side."""
        saved = list(saved)
        exact = {self.clean(key): key for key in self.state}
        loose = {_loose(key): key for key in self.state}
        matched = {key: exact[key] for key in saved if key in exact}
        taken = set(matched.values())
        # A layer may load keys that it does not save, as an int8 layer does float weights.
        modules = self.match_modules({key.rpartition(".")[0] for key in saved if key not in exact})
        for key in saved:
            if key not in matched:
                module, _, leaf = key.rpartition(".")
                target = loose.get(_loose(key)) or _join(modules.get(module, module), leaf)
                matched[key] = key if target in taken else target
                taken.add(matched[key])
        return {key: matched[key] for key in saved}


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
