"""The private names that pickles of release 0.1 hold, and what has become of each.

Only a pickled `FP16_Optimizer` or loss scaler holds any of these.
"""

from precision_kit.amp import gradients, optimizer, scalers, weights

vars(gradients)["Accumulation"] = gradients.UnscalePerBlock
vars(optimizer)["Stash"] = optimizer.ApexOptimizerState
vars(weights)["MasterRecord"] = weights.MasterEditTracker
scalers.Scaler.rule = scalers.Scaler.native  # type: ignore[attr-defined, misc]
