import contextlib
import itertools
import math

import pytest
from torch.nn.parallel import DistributedDataParallel

import precision_kit as pk
from tests.amp.toys import LEVELS, backward, one_weight, scale
from tests.ranks import run_ranks


def accumulate(device, level, no_sync, delay, bucket_views):
    """The ranks' gradients are 1/16 and 3/16, in each of two micro-batches."""
    model, optimizer = one_weight(level, device)
    model.weight.data.add_(pk.get_rank())  # DDP's broadcast must reach the master.
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=bucket_views)
    for step in range(3):
        optimizer.zero_grad()
        gradient = (1 + 2 * pk.get_rank()) / 16
        with wrapped.no_sync() if no_sync else contextlib.nullcontext():
            first = math.inf if (step, pk.get_rank()) == (1, 1) else gradient * 1.5
            backward(wrapped(first), optimizer, delay_unscale=delay)
        backward(wrapped(gradient * 0.5), optimizer)
        optimizer.step()
    return model.weight.item(), scale()


def expert_overflow(device):
    model, optimizer = one_weight("O2", device)
    pk.mark_experts(model)
    backward(model(math.inf if pk.get_rank() == 1 else 0.25), optimizer)
    optimizer.step()
    return model.weight.item(), scale()


def on_each_rank(device):
    cases = itertools.product(LEVELS, *[[False, True]] * 3)
    return {case: accumulate(device, *case) for case in cases} | {("O2", "expert"): expert_overflow(device)}


@pytest.mark.slow
def test_ranks_agree_with_one_process():
    for results in run_ranks(2, on_each_rank):
        assert results.pop(("O2", "expert")) == (1, 32768)
        assert results == {case: (0.5, 32768 if case[0] in ("O1", "O2") else 1) for case in results}
