"""A training script as it was written for apex.amp. Nothing in it knows of precision_kit.

precision-kit run examples/apex_style.py --checkpoint run.pt --steps 100
precision-kit run examples/apex_style.py --checkpoint run.pt --steps 200 --resume
torchrun --nproc-per-node 2 -m precision_kit run examples/apex_style.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from apex import amp
from apex.optimizers import FusedAdam
from apex.parallel import DistributedDataParallel
from torch import nn


def make_batch(seed, device):
    """Points in the plane, labelled by the colour of their square on a chessboard."""
    points = torch.rand(256, 2, generator=torch.Generator().manual_seed(seed)) * 2 - 1
    return points.to(device), (points.prod(1) > 0).long().to(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", help="where to save at the end")
    parser.add_argument("--resume", action="store_true", help="start from the checkpoint")
    args = parser.parse_args()
    if args.resume and not args.checkpoint:
        parser.error("--resume needs --checkpoint")

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if world_size > 1:
        dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = FusedAdam(network.to(device).parameters(), lr=1e-2)
    network, optimizer = amp.initialize(network, optimizer, opt_level=args.opt_level)

    start = 0
    if args.resume:
        checkpoint = torch.load(args.checkpoint, map_location=device)
        network.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        amp.load_state_dict(checkpoint["amp"])
        start = checkpoint["step"]
    model = DistributedDataParallel(network) if world_size > 1 else network

    for step in range(start, args.steps):
        points, labels = make_batch(step * world_size + rank, device)
        loss = nn.functional.cross_entropy(model(points), labels)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
        if rank == 0 and (step + 1) % 20 == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")

    points, labels = make_batch(-1, device)
    with torch.no_grad():
        accuracy = (network(points).argmax(1) == labels).float().mean().item()
    print(f"rank {rank}: accuracy {accuracy:.3f}\n", end="")
    if args.checkpoint and rank == 0:
        parts = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "amp": amp.state_dict()}
        torch.save({**parts, "step": max(start, args.steps)}, args.checkpoint)
    if world_size > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
