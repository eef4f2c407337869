import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import precision_kit as pk


def markov_text(rows):
    """Sequences from a fixed random bigram model of 16 letters, so that the loss has a floor."""
    table, tokens = (2 * torch.randn(16, 16)).softmax(1), [torch.randint(16, (rows,))]
    for _ in range(16):
        tokens.append(torch.multinomial(table[tokens[-1]], 1)[:, 0])
    return torch.stack(tokens, 1)


@pytest.mark.slow
def test_200_steps_end_within_one_percent_of_the_float_run(device):
    text = markov_text(1000).to(device)
    block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    start = nn.ModuleDict({"embed": nn.Embedding(16, 32), "block": block, "head": nn.Linear(32, 16)})
    start.requires_grad_(False).block.requires_grad_()  # All the learning is in the int8 layers.
    mask = nn.Transformer.generate_square_subsequent_mask(16, device)

    def loss(model, rows):
        logits = model.head(model.block(model.embed(rows[:, :-1]), mask, is_causal=True))
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    def held_out_loss(config):
        model = copy.deepcopy(start).to(device)
        if config:
            pk.convert_to_int8(model, config=config)
        optimizer = torch.optim.AdamW(model.block.parameters(), 3e-3)
        for batch in text[200:].split(4):
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss(model, text[:200]).item()

    expected = held_out_loss(None)
    assert expected < 0.7 * loss(start.to(device), text[:200])
    for config in (pk.Int8Config(), pk.Int8Config(grad_weight=True)):
        assert abs(held_out_loss(config) / expected - 1) < 0.01


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("where", ["input", "output gradient"])
@pytest.mark.parametrize("grad_weight", [False, True])
def test_a_value_that_is_not_finite_skips_the_step(bad, where, grad_weight, device):
    layer = pk.Int8Linear(8, 8, bias=False, device=device, config=pk.Int8Config(grad_weight=grad_weight))
    optimizer = pk.AmpOptimizer(torch.optim.SGD(layer.parameters(), 0.1), loss_scale=1.0)
    for spoiled in (True, False):
        tensors = {name: torch.randn(4, 8, device=device) for name in ("input", "output gradient")}
        tensors[where][1, 2] = bad if spoiled else 1
        before = layer.weight.detach().clone()
        with optimizer.autocast():
            loss = (layer(tensors["input"]) * tensors["output gradient"]).sum()
        optimizer.backward(loss)
        optimizer.step()
        assert optimizer.step_was_skipped == torch.equal(layer.weight, before) == spoiled
        optimizer.zero_grad()
