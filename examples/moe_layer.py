"""A top-k mixture-of-experts layer whose experts are spread over ranks, with all-to-all dispatch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import precision_kit as pk


class AllToAll(torch.autograd.Function):
    """Send `sent[r]` rows to rank r and receive `received[r]` rows from it. Gradients travel back."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = (received, sent, group)
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


def make_expert(width: int, number: int) -> nn.Module:
    """Expert `number` starts the same on whichever rank holds it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1000 + number)
        return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


class MoELayer(nn.Module):
    """Each rank of `group` holds an equal share of the experts. Without a group, this process holds all."""

    def __init__(self, width: int, experts: int, top_k: int, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.top_k, self.group = top_k, group
        self.ranks, rank = (1, 0) if group is None else (pk.get_world_size(group), pk.get_rank(group))
        if experts % self.ranks:
            raise ValueError(f"{experts} experts cannot be shared equally by {self.ranks} ranks.")
        share = experts // self.ranks
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(make_expert(width, rank * share + index) for index in range(share))

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return rows if self.ranks == 1 else AllToAll.apply(rows, sent, received, self.group)

    def forward(self, tokens: Tensor) -> Tensor:
        scores, choices = self.router(tokens).float().topk(self.top_k)
        destinations, order = choices.flatten().sort(stable=True)
        outgoing = destinations.bincount(minlength=self.router.out_features).view(self.ranks, -1)
        incoming = self.exchange(outgoing, [1] * self.ranks, [1] * self.ranks)
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()

        arrived = self.exchange(tokens[order // self.top_k], sent, received)
        owners = torch.arange(len(self.experts), device=tokens.device).repeat(self.ranks)
        owners = owners.repeat_interleave(incoming.flatten())
        results = arrived.clone()  # Keeps the all-to-all in the graph even if no token arrived.
        for index, expert in enumerate(self.experts):
            if len(rows := (owners == index).nonzero().flatten()):
                results[rows] = expert(arrived[rows]).to(results.dtype)

        returned = self.exchange(results, received, sent)[order.argsort()].unflatten(0, (-1, self.top_k))
        return (returned * scores.softmax(-1).unsqueeze(-1).to(returned.dtype)).sum(1)
