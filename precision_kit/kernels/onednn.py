"""The product on a CPU's int8 instructions, which `torch._int_mm` reaches through oneDNN."""

import functools

import torch
from torch import Tensor

from precision_kit._torch_private import cpu_has_vnni
from precision_kit.kernels import reference
from precision_kit.kernels.arithmetic import MAX_INT32_TERMS

# oneDNN repacks its right operand in every call. Up to this many rows, it is cheaper to let those be it.
_FEW_ROWS = 16
# The outputs that one thread rescales at a time. They and their factors stay in its L2 cache.
_CHUNK_PER_THREAD = 1 << 16


def row_major(codes: Tensor) -> Tensor:
    """`codes` with the strides (length, 1), even in one row, where `contiguous()` would leave any stride.

    `torch._int_mm` hands the strides to its library as they are, and gets garbage for others.
    """
    return codes.contiguous().as_strided(codes.shape, (codes.shape[1], 1))


def _int32_product(a: Tensor, b: Tensor) -> Tensor:
    a, b = row_major(a), row_major(b)
    return torch._int_mm(b, a.t()).t() if a.shape[0] <= _FEW_ROWS else torch._int_mm(a, b.t())


@functools.cache
def _passes_self_check(onednn_enabled: bool) -> bool:
    """Try `torch._int_mm` on extreme codes. The argument is only the key of the cache."""
    # Without VNNI, oneDNN adds pairs of products in 16 bits, which saturates. These sums also pass 2^24,
    # and half of them are odd, so a detour through fp32 shows too.
    levels = torch.tensor([127, -128, -127, 125], dtype=torch.int8, device="cpu")
    codes = levels.repeat(10)[:, None].repeat(1, 1088)
    codes[:, 0] = torch.arange(40, device="cpu")
    exact = reference.exact_product(codes, codes)
    return all(torch.equal(_int32_product(codes[:rows], codes), exact[:rows]) for rows in (1, 4, 40))


def is_exact() -> bool:
    """Whether `torch._int_mm` gives exact products on this CPU, with torch's present settings."""
    return _passes_self_check(torch.backends.mkldnn.enabled)


def is_fast() -> bool:
    """Whether `torch._int_mm` is exact, and runs on int8 instructions. Otherwise fp32 is much faster."""
    return (
        cpu_has_vnni()
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and is_exact()
    )


def why_unavailable(device: torch.device) -> str | None:
    """Why this backend cannot run on `device`, or None if it can."""
    if device.type != "cpu":
        return "it runs only on a CPU"
    if is_exact():
        return None
    return "oneDNN's int8 sums saturate here; unset ONEDNN_MAX_CPU_ISA if it is set, or use 'auto'"


class OnednnBackend(reference.ReferenceBackend):
    """The reference's bits, with the product in `torch._int_mm`. With `auto`, only while that is faster."""

    name = "onednn"

    def __init__(self, auto: bool) -> None:
        self._usable = is_fast if auto else is_exact

    def matmul(
        self, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if not self._usable():  # torch.backends.mkldnn can be switched at any time.
            return reference.matmul(a, a_scale, b, b_scale, bias, dtype)
        product = reference.product_in_pieces(a, b, MAX_INT32_TERMS, _int32_product)
        rows = max(_CHUNK_PER_THREAD * torch.get_num_threads() // b.shape[0], _FEW_ROWS)
        if a.shape[0] <= rows:
            return reference.rescale(product, a_scale, b_scale, bias).to(dtype)
        # Fresh memory costs a page fault for every 4 KB, so an fp32 output takes the product's own place.
        reuse = dtype == torch.float32 and product.dtype == torch.int32
        out = product.view(dtype).detach() if reuse else product.new_empty(product.shape, dtype=dtype)
        for target, sums, scale in zip(
            out.split(rows), product.split(rows), a_scale.split(rows), strict=True
        ):
            target.copy_(reference.rescale(sums, scale, b_scale, bias))
        return out
