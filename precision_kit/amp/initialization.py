"""`amp.initialize`."""

import itertools
import logging
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from precision_kit._checks import check_number
from precision_kit._modules import check_module
from precision_kit._tensors import HALF_DTYPES
from precision_kit._warnings import warn_caller
from precision_kit.amp.functions import apply_registrations
from precision_kit.amp.larc import without_larc
from precision_kit.amp.model import add_casts, cast_weights, is_initialized
from precision_kit.amp.optimizer import ApexOptimizerState, check_optimizer
from precision_kit.amp.options import Options, UsageError, choose_options, parse_dtype, parse_flag
from precision_kit.amp.scalers import Scaler, dynamic_loss_scaler
from precision_kit.amp.state import Call, _amp_state
from precision_kit.optim.masters.temporary import needs_fp32_state

logger = logging.getLogger("precision_kit.amp")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_model(model: Any, dtype: torch.dtype | None) -> None:
    check_module(model, "models")
    if isinstance(model, DistributedDataParallel | DataParallel):
        raise UsageError(
            f"The model is already inside {type(model).__name__}: call amp.initialize on the bare model, "
            "and wrap it afterwards."
        )
    if _amp_state.allow_incoming_model_not_fp32 or (dtype is not None and is_initialized(model)):
        return
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if tensor.dtype in HALF_DTYPES:
            message = (
                f"{name} is already {tensor.dtype}. Pass amp.initialize an fp32 model, without calling "
                "half(): it does the casting that opt_level asks for."
            )
            if not _amp_state.hard_override:
                raise UsageError(message)
            warn_caller(message)
            return


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | str | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set models and optimizers up for mixed precision, in place. Wrap a model in DDP afterwards.

    A later call replaces the options of the whole process. Each optimizer keeps the loss scales of its own
    call, and `state_dict` has those of the last call that had an optimizer.

    Args:
        models: An fp32 module, or a list of them.
        optimizers: An optimizer, a list of them, or None for inference. Each may be inside a `LARC`.
        enabled: If False, nothing is changed, and `scale_loss` yields the loss itself.
        opt_level: "O0" trains in fp32. "O1" keeps fp32 weights and runs the model under autocast. "O2" casts
            the weights to fp16, and has the optimizers update fp32 copies of them, called *masters*. "O3" is
            fp16 throughout. Each of the next five arguments overrides the level's choice, unless it is None.
        cast_model_type: The dtype of the weights and inputs. At O1, bfloat16 sets autocast's dtype instead.
        patch_torch_functions: Whether O1 uses autocast. torch itself is never patched.
        keep_batchnorm_fp32: Leave BatchNorm layers in fp32.
        master_weights: Give fp16 and bf16 weights fp32 masters.
        loss_scale: "dynamic", or a number for a static scale.
        cast_model_outputs: The dtype of the models' outputs, in place of fp32.
        num_losses: How many independent loss scales `scale_loss` can choose from with `loss_id`.
        verbosity: 0 logs nothing. Otherwise each skipped step is logged as a warning.
        min_loss_scale: The lowest that a dynamic scale may become. By default it is 2**-14.
        max_loss_scale: The highest that it may become.

    Returns:
        `models, optimizers` as they were given, or `models` alone if there are no optimizers.

    Raises:
        RuntimeError: If the options conflict, a model is not fp32 or is already inside DDP, or an optimizer
            already handles mixed precision. The error is a `ValueError` too.

    Example:
        >>> from precision_kit import amp
        >>> model = nn.Linear(4, 1)
        >>> model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O2")
        >>> with amp.scale_loss(model(torch.ones(4)) / 8, optimizer) as scaled_loss:
        ...     scaled_loss.backward()
        >>> model.weight.dtype, next(amp.master_params(optimizer)).grad
        (torch.float16, tensor([[0.1250, 0.1250, 0.1250, 0.1250]]))
        >>> optimizer.step()
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled or not parse_flag("enabled", enabled):
        _amp_state.opt_properties = Options(enabled=False)
        return result

    overrides = {
        "cast_model_type": cast_model_type,
        "patch_torch_functions": patch_torch_functions,
        "keep_batchnorm_fp32": keep_batchnorm_fp32,
        "master_weights": master_weights,
        "loss_scale": loss_scale,
    }
    options = choose_options(opt_level, overrides, _amp_state.hard_override)
    dtype, use_masters = options.weight_dtype, bool(options.master_weights)
    outputs = parse_dtype("cast_model_outputs", cast_model_outputs) or (dtype and torch.float32)
    check_number("num_losses", num_losses, lambda x: x >= 1 and x % 1 == 0, "a whole number of at least 1")
    verbosity, scale = int(verbosity), options.loss_scale
    scalers = [
        Scaler(
            dynamic_loss_scaler(2.0**16, min_loss_scale, max_loss_scale) if isinstance(scale, str) else scale
        )
        for _ in range(int(num_losses))
    ]
    models, optimizers = _listed(models), [] if optimizers is None else _listed(optimizers)
    optimizers = [without_larc(optimizer) for optimizer in optimizers]
    for model in models:
        _check_model(model, dtype)
    for optimizer in optimizers:
        check_optimizer(optimizer, use_masters and dtype in HALF_DTYPES)

    _amp_state.opt_properties, _amp_state.verbosity = options, verbosity
    if optimizers or not _amp_state.scalers_are_used:
        _amp_state.loss_scalers, _amp_state.scalers_are_used = scalers, bool(optimizers)
    for model in models:
        if dtype is not None:
            cast_weights(model, dtype, bool(options.keep_batchnorm_fp32))
        add_casts(model, dtype, options.autocast_dtype, outputs)
    whole = models[0] if len(models) == 1 else nn.ModuleList(models)
    for optimizer in dict.fromkeys(optimizers):
        if (
            dtype not in (None, torch.float32)
            and not use_masters
            and optimizer.state
            and not needs_fp32_state(optimizer)
        ):
            optimizer.load_state_dict(optimizer.state_dict())  # This casts the state to the weights' dtype.
        ApexOptimizerState(optimizer, Call(scalers), whole, use_masters)
    apply_registrations()
    if _amp_state.verbosity > 0:
        logger.info("amp runs with %s", options)
    return result
