import pytest
import torch
from torch import nn

from precision_kit.compat import normalization


def test_fused_layer_norm(device):
    layer, x = normalization.FusedLayerNorm(6, 0.5, True, True).to(device), torch.randn(3, 6, device=device)
    expected = (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 0.5).sqrt()
    torch.testing.assert_close(layer(x), expected)
    assert list(layer.state_dict()) == ["weight", "bias"]


def test_sync_batch_norm_with_channels_last_and_relu(device):
    x, z = torch.randn(2, 4, 5, 6, 3, device=device)
    layer = normalization.SyncBatchNorm(3, channel_last=True, fuse_relu=True).to(device)
    normal = (x - x.mean((0, 1, 2))) / (x.var((0, 1, 2), correction=0) + 1e-5).sqrt()
    torch.testing.assert_close(layer(x, z), (normal + z).relu())


def test_convert_syncbn_model_loses_nothing():
    shared = nn.BatchNorm1d(3).requires_grad_(False)
    model, x = nn.Sequential(shared, nn.Linear(3, 3), shared, nn.InstanceNorm1d(3)), torch.randn(4, 3, 3)
    model(x)
    expected = model.eval()(x)
    assert normalization.convert_syncbn_model(model) is model
    assert type(model[0]) is normalization.SyncBatchNorm and model[0] is model[2]
    assert model[0].weight is shared.weight and not model[0].training and torch.equal(model(x), expected)
    assert normalization.convert_syncbn_model(shared, channel_last=True).channel_last


def test_convert_syncbn_model_refuses_to_drop_a_forward():
    from timm.layers import BatchNormAct2d

    model = nn.Sequential(nn.BatchNorm2d(3), BatchNormAct2d(3))
    with pytest.raises(ValueError, match="1 is a BatchNormAct2d with its own forward"):
        normalization.convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm2d
