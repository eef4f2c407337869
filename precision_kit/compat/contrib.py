"""The parts of `apex.contrib` that torch has come to cover."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_

__all__ = ["SoftmaxCrossEntropyLoss", "clip_grad_norm_"]


class SoftmaxCrossEntropyLoss:
    """torch's cross entropy with label smoothing. Call `apply`, as on apex's autograd function."""

    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """Return each row's loss, which is 0 where the label is `padding_idx`.

        The losses are fp32 or wider. `half_to_float` chose the dtype of an intermediate, and is ignored.
        """
        if logits.dim() != 2:
            raise ValueError(
                f"logits must have the shape (rows, classes), got {tuple(logits.shape)}: pass "
                "logits.flatten(0, -2) and labels.flatten()."
            )
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return cross_entropy(
            wide, labels, ignore_index=padding_idx, reduction="none", label_smoothing=smoothing
        )
