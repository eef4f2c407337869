"""The trial of the Gluon GEMM, which `doctor` and `bench` make before anything is tuned."""

import torch

from precision_kit.kernels.selection import why_unavailable


def hopper_trial_report(device: torch.device, seconds: int | None = None) -> str | None:
    """Make the trial on `device` unless its verdict is stored. Return a line on it, if it applies."""
    if device.type != "cuda" or why_unavailable("triton", device):
        return None
    from precision_kit.kernels.triton import hopper_trial
    from precision_kit.kernels.triton.launcher import target_of

    if not hopper_trial.applies_to(target_of(device)):
        return None
    if reason := hopper_trial.run(device, seconds):
        return f"The Gluon GEMM is not used: {reason}."
    return "The Gluon GEMM has passed its trial on this card, so tuning may choose it."
