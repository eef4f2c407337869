"""One of two ranks: int8 layers under DDP and FSDP2 must get the gradients of a single process."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import precision_kit as pk
from precision_kit._torch_private import is_managed_by_fsdp


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.self_attn.out_proj, model.linear1, model):
        fully_shard(module, mesh=mesh)
    return model


def convert(model):
    assert len(pk.convert_to_int8(model).converted) == 4
    return model


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    start = nn.TransformerEncoderLayer(24, 2, 35, dropout=0, batch_first=True, norm_first=True)
    batches = torch.randn(2, 2, 3, 5, 24)  # Step, rank.
    for wrap in (
        lambda model: nn.parallel.DistributedDataParallel(convert(model)),
        lambda model: convert(shard(model)),
        lambda model: shard(convert(model)),
    ):
        alone, model = convert(copy.deepcopy(start)), wrap(copy.deepcopy(start))
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (alone, model)]
        for batch in batches:
            for part in batch:
                (alone(part).square().mean() / 2).backward()
            model(batch[rank]).square().mean().backward()
            for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
                grad = ours.grad.full_tensor() if hasattr(ours, "full_tensor") else ours.grad
                torch.testing.assert_close(grad, expected.grad, rtol=1e-5, atol=1e-8)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    assert is_managed_by_fsdp(model.linear1) and is_managed_by_fsdp(model.linear2)
    assert not is_managed_by_fsdp(alone.linear1)
    for refused in (
        pk.convert_int8_model_to_inference_mode,
        pk.convert_to_float,
        lambda model: pk.save_int8(model, f"{folder}/model.safetensors"),
    ):
        with pytest.raises(ValueError, match="sharded"):
            refused(model)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
