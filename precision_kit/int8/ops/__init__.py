"""The int8 products as differentiable functions of tensors. Nothing here knows of modules."""
