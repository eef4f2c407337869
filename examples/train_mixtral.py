"""Train a small Mixtral in float and then in int8, with fp16 AMP, expert parallelism and clipping.

    torchrun --nproc-per-node 2 examples/train_mixtral.py

Each rank holds its share of every layer's stacked experts. The model predicts the next byte of the
language reference that comes with Python. Both runs start from the same weights and see the same batches.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from moe_layer import AllToAll
from torch import Tensor, nn
from transformers import MixtralConfig, MixtralForCausalLM

import precision_kit as pk

EXPERTS, LENGTH, BATCH_PER_RANK, TEST_BATCHES = 4, 32, 8, 16


class ShardedExperts(nn.Module):
    """Keeps this rank's share of a stack of experts, and sends each token to the ranks that hold its own."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.ranks, self.local = pk.get_world_size(), experts
        self.share = experts.num_experts = EXPERTS // self.ranks
        for name, stack in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(stack.chunk(self.ranks)[pk.get_rank()].detach().clone()))
        pk.mark_experts(experts)

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        numbers, order = choices.flatten().sort(stable=True)
        outgoing = (numbers // self.share).bincount(minlength=self.ranks)
        one_each = [1] * self.ranks
        sent, received = outgoing.tolist(), AllToAll.apply(outgoing, one_each, one_each, None).tolist()

        rows = AllToAll.apply(tokens[order // choices.shape[1]], sent, received, None)
        local_numbers = AllToAll.apply(numbers % self.share, sent, received, None)
        results = self.local(rows, local_numbers[:, None], rows.new_ones(len(rows), 1))
        returned = AllToAll.apply(results, received, sent, None)[order.argsort()]
        return (returned.unflatten(0, choices.shape) * weights[..., None]).sum(1).to(tokens.dtype)


def build_model() -> nn.Module:
    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        use_cache=False,
    )
    model = MixtralForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp.experts = ShardedExperts(layer.mlp.experts)
    return model


def say(text: str) -> None:
    if pk.is_main_process():
        print(text, flush=True)


def train(model: nn.Module, windows: Tensor, steps: int) -> float:
    """Train on `windows` of text, and return the loss on those that were held out."""
    batches = windows.unfold(0, BATCH_PER_RANK, BATCH_PER_RANK).mT[pk.get_rank() :: pk.get_world_size()]
    held_out, batches = batches[:TEST_BATCHES], batches[TEST_BATCHES:]
    parallel = pk.ExpertDataParallel(model)
    optimizer = pk.AmpOptimizer(
        torch.optim.AdamW(model.parameters(), lr=3e-3), model, dtype=torch.float16, max_grad_norm=1.0
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(1, steps + 1):
        batch = batches[step % len(batches)]
        with optimizer.autocast():
            loss = parallel(batch, labels=batch).loss
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 50 == 0:
            say(f"  step {step}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.3f}")
    with torch.no_grad(), optimizer.autocast():
        batch = held_out.flatten(0, 1)
        loss = model.eval()(batch, labels=batch).loss
    return sum(pk.all_gather(loss.item())) / pk.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps is {steps}: it must be 1 or more")
    device = pk.init_distributed()
    if not dist.is_initialized() or EXPERTS % pk.get_world_size():
        raise SystemExit(
            "Start this on 1, 2 or 4 ranks: torchrun --nproc-per-node 2 examples/train_mixtral.py"
        )

    text = " ".join(" ".join(topics.values()).split()).encode()
    windows = torch.tensor(list(text), device=device).unfold(0, LENGTH, LENGTH)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]

    say("In float:")
    float_loss = train(build_model().to(device), windows, steps)
    model = build_model().to(device)
    say(f"In int8:\n{pk.convert_to_int8(model)}")
    int8_loss = train(model, windows, steps)
    change = int8_loss / float_loss - 1
    say(f"Held-out loss: {float_loss:.4f} in float, {int8_loss:.4f} in int8 ({change:+.2%}).")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
