"""`AmpOptimizer` in transformers' `Trainer`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.training_args import OptimizerNames

from precision_kit.integrations._optimizers import refuse_engine
from precision_kit.integrations.accelerate import AmpAccelerator, _check_engines, _optimizers_for
from precision_kit.integrations.transformers._renamed import complete_load

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


def _any_overrides(callbacks: Iterable[TrainerCallback], name: str) -> bool:
    hooks = (getattr(callback, name) for callback in callbacks)
    return any(getattr(hook, "__func__", hook) is not getattr(TrainerCallback, name) for hook in hooks)


def _trainable(weights: Iterable[Tensor]) -> set[Tensor]:
    return {weight for weight in weights if weight.requires_grad}


class AmpTrainerMixin(_Base):
    """Makes a subclass of `Trainer` train through an `AmpOptimizer`. List it before that subclass.

    Args:
        *args: The trainer's positional arguments.
        **kwargs: Its keyword arguments.
        amp: `AmpOptimizer`'s keyword arguments. `dtype` is bfloat16 if the arguments have `bf16=True`, and
            otherwise follows the weights.

    Raises:
        ValueError: For `fp16=True`, DeepSpeed, FSDP1, bf16 under `DataParallel`, and optimizers that update
            in the backward pass.

    Example:
        >>> class AmpSeq2SeqTrainer(AmpTrainerMixin, transformers.Seq2SeqTrainer):  # doctest: +SKIP
        ...     pass
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__[: cls.__mro__.index(AmpTrainerMixin)]:
            raise TypeError(
                f"{cls.__name__} lists AmpTrainerMixin after its trainer, where it would have no effect. "
                "List it first."
            )

    def __init__(self, *args: Any, amp: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._amp_options = amp
        super().__init__(*args, **kwargs)
        self._follow_model()

    def _follow_model(self) -> None:
        self.accelerator._follow(self.model)
        if self.args.n_gpu > 1 and self.accelerator._amp.dtype == torch.bfloat16:
            raise ValueError(
                f"With {self.args.n_gpu} GPUs in one process the Trainer uses DataParallel, whose threads "
                "compute in fp16 in place of bf16. Launch with torchrun, or show it one GPU with "
                "CUDA_VISIBLE_DEVICES."
            )

    def create_accelerator_and_postprocess(self) -> None:
        args, precision = self.args, self.args.mixed_precision
        if args.deepspeed_plugin is not None:
            raise refuse_engine("DeepSpeed", "deepspeed from the training arguments")
        _check_engines(False, False, (args.fsdp_plugin_args or {}).get("fsdp_version"))
        if args.optim.endswith(("lomo", "layerwise")):
            raise ValueError(
                f"optim={OptimizerNames(args.optim).value!r} updates the weights during the backward pass, "
                "before their gradients can be unscaled or checked. Use an optimizer that updates in step()."
            )
        setting = f"{precision}=True" if args.fp16 or args.bf16 else f"--mixed_precision={precision}"
        optimizers = _optimizers_for(self._amp_options, precision, setting)
        if optimizers.options.get("max_grad_norm") is not None:
            raise ValueError(
                f"The Trainer clips by its own max_grad_norm, now {args.max_grad_norm}: set that in the "
                "training arguments, and remove it from amp."
            )
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = AmpAccelerator  # The Trainer has no say in its accelerator's class.
        self.accelerator._use(optimizers)

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager:
        if self.args.n_gpu > 1:  # Under DataParallel the model is not prepared, and so has no autocast.
            self._follow_model()
            return self.accelerator.autocast()
        return super().autocast_smart_context_manager(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`. It warns if every step was skipped."""
        result = super().train(*args, **kwargs)
        self.accelerator._amp.report_idle_run()
        return result

    def _load_scaler(self, checkpoint: str | None) -> None:
        if self.accelerator.scaler is not None:  # The saved run may have had one.
            super()._load_scaler(checkpoint)

    # The Trainer saves a model under the names of transformers' files, but loads it without renaming.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        self._loading: tuple[Any, Any] = (self.model if model is None else model), resume_from_checkpoint
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        self._loading = self.model, self.state.best_model_checkpoint
        super()._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        model, folder = vars(self).pop("_loading", (None, None))
        if folder is not None and load_result.missing_keys:
            bare = self.accelerator.unwrap_model(model, keep_torch_compile=False)
            if complete_load(model, bare, folder, load_result.missing_keys):
                return
        super()._issue_warnings_after_load(load_result)

    # Without the next two, the Trainer would call the accelerator's slower clip, or on mixed meshes its own.

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        return self._clip(model, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip(model, None) if grad_norm is None else grad_norm

    def _clip(self, model: nn.Module, max_norm: float | None) -> Tensor:
        """Leave the clip to the step, which does it for free, unless somebody could see the difference."""
        prepared: Any = self.optimizer
        callbacks = self.callback_handler.callbacks
        prepared.keep_gradients = _any_overrides(callbacks, "on_optimizer_step")
        watched = prepared.keep_gradients or _any_overrides(callbacks, "on_pre_optimizer_step")
        if watched or _trainable(model.parameters()) != _trainable(prepared.optimizer.model_parameters()):
            return self.accelerator.clip_grad_norm_(model.parameters(), max_norm)
        return prepared.optimizer.clip_grad_norm_(max_norm)


class AmpTrainer(AmpTrainerMixin, Trainer):
    """A `Trainer` with `AmpOptimizer`'s autocast, loss scale and fp32 masters. See `AmpTrainerMixin`.

    Example:
        >>> trainer = AmpTrainer(model.half(), TrainingArguments("out"), train_dataset=data)  # doctest: +SKIP
        >>> trainer.train()  # doctest: +SKIP
    """
