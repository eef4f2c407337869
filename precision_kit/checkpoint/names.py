"""The name under which optimizer.py imports `ModelNames`."""

from precision_kit._wrappers import ModelNames as ModelNames
