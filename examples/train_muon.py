"""A small transformer in fp16, with Muon for its hidden matrices and AdamW for everything else.

    python examples/train_muon.py
    python examples/train_muon.py --stop-after 70 --directory outputs/muon-2   # and again, without the stop

It learns to sort digits. One AmpOptimizer wraps both optimizers, so they share a loss scale, a gradient
norm and a checkpoint. A run that is stopped and started again ends with the same weights, bit for bit.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import precision_kit as pk

DIGITS, LENGTH, WIDTH, HEADS = 10, 6, 32, 4
MICRO_BATCHES, MICRO_BATCH_SIZE = 3, 16


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, **options) for _ in range(2))
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, DIGITS))

    def forward(self, digits: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(digits) + self.positions))


def examples(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    digits = torch.randint(DIGITS, (count, LENGTH))
    return digits.to(device), digits.sort().values.to(device)


def build_optimizer(model: Sorter) -> pk.AmpOptimizer:
    matrices = [param for param in model.blocks.parameters() if param.dim() == 2]
    others = [param for param in model.parameters() if all(param is not matrix for matrix in matrices)]
    muon, adamw = torch.optim.Muon(matrices, lr=0.03), torch.optim.AdamW(others, lr=0.02, fused=True)
    return pk.AmpOptimizer([muon, adamw], model, dtype=torch.float16, max_grad_norm=1.0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--directory", type=Path, default=Path("outputs/muon"))
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--stop-after", type=int, help="save and stop after this step")
    return parser.parse_args()


def main() -> None:
    args, device = parse_arguments(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # On a GPU, equal bits need both of these.
    torch.use_deterministic_algorithms(True)
    pk.seed_everything(0)
    model = Sorter().to(device, torch.float16)
    optimizer = build_optimizer(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    manager = pk.CheckpointManager(args.directory, keep=2)
    resumed = manager.load(model=model, optimizer=optimizer, scheduler=scheduler)
    done = resumed.step if resumed else 0
    print(f"Resuming after step {done}." if resumed else "Starting afresh.")

    for step in range(done + 1, args.steps + 1):
        for _ in range(MICRO_BATCHES):  # Their fp16 gradients are summed in fp32.
            digits, in_order = examples(MICRO_BATCH_SIZE, device)
            with optimizer.autocast():
                loss = F.cross_entropy(model(digits).float().flatten(0, 1), in_order.flatten())
            optimizer.backward(loss / MICRO_BATCHES)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 50 == 0 or step in (args.steps, args.stop_after):
            manager.save(step, model=model, optimizer=optimizer, scheduler=scheduler)
            print(f"step {step}: loss {loss.item():.3f}, loss scale {optimizer.loss_scale:g}, saved")
        if step == args.stop_after:
            return

    with pk.temporary_seed(1234), torch.no_grad(), optimizer.autocast():
        digits, in_order = examples(500, device)
        accuracy = (model(digits).argmax(-1) == in_order).float().mean()
    masters = torch.cat([optimizer.master(param).detach().flatten() for param in model.parameters()])
    fingerprint = hashlib.sha256(masters.cpu().numpy().tobytes()).hexdigest()[:16]
    print(f"Digits in the right place: {accuracy:.1%}. fp32 masters: {fingerprint}")


if __name__ == "__main__":
    main()
