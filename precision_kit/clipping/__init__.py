"""The gradient norm of a whole model, on any parallel layout, and clipping by it."""

from precision_kit.clipping.clip import clip_grad_norm_
from precision_kit.clipping.ddp import ExpertDataParallel
from precision_kit.clipping.experts import is_expert, mark_experts

__all__ = ["ExpertDataParallel", "clip_grad_norm_", "is_expert", "mark_experts"]
