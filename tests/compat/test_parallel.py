"""Training loops that apex's DistributedDataParallel allowed, beside one process that sees every batch."""

import copy
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import precision_kit as pk
from precision_kit import amp
from precision_kit.compat.foreach_optimizers import FusedLAMB
from precision_kit.compat.normalization import create_syncbn_process_group
from precision_kit.compat.optimizers import FusedAdam
from precision_kit.compat.parallel import DistributedDataParallel
from tests.amp.toys import backward, batch
from tests.ranks import run_ranks


class Network(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.body, self.head = style, nn.Linear(4, 4), nn.Linear(4, 1)
        self.body.requires_grad_(style != "unfrozen later")
        self.pooler = nn.Linear(4, 1) if style in ("unused", "used by one rank") else None

    def forward(self, x, rank):
        for _ in range(2):
            if self.style == "checkpointed":
                x = checkpoint(self.body, x.requires_grad_(), use_reentrant=True)
            else:
                x = self.body(x)
        loss = self.head(x).pow(2).mean()
        if self.style == "used by one rank" and rank == 1:
            loss = loss + self.pooler(x).mean()
        return SimpleNamespace(loss=loss) if self.style == "opaque output" else loss


STYLES = [
    "plain",
    "unused",
    "used by one rank",
    "checkpointed",
    "frozen later",
    "unfrozen later",
    "two backward passes",
    "opaque output",
    "no_sync",
]


def trained(device, style, ranks, delay=None):
    torch.manual_seed(0)
    network = Network(style).to(device)
    optimizer = torch.optim.SGD(network.parameters(), 0.1, weight_decay=0.1)
    model = network
    if delay is not None:
        amp.initialize(network, optimizer, opt_level="O0", loss_scale=8)
        model = DistributedDataParallel(network, message_size=5, delay_allreduce=delay)
    send = backward if delay is not None else lambda loss, _: loss.backward()
    for step in range(4):
        if step == 2 and style.endswith("later"):
            network.body.requires_grad_(style == "unfrozen later")
        optimizer.zero_grad()
        for rank in ranks:
            x, y = batch(2 * step + rank, device).chunk(2)
            if style == "no_sync" and delay is not None:
                with model.no_sync():
                    send(model(y, rank), optimizer)
            losses = [model(x.clone(), rank)]
            if style == "two backward passes" or (style == "no_sync" and delay is None):
                losses.append(model(y, rank))
            for loss in losses:
                send(getattr(loss, "loss", loss) / len(ranks), optimizer)
        optimizer.step()
    return network.state_dict()


def loops(device):
    cases = itertools.product(STYLES, [False, True])
    return {
        (style, delay): (trained(device, style, [pk.get_rank()], delay), trained(device, style, [0, 1]))
        for style, delay in cases
    }


def frozen_teacher(device):
    teacher = nn.Linear(1, 1, bias=False, device=device).requires_grad_(False)
    teacher.weight.fill_(pk.get_rank() + 2)
    output = copy.deepcopy(DistributedDataParallel(teacher))(torch.ones(1, device=device))
    return output.item(), output.requires_grad, teacher.weight.requires_grad


def sparse_gradient(device):
    wrapped = DistributedDataParallel(nn.Embedding(3, 1, sparse=True, device=device))
    for _ in range(2):
        wrapped(torch.tensor([pk.get_rank()], device=device)).sum().backward()
    return wrapped.module.weight.grad.to_dense().flatten().tolist()


def overlaps(device, delay):
    """Whether each backward pass went through torch's buckets."""
    wrapped, seen = DistributedDataParallel(nn.Linear(1, 1, device=device), delay_allreduce=delay), []
    for _ in range(3):
        output = wrapped(torch.ones(1, device=device))
        seen.append(wrapped._late.overlapped)
        output.sum().backward()
    if pk.get_rank() == 0:  # Past the wrapper, one rank may work alone.
        wrapped.module(torch.ones(1, device=device)).sum().backward()
    return seen


def options(device):
    def gradient(wrapped, value):
        wrapped(torch.full((1, 1), value, dtype=torch.float16, device=device)).sum().backward()
        return wrapped.module.weight.grad.item()

    def twice(wrapped, value):
        first = gradient(wrapped, value)
        wrapped.zero_grad()
        return {first, gradient(wrapped, value)}

    def wrap(**options):
        model = nn.Linear(1, 1, bias=False, device=device, dtype=torch.float16)
        model.register_buffer("own", torch.zeros(1, device=device))
        nn.init.constant_(model.weight, rank + 1)
        return DistributedDataParallel(model, **options)

    rank = pk.get_rank()
    wrapped = wrap()
    wrapped.module.own.fill_(rank)
    results = {
        "averaged twice": [gradient(wrapped, 1 + 2 * rank) for _ in range(2)],
        "weight and buffer": [wrapped.module.weight.item(), wrapped.module.own.item()],
        "summed by a copy": twice(copy.deepcopy(wrap(gradient_average=False)), 1 + 2 * rank),
        "in fp32": twice(wrap(allreduce_always_fp32=True), 49152),
        "predivided": twice(wrap(gradient_predivide_factor=2, message_size=1), 49152),
    }
    wrapped, kept = wrap(), []
    for enable in (False, False, True) * 2:
        output = wrapped(torch.full((1, 1), 1 + 2 * rank, dtype=torch.float16, device=device))
        wrapped.enable_allreduce() if enable else wrapped.disable_allreduce()  # After the forward pass.
        output.sum().backward()
        kept.append(wrapped.module.weight.grad.item())
    return {**results, "kept": kept}


def clipped_with_experts(device, kind, dtype):
    """Returns the shared weight's clipped gradient. It was 3, rank 0's expert has 4, and rank 1's is idle."""
    shared, expert = (nn.Parameter(torch.ones(1, device=device, dtype=dtype)) for _ in range(2))
    pk.mark_experts(expert)
    optimizer = kind([shared, expert], betas=(0.0, 0.0), max_grad_norm=1.0)
    (3 * shared + (0 if pk.get_rank() else 4 * expert)).backward()
    optimizer.step()
    return optimizer.state[shared]["exp_avg"].item()


def on_each_rank(device):
    return {
        "loops": loops(device),
        "teacher": frozen_teacher(device),
        "sparse": sparse_gradient(device) if device.type == "cpu" else None,  # NCCL has no sparse sum.
        "overlaps": [overlaps(device, delay) for delay in (False, True)],
        "options": options(device),
        "clipped": [
            clipped_with_experts(device, kind, dtype)
            for kind, dtype in itertools.product([FusedLAMB, FusedAdam], [torch.float32, torch.float16])
        ],
        "group sizes": [pk.get_world_size(create_syncbn_process_group(n)) for n in (0, 1)],
    }


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, on_each_rank)


