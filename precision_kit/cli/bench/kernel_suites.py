"""The GEMM and the quantizers, on their own."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from precision_kit import kernels
from precision_kit.cli.bench.case import Case, Contender, Setting, Target, Trial
from precision_kit.cli.bench.checks import INT8_LIMIT, compare, float_limit
from precision_kit.cli.bench.sizes import GPU_TARGET, Shape, Sizes
from precision_kit.kernels import selection, tiles
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS


def _operand(setting: Setting, rows: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gaussian codes, their scales and their values, which are exact in every float dtype."""
    codes = setting.randn(rows, kernels.padded(length)).mul_(32).round_().clamp_(-127, 127).to(torch.int8)
    scale = torch.randint(-7, -4, (rows,), device=setting.device).float().exp2()
    return codes, scale, (codes * scale[:, None]).to(setting.dtype)


def _kernels_for(device: torch.device, shape: Shape) -> dict[str, Callable[..., Tensor]]:
    """Each Triton tile that can take the shape, even if tuning would not try it. Else, each backend."""
    if device.type != "cuda" or selection.why_unavailable("triton", device):
        names = (name for name in selection.BACKENDS if not selection.why_unavailable(name, device))
        return {name: selection.backend_for(device, name).matmul for name in names}
    from precision_kit.kernels.triton import gemm_choice, hopper_trial
    from precision_kit.kernels.triton.launcher import Launcher

    launcher = Launcher(device)
    products = {
        str(tile): gemm_choice.product_of(tile)
        for tile in tiles.gemm_tiles(launcher.target.arch)
        if tile.schedule == "split" or shape.in_features <= MAX_INT32_TERMS
        if tile.schedule != "gluon"
        or (shape.out_features % 16 == 0 and hopper_trial.has_passed(launcher.target))
    }
    products["cuBLASLt"] = gemm_choice.cublas_product
    return {name: functools.partial(product, launcher) for name, product in products.items()}


def _gemm_contenders(setting: Setting, shape: Shape, each_kernel: bool = False) -> list[Contender]:
    a, a_scale, a_values = _operand(setting, shape.tokens, shape.in_features)
    b, b_scale, b_values = _operand(setting, shape.out_features, shape.in_features)
    expected, dtype = a_values.float() @ b_values.float().t(), setting.dtype

    def check(out: Tensor) -> float:
        if out.dtype == torch.int32:
            out = (out * a_scale[:, None]).mul_(b_scale)
        return compare([out], [expected], float_limit(dtype))

    def torchao_kernel() -> Trial:
        import torchao.prototype.quantized_training.int8_mixed_precision as module

        arguments = a, b.t(), a_scale.to(dtype), b_scale.to(dtype)
        return Trial(lambda: module.scaled_int8_mm(*arguments), check)

    def plain(run: Callable[[], Tensor]) -> Callable[[], Trial]:
        return lambda: Trial(run, check)

    baseline = Contender(setting.baseline, plain(lambda: torch.mm(a_values, b_values.t())), "torch")
    if each_kernel:
        operands, products = (
            (a, a_scale, b, b_scale, None, dtype),
            _kernels_for(setting.device, shape).items(),
        )
        return [
            baseline,
            *(Contender(name, plain(functools.partial(run, *operands))) for name, run in products),
        ]
    return [
        baseline,
        Contender("int8", plain(lambda: kernels.matmul(a, a_scale, b, b_scale, None, dtype))),
        Contender("torch._int_mm", plain(lambda: torch._int_mm(a, b.t())), "torch"),
        Contender("torchao", torchao_kernel, "torchao"),
    ]


def gemm(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.layers:
        targets = (Target("int8", setting.baseline, 1.85, "H100"),) if shape == GPU_TARGET else ()
        yield Case(str(shape), functools.partial(_gemm_contenders, setting, shape), "kernel", targets)


def every_tile(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    for shape in sizes.layers:
        yield Case(str(shape), functools.partial(_gemm_contenders, setting, shape, True), "kernel")


def _rotated(x: Tensor) -> Tensor:
    """The rotation, built from its definition and from no backend's code."""
    matrix = torch.ones(1, 1)
    while len(matrix) < kernels.BLOCK:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5)
    signs = torch.tensor([1 - 2 * (kernels.ROTATION_SIGNS >> i & 1) for i in range(kernels.BLOCK)])
    return (x.reshape(-1, kernels.BLOCK) @ (signs[:, None] * matrix).to(x.device)).view(x.shape)


def _check_codes(codes: Tensor, scale: Tensor, x: Tensor, rotate: bool) -> float:
    values = torch.nn.functional.pad(x, (0, -x.shape[1] % kernels.BLOCK)).float()
    return compare([codes * scale[:, None]], [_rotated(values) if rotate else values], INT8_LIMIT)


def _quantize_contenders(setting: Setting, rows: int, length: int) -> list[Contender]:
    x = setting.randn(rows, length)

    def copy() -> Trial:
        out = torch.empty_like(x)
        return Trial(lambda: out.copy_(x), lambda out: compare([out], [x.float()], 0))

    def one_way(view: Tensor, rotate: bool) -> Callable[[], Trial]:
        return lambda: Trial(
            lambda: kernels.quantize(view, rotate), lambda out: _check_codes(out[0], out[1], view, rotate)
        )

    def check_both(out: tuple[Tensor, ...]) -> float:
        compare(out[4:], [x.float().sum(0)], float_limit(x.dtype))
        return max(_check_codes(out[0], out[1], x, True), _check_codes(out[2], out[3], x.t(), True))

    # The least traffic that does the job: a quantizer that reads its input twice gets no credit for it.
    read, write = x.nbytes, x.numel()
    return [
        Contender("copy", copy, "torch", moved_bytes=2 * read),
        Contender("by row", one_way(x, True), moved_bytes=read + write),
        Contender("by row, unrotated", one_way(x, False), moved_bytes=read + write),
        Contender("by column", one_way(x.t(), True), moved_bytes=read + write),
        Contender(
            "both ways",
            lambda: Trial(lambda: kernels.quantize_both(x, True), check_both),
            moved_bytes=read + 2 * write,
        ),
    ]


def quantize(setting: Setting, sizes: Sizes) -> Iterator[Case]:
    """Each layer's input and its output's gradient."""
    for rows, length in dict.fromkeys((shape.tokens, n) for shape in sizes.layers for n in shape[1:]):
        at_target = rows == GPU_TARGET.tokens and length in GPU_TARGET[1:]
        targets = (Target("by row", "copy", 0.85, "H100"),) if at_target else ()
        contenders = functools.partial(_quantize_contenders, setting, rows, length)
        yield Case(f"{rows} x {length}", contenders, "kernel", targets)
