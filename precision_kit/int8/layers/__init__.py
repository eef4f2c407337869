"""The kinds of layer that have an int8 form, one to a file. `base.Int8Layer` says how to add one.

Importing a file registers its kind. A module has the first kind that recognises it.
"""

from precision_kit.int8.layers import attention, conv1d, convolution, experts, linear, raw_weights

__all__ = ["attention", "conv1d", "convolution", "experts", "linear", "raw_weights"]
