import copy

import pytest
import torch
from torch.optim import LBFGS, SGD

import precision_kit as pk
from tests.optim.toys import assert_identical, batch, mlp, ones, snapshot


def closure_for(model, optimizer, factors=()):
    factors = iter(factors)

    def closure():
        optimizer.zero_grad()
        loss = (model(batch(model, 0)).float() - 1).pow(2).mean() * next(factors, 1)
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize(
    "make", [SGD, lambda params: LBFGS(params, max_iter=4, line_search_fn="strong_wolfe")]
)
def test_a_closure_gives_the_plain_optimizers_result(device, make):
    ours = mlp(device)
    theirs = copy.deepcopy(ours)
    optimizer = pk.AmpOptimizer(make(ours.parameters()), dtype=torch.float32)
    reference = make(theirs.parameters())
    for _ in range(2):
        assert optimizer.step(closure_for(ours, optimizer)) == reference.step(closure_for(theirs, reference))
    assert_identical(ours.state_dict(), theirs.state_dict())


def test_lbfgs_sees_each_trial_point_through_the_masters(device):
    model = mlp(device, torch.bfloat16)
    optimizer = pk.AmpOptimizer(LBFGS(model.parameters(), max_iter=10), dtype=torch.bfloat16)
    closure = closure_for(model, optimizer)
    assert optimizer.step(closure).item() > 20 * closure().item()


@pytest.mark.parametrize("factors", [[torch.nan], [1, 1, torch.inf]])
def test_an_overflow_in_any_evaluation_undoes_the_step(device, factors):
    model = mlp(device, torch.bfloat16)
    optimizer = pk.AmpOptimizer(LBFGS(model.parameters(), max_iter=4), dtype=torch.bfloat16)
    optimizer.step(closure_for(model, optimizer))
    before = snapshot(model, optimizer)
    optimizer.step(closure_for(model, optimizer, factors))
    assert optimizer.step_was_skipped
    after = snapshot(model, optimizer)
    for state in (before, after):  # LBFGS pads this list with None, which cannot be compared as a tensor.
        state[1][0]["al"] = [value for value in state[1][0]["al"] if value is not None]
    assert_identical(after, before)


def test_a_closure_is_refused_under_loss_scaling():
    _, optimizer = ones("cpu")
    with pytest.raises(ValueError, match="loss_scale=1"):
        optimizer.step(lambda: pytest.fail("the closure must not run"))
