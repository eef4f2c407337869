import torch
from torch import nn


@torch.no_grad()
def with_statistics(model):
    """Give every norm values far from the defaults, under which it is nearly the identity."""
    for norm in model.modules():
        if isinstance(norm, (nn.BatchNorm2d, nn.SyncBatchNorm)):
            norm.running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.5, 2)
            norm.num_batches_tracked.fill_(7)
            if norm.weight is not None:
                norm.weight.uniform_(0.5, 1.2)
            if norm.bias is not None:
                norm.bias.normal_(0, 0.3)
    return model
