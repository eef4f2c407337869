"""Whole pretrained models: the speed, the error and the size of each library's int8 form."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precision_kit.cli.bench import onnx_peer, workloads
from precision_kit.cli.bench.case import Case, Contender, Setting, Target, Trial
from precision_kit.cli.bench.checks import Missing, WrongResult
from precision_kit.cli.bench.recipes import Forward, Recipe, inference_recipes, training_recipes
from precision_kit.cli.bench.sizes import Sizes
from precision_kit.cli.bench.workloads import DECODED_TOKENS, Workload
from precision_kit.int8 import convert_int8_model_to_inference_mode, convert_to_int8

_PEERS = "torch dynamic", "torchao"


def _twin(model: nn.Module) -> nn.Module:
    """A copy whose Parameters share the float values. No conversion writes to those."""
    shared = {id(param): nn.Parameter(param.detach(), param.requires_grad) for param in model.parameters()}
    return copy.deepcopy(model, shared)


def _saved_bytes(model: nn.Module) -> int:
    """The size of the model's state dict in a file."""

    class Counter:
        size = 0

        def write(self, data: Any) -> None:
            self.size += len(data)

        def flush(self) -> None:
            pass

    torch.save(model.state_dict(), counter := Counter())  # type: ignore[arg-type]
    return counter.size


def _error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    """The relative error of all the values. A large one is a finding about the model, and no failure."""
    squares = [
        ((a.float() - e).square().sum(), e.square().sum()) for a, e in zip(actual, expected, strict=True)
    ]
    difference, size = (torch.stack(column).sum() for column in zip(*squares, strict=True))
    if not difference.isfinite():
        raise WrongResult("the output is not finite")
    return (difference / size).sqrt().item()


# Each job returns a trial whose `check` still gives the results, and not yet their error.


def _forward(model: Forward, inputs: tuple[Tensor, ...]) -> Trial:
    return Trial(lambda: model(inputs[0]), lambda first: [first, *map(model, inputs[1:])])


def _decoding(model: Any, inputs: tuple[Tensor, ...]) -> Trial:
    prompt, tokens = inputs[0][:, :-DECODED_TOKENS], inputs[0][:, -DECODED_TOKENS:].split(1, dim=1)
    # Models and releases of transformers differ in what they call their cache.
    outputs = model.inner(prompt, use_cache=True).items()
    name, after_prompt = next((name, value) for name, value in outputs if not isinstance(value, Tensor))
    caches: list[Any] = []

    def run() -> list[Tensor]:
        cache = {name: caches.pop()}
        return [model.inner(token, use_cache=True, **cache).logits for token in tokens]

    return Trial(run, lambda logits: logits, lambda: caches.append(copy.deepcopy(after_prompt)))


def _training(model: Any, inputs: tuple[Tensor, ...]) -> Trial:
    """Fine-tune all but the embeddings, without dropout. A rate of 0 is the same work, and moves nothing."""
    model = copy.deepcopy(model)
    model.inner.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.0, fused=True)
    with torch.no_grad():
        shape = model(inputs[0]).shape
    target = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(inputs[0].device)

    def run() -> list[Tensor]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs[0]).float(), target).backward()
        optimizer.step()
        return [param.grad for param in model.parameters() if param.grad is not None]

    return Trial(run, lambda gradients: gradients)


_JOBS: dict[str, Callable[[Any, tuple[Tensor, ...]], Trial]] = {
    "forward": _forward,
    "decoding": _decoding,
    "training": _training,
}


def _ours_for_inference(model: nn.Module) -> Iterator[Recipe]:
    """The default conversion, and each option that converts more of this model."""

    def convert(model: nn.Module, **options: Any) -> None:
        convert_to_int8(model, **options)
        convert_int8_model_to_inference_mode(model)

    variants: dict[str, dict[str, Any]] = {"int8": {}, "int8 convolutions": {"convolutions": True}}
    if hasattr(model, "inner") and model.inner.get_output_embeddings() is not None:  # type: ignore[union-attr, operator]
        variants["int8 with the head"] = {"include": "*"}  # As the peers do by default.
    seen: list[list[str]] = [[]]
    for name, options in variants.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            converted = convert_to_int8(_twin(model), **options).converted
        if converted not in seen:
            seen.append(converted)
            yield Recipe(name, "precision_kit", functools.partial(convert, **options), 1)


def _contenders(setting: Setting, exact: nn.Module, workload: Workload) -> list[Contender]:
    job, device = _JOBS[workload.job], setting.device
    exact, inputs = exact.to(device), tuple(x.to(device) for x in workload.inputs)
    try:
        trial = job(exact, inputs)
        if trial.prepare:
            trial.prepare()
        expected = trial.check(trial.run())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Such as a model that wants both a text and an image.
        raise Missing(f"the float model does not run on this input alone ({error})") from error
    model = _twin(exact).to(setting.dtype)
    inputs = tuple(x.to(setting.dtype) if x.is_floating_point() else x for x in inputs)

    def checked(trial: Trial, size: int | None) -> Trial:
        return trial._replace(check=lambda result: _error(trial.check(result), expected), size_bytes=size)

    def build(recipe: Recipe) -> Trial:
        recipe.convert(converted := _twin(model))
        return checked(
            job(converted, inputs), None if workload.job == "training" else _saved_bytes(converted)
        )

    def in_onnxruntime() -> Trial:
        forward, size = onnx_peer.quantized_session(model, inputs[0])
        return checked(_forward(forward, inputs), size)

    if workload.job == "training":
        recipes = [recipe for recipe in training_recipes(setting) if recipe.library != "bitsandbytes"]
    else:
        baseline, *others = inference_recipes(setting)
        recipes = [baseline, *_ours_for_inference(model), *(r for r in others if r.name in _PEERS)]
    contenders = [Contender(r.name, functools.partial(build, r), r.library) for r in recipes]
    if workload.job == "forward" and device.type == "cpu":
        contenders.append(Contender("onnxruntime dynamic", in_onnxruntime, "onnxruntime"))
    return contenders


def _targets(ours: list[str], workload: Workload) -> tuple[Target, ...]:
    if workload.job == "training":
        return Target("int8", "fp32", 1.2, "CPU"), Target("int8 grad_weight", "fp32", 1.4, "CPU")
    return tuple(
        Target(name, "fp32" if "convolutions" in name else "torch dynamic", 1.0, "CPU") for name in ours
    )


def _raise_missing(error: Exception) -> list[Contender]:
    raise Missing(f"{type(error).__name__}: {error}") from error


def model(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for name in sizes.models:
        try:
            loaded, jobs = workloads.load(name, setting.device.type == "cuda")
        except Exception as error:  # The hub, transformers and timm each have their own kinds.
            yield Case(name, functools.partial(_raise_missing, error), "call")
            continue
        has_targets = name in workloads.DEFAULT_MODELS
        ours = [recipe.name for recipe in _ours_for_inference(loaded)] if has_targets else []
        for job in jobs:
            yield Case(
                f"{name}, {job.label}",
                functools.partial(_contenders, setting, loaded, job),
                "kernel" if job.job == "decoding" else "call",
                _targets(ours, job) if has_targets else (),
                grad=job.job == "training",
            )
