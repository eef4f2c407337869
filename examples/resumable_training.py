"""A training run that can be killed at any moment. Start it again with the same command, and it goes on.

    python examples/resumable_training.py
    torchrun --nproc-per-node 2 examples/resumable_training.py --directory outputs/resumable-ddp

It saves in the background and in the middle of epochs. However often it is interrupted, it ends with the
same weights and the same moving average of them (EMA), bit for bit. It prints their fingerprints.
It needs torchdata: pip install torchdata.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import precision_kit as pk

CLASSES = 5


def spirals(count: int) -> tuple[Tensor, Tensor]:
    """Noisy points on interleaved spirals, and which spiral each lies on."""
    labels, radius = torch.randint(CLASSES, (count,)), torch.rand(count)
    angle = 2 * torch.pi * labels / CLASSES + 6 * radius + 0.15 * torch.randn(count)
    return 3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--directory", type=Path, default=Path("outputs/resumable"))
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100)
    return parser.parse_args()


def report(message: str) -> None:
    if pk.is_main_process():
        print(message, flush=True)


def fingerprint(model: nn.Module) -> str:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    return hashlib.sha256(weights.tobytes()).hexdigest()[:16]


def main() -> None:
    args, device = parse_arguments(), pk.init_distributed()
    pk.seed_everything(pk.get_rank())  # Each rank has its own dropout. DDP gives all rank 0's weights.
    net = nn.Sequential(
        nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.05), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, CLASSES)
    ).to(device, torch.float16)
    # A sum over three ranks depends on the layout of DDP's buckets. With this option that never changes.
    options = {"find_unused_parameters": pk.get_world_size() > 2}
    model = DistributedDataParallel(net, **options) if dist.is_initialized() else net
    optimizer = pk.AmpOptimizer(torch.optim.AdamW(model.parameters(), lr=1e-2), model, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    with pk.temporary_seed(0):
        dataset = TensorDataset(*spirals(4096))
    sampler = DistributedSampler(dataset, pk.get_world_size(), pk.get_rank())
    loader = StatefulDataLoader(dataset, batch_size=128, sampler=sampler)

    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    run["stateful"] = {"ema": ema, "loader": loader}
    manager = pk.CheckpointManager(args.directory, keep=3)
    resumed = manager.load(**run)
    step, epoch = (resumed.step, resumed.epoch) if resumed else (0, 0)
    report(f"Resuming after step {step}." if resumed else "Starting afresh.")

    while step < args.steps:
        sampler.set_epoch(epoch)
        for batch in loader:  # After a resume, it goes on with the batch after the saved one.
            points, labels = pk.move_to_device(batch, device)
            with optimizer.autocast():
                loss = F.cross_entropy(model(points).float(), labels)
            optimizer.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ema.update_parameters(net)
            step += 1
            if step % args.save_every == 0 or step == args.steps:
                manager.save(step, **run, epoch=epoch, extra={"args": args}, background=True)
                report(f"step {step}: epoch {epoch}, loss {loss.item():.3f}, scale {optimizer.loss_scale:g}")
            if step == args.steps:
                break
        epoch += 1
    manager.wait()

    with pk.temporary_seed(1234), torch.no_grad(), optimizer.autocast():
        points, labels = pk.move_to_device(spirals(2000), device)
        accuracy = (ema.eval()(points).argmax(1) == labels).float().mean()
    report(f"Accuracy {accuracy:.1%}, weights {fingerprint(net)}, EMA {fingerprint(ema)}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
