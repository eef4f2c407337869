"""The suites, in the order in which they run: the quick ones first."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from precision_kit.cli.bench import (
    block_suite,
    experts_suite,
    kernel_suites,
    layer_suites,
    model_suite,
    optimizer_suite,
)
from precision_kit.cli.bench.case import Case, Setting
from precision_kit.cli.bench.sizes import Sizes


class Suite(NamedTuple):
    title: str
    cases: Callable[[Setting, Sizes], Iterator[Case]]
    by_default: bool = True


SUITES = {
    "gemm": Suite("GEMM (tokens x in x out)", kernel_suites.gemm),
    "quantize": Suite("Quantizers' bandwidth (rows x length)", kernel_suites.quantize),
    "optimizer": Suite("Optimizer step and clip", optimizer_suite.optimizer),
    "overhead": Suite("Python overhead of a layer call", layer_suites.overhead),
    "inference": Suite("Inference layer (tokens x in x out)", layer_suites.inference),
    "training": Suite("Training layer, forward and backward (tokens x in x out)", layer_suites.training),
    "experts": Suite("Layer of experts", experts_suite.experts),
    "decoding": Suite("Transformer block, decoding", block_suite.decoding),
    "prefill": Suite("Transformer block, inference", block_suite.prefill),
    "block": Suite("Transformer block, training step", block_suite.block),
    "tiles": Suite("Each GEMM kernel (tokens x in x out)", kernel_suites.every_tile, by_default=False),
    "model": Suite("Whole model", model_suite.model, by_default=False),
}
