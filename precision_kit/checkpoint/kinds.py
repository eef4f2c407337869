"""The names under which optimizer.py imports from class_check.py."""

from precision_kit.checkpoint.class_check import IMPLEMENTATION, WEIGHTS_ONLY_HINT, check_class, class_name

__all__ = ["IMPLEMENTATION", "WITHOUT", "check_kind", "class_name"]

WITHOUT, check_kind = WEIGHTS_ONLY_HINT, check_class
