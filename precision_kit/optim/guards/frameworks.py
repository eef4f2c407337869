"""Names the plugin when a training framework steps an `AmpOptimizer` without it."""

import inspect
import traceback

from precision_kit._warnings import warn_caller

# By the modules that a step passes through. The Trainer comes first, because it steps through accelerate.
_PLUGINS = {
    ("transformers.trainer", "accelerate.optimizer"): "transformers.AmpTrainer in place of Trainer",
    ("accelerate.optimizer",): "accelerate.AmpAccelerator in place of Accelerator",
    ("lightning.pytorch.core.optimizer",): "lightning.AmpPrecision, as in Trainer(plugins=[AmpPrecision()])",
    ("pytorch_lightning.core.optimizer",): "lightning.AmpPrecision, with the package lightning.pytorch",
}


def plugin_advice() -> str:
    """A sentence to append to a message if a framework is calling without its plugin, and else nothing."""
    frames = traceback.walk_stack(inspect.currentframe())
    callers = {frame.f_globals.get("__name__") or "" for frame, _ in frames}
    if any(name.startswith("precision_kit.integrations.") for name in callers):
        return ""
    fixes = [fix for modules, fix in _PLUGINS.items() if callers.issuperset(modules)]
    return f" Use precision_kit.integrations.{fixes[0]}." if fixes else ""


def warn_if_bare() -> None:
    if advice := plugin_advice():
        warn_caller(
            "A training framework is stepping this AmpOptimizer, but does not know of its autocast, loss "
            f"scale, fp32 masters or skipped steps.{advice}"
        )
