"""The private names that pickles of release 0.1 hold, and what has become of each."""

from precision_kit.optim import gradients

vars(gradients)["GradientState"] = gradients.UnscaleAtStep
