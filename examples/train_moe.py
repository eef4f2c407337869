"""Train a mixture-of-experts classifier on scikit-learn's digits: fp16 AMP, int8 experts, clipping, resume.

    torchrun --nproc-per-node 2 examples/train_moe.py                       # experts over 2 ranks
    torchrun --nproc-per-node 4 examples/train_moe.py --expert-parallel 2   # and 2 replicas of each

Stop it at any moment; the same command carries on from the last checkpoint.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from moe_layer import MoELayer
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import precision_kit as pk

WIDTH, BATCH_PER_RANK, TEST_IMAGES = 64, 32, 360


class Classifier(nn.Module):
    def __init__(self, experts: int, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(64, WIDTH), nn.LayerNorm(WIDTH), nn.Dropout(0.1))
        self.moe = MoELayer(WIDTH, experts, top_k=2, group=group)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.moe(self.stem(images)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--expert-parallel", type=int, help="ranks that share the experts (default: all)")
    parser.add_argument("--save-every", type=int, default=50)
    parser.add_argument("--directory", type=Path, default=Path("outputs/moe"))
    return parser.parse_args()


def say(text: str) -> None:
    if pk.is_main_process():
        print(text, flush=True)


def main() -> None:
    args = parse_arguments()
    device = pk.init_distributed()
    if not dist.is_initialized():
        raise SystemExit("Start this with torchrun: torchrun --nproc-per-node 2 examples/train_moe.py")
    rank, world = pk.get_rank(), pk.get_world_size()
    size = args.expert_parallel or world
    if world % size:
        raise SystemExit(f"--expert-parallel is {size}: it must divide the {world} ranks.")
    mesh = init_device_mesh(device.type, (world // size, size), mesh_dim_names=("replicas", "experts"))

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.data / 8 - 1, dtype=torch.float32)[order].to(device)
    labels = torch.tensor(digits.target)[order].to(device)

    pk.seed_everything(rank)  # Each rank draws its own batches and dropout. DDP makes shared weights equal.
    model = Classifier(args.experts, mesh.get_group("experts")).to(device)
    pk.mark_experts(model.moe.experts, mesh.get_group("experts"), replica_group=mesh.get_group("replicas"))
    say(str(pk.convert_to_int8(model, include="moe.experts.*")))
    parallel = pk.ExpertDataParallel(model)
    optimizer = pk.AmpOptimizer(
        torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True), model, max_grad_norm=1.0
    )

    manager = pk.CheckpointManager(args.directory)
    resumed = manager.load(model=model, optimizer=optimizer)
    start = resumed.step if resumed else 0
    say(f"Starting from step {start}.")
    for step in range(start + 1, args.steps + 1):
        batch = torch.randint(TEST_IMAGES, len(labels), (BATCH_PER_RANK,))
        with optimizer.autocast():
            loss = F.cross_entropy(parallel(images[batch]), labels[batch])
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % args.save_every == 0 or step == args.steps:
            manager.save(step, model=model, optimizer=optimizer)
            say(
                f"step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.3f}, "
                f"loss scale {optimizer.loss_scale:g}"
            )

    with torch.no_grad():
        mine = slice(rank, TEST_IMAGES, world)
        correct = torch.cat(pk.all_gather(model.eval()(images[mine]).argmax(1) == labels[mine]))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    say(f"Test accuracy: {correct.float().mean():.1%}")
    say(f"Weights by rank: {' '.join(pk.all_gather(hashlib.sha256(weights.tobytes()).hexdigest()[:8]))}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