@pytest.mark.slow
def test_loops_match_one_process(ranks):
    for results in ranks:
        for case, (ours, expected) in results["loops"].items():
            torch.testing.assert_close(ours, expected, msg=lambda text, case=case: f"{case}: {text}")


def test_the_optimizers_clip_by_the_experts_of_all_ranks(ranks):
    assert [results["clipped"] for results in ranks] == [pytest.approx([3 / 5] * 4)] * 2


def test_a_frozen_model_is_broadcast(ranks):
    assert [results["teacher"] for results in ranks] == [(2, False, False)] * 2


def test_sparse_gradients(ranks):
    if ranks[0]["sparse"] is None:
        pytest.skip("NCCL has no sparse sum")
    assert [results["sparse"] for results in ranks] == [[1, 1, 0]] * 2


def test_a_regular_model_overlaps_from_its_second_pass(ranks):
    assert ranks[0]["overlaps"] == [[False, True, True], [False] * 3]


def test_options(ranks):
    for rank, results in enumerate(ranks):
        own = 1 + 2 * rank
        assert results["options"] == {
            "averaged twice": [2, 4],
            "weight and buffer": [1, rank],
            "summed by a copy": {4},
            "in fp32": {49152},
            "predivided": {49152},
            "kept": [own, 2 * own, 6, 6 + own, 6 + 2 * own, 12],
        }
        assert results["group sizes"] == [2, 1]


@pytest.mark.parametrize(
    "name", ["shared_param", "retain_allreduce_buffers", "gradient_average_split_factor"]
)
def test_refusals(name):
    with pytest.raises(ValueError, match=name):
        DistributedDataParallel(nn.Linear(1, 1), **{name: True})
