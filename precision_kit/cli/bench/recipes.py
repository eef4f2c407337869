"""The ways to run a float model's Linear layers: as they are, and in each library's int8."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precision_kit.cli.bench.case import Contender, Setting, Trial
from precision_kit.cli.bench.checks import INT8_LIMIT, require_int8
from precision_kit.int8 import Int8Config, convert_int8_model_to_inference_mode, convert_to_int8

Forward = Callable[[Tensor], Tensor]


class Recipe(NamedTuple):
    """`convert` changes the Linear children of a model in place."""

    name: str
    library: str
    convert: Callable[[nn.Module], object]
    products: int  # How many of one layer's matrix products must then be in int8.
    dtype: torch.dtype | None = None  # Of its input, if that is not the baseline's.
    inductor_options: dict[str, Any] | None = None
    limit: float = INT8_LIMIT  # The error that its int8 products may have.

    def contender(
        self, model: nn.Module, make_trial: Callable[["Recipe", nn.Module, Forward], Trial], compiled: bool
    ) -> Contender:
        """`make_trial` gets a converted copy of `model`, and the function to call in its place."""

        def build() -> Trial:
            converted = copy.deepcopy(model)
            self.convert(converted)
            trial = make_trial(self, converted, converted)
            layers = sum(isinstance(module, nn.Linear) for module in model.modules())
            require_int8(trial.run, self.products * layers)  # Eagerly: compiled code hides its ops.
            if compiled:
                return make_trial(self, converted, compile_strictly(converted, self.inductor_options))
            return trial

        return Contender(self.name + " compiled" * compiled, build, self.library, compiled)


def graphed(contender: Contender) -> Contender:
    """The contender as a CUDA graph, whose replay takes the host one launch."""

    def build() -> Trial:
        trial, graph, stream = contender.build(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):  # Nothing can be compiled or tuned during the capture.
                trial.run()
        with torch.cuda.graph(graph, stream=stream):
            result = trial.run()

        def run(
            captured: Trial = trial,
        ) -> object:  # The graph reads that trial's tensors, so they must stay.
            graph.replay()
            return result

        return trial._replace(run=run)

    return dataclasses.replace(contender, name=f"{contender.name} graphed", build=build)


def compile_strictly(model: nn.Module, options: dict[str, Any] | None = None) -> Forward:
    """`torch.compile`, except that a call raises where it would quietly have run in eager mode."""

    def forward(x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile ran this in eager mode: it is turned off, or gave up.")
        return model(x)

    return torch.compile(forward, fullgraph=True, dynamic=False, options=options)


def _ours_for_training(model: nn.Module, grad_weight: bool) -> None:
    convert_to_int8(model, config=Int8Config(grad_weight=grad_weight))


def _ours_for_inference(model: nn.Module) -> None:
    convert_to_int8(model)
    convert_int8_model_to_inference_mode(model)


class _TorchaoProducts(NamedTuple):
    output: bool
    grad_input: bool
    grad_weight: bool


def _torchao_for_training(model: nn.Module, grad_weight: bool) -> None:
    import torchao
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig

    # Without `module_swap`, its layers multiply in float and do not say so.
    config = Int8MixedPrecisionTrainingConfig(grad_weight=grad_weight, module_swap=True)
    torchao.quantization.quantize_(model, config)
    # torch.compile breaks its graph at that dataclass, and leaves the backward pass eager. A tuple passes.
    for layer in model.modules():
        if getattr(layer, "config", None) is config:
            vars(layer)["config"] = _TorchaoProducts(True, True, grad_weight)


def _torchao_for_inference(model: nn.Module) -> None:
    import torchao

    # It would set Inductor's options for the whole process. Its recipe below has the one that matters.
    config = torchao.quantization.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
    torchao.quantization.quantize_(model, config)


def _bitsandbytes(model: nn.Module, training: bool) -> None:
    import bitsandbytes

    for name, linear in list(model.named_children()):
        if not isinstance(linear, nn.Linear):
            continue
        layer = bitsandbytes.nn.Linear8bitLt(
            linear.in_features, linear.out_features, bias=False, has_fp16_weights=training, device="meta"
        )
        weight = linear.weight.detach().half()
        # An inference weight is quantized as it moves from the CPU to its device.
        layer.weight = bitsandbytes.nn.Int8Params(
            weight if training else weight.cpu(), requires_grad=training, has_fp16_weights=training
        )
        if linear.bias is not None:
            layer.bias = nn.Parameter(linear.bias.detach().half(), requires_grad=training)
        setattr(model, name, layer if training else layer.to(weight.device).eval())


def _torch_dynamic(model: nn.Module) -> None:
    torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)


def _baseline(setting: Setting) -> Recipe:
    return Recipe(setting.baseline, "torch", lambda model: None, 0)


def training_recipes(setting: Setting) -> list[Recipe]:
    """The baseline, then ours, then the peers. torchao's two put the same products in int8 as ours."""
    partial = functools.partial
    return [
        _baseline(setting),
        Recipe("int8", "precision_kit", partial(_ours_for_training, grad_weight=False), 2),
        Recipe("int8 grad_weight", "precision_kit", partial(_ours_for_training, grad_weight=True), 3),
        Recipe("torchao", "torchao", partial(_torchao_for_training, grad_weight=False), 2),
        Recipe("torchao grad_weight", "torchao", partial(_torchao_for_training, grad_weight=True), 3),
        Recipe("bitsandbytes", "bitsandbytes", partial(_bitsandbytes, training=True), 2, torch.float16),
    ]


def inference_recipes(setting: Setting) -> list[Recipe]:
    """The baseline, then ours, then the peers."""
    tuned = {"coordinate_descent_tuning": True}
    on_a_cpu = [
        Recipe("bf16", "torch", nn.Module.bfloat16, 0, torch.bfloat16),
        # It has one scale for the whole input, and only 7 bits of it.
        Recipe("torch dynamic", "torch", _torch_dynamic, 1, limit=2 * INT8_LIMIT),
    ]
    return [
        _baseline(setting),
        Recipe("int8", "precision_kit", _ours_for_inference, 1),
        Recipe("torchao", "torchao", _torchao_for_inference, 1, inductor_options=tuned),
        Recipe("bitsandbytes", "bitsandbytes", lambda model: _bitsandbytes(model, False), 1, torch.float16),
        *(on_a_cpu if setting.device.type == "cpu" else ()),
    ]
