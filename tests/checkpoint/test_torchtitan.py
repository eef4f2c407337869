"""A checkpointer in torchtitan's form, on `torch.distributed.checkpoint`, over an optimizer with masters."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import precision_kit as pk
from tests.checkpoint.runs import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Container:
    """It has its optimizer make a state to load into, by a step on zero gradients, and keys that by name."""

    def __init__(self, model):
        self.adamw = torch.optim.AdamW(model.named_parameters(), lr=0.01)

    def state_dict(self):
        (group,) = self.adamw.param_groups
        if not self.adamw.state:
            rate, group["lr"] = group["lr"], 0.0
            for param in group["params"]:
                param.grad = torch.zeros_like(param)
            self.adamw.step()
            self.adamw.zero_grad()
            group["lr"] = rate
        flat = {}
        for name, param in zip(group["param_names"], group["params"], strict=True):
            flat |= {f"state.{name}.{key}": value for key, value in self.adamw.state[param].items()}
            flat |= {f"param_groups.{name}.{k}": v for k, v in group.items() if not k.startswith("param")}
        return flat

    def load_state_dict(self, flat):
        """The tensors have been loaded in place."""


def make(steps):
    model = nn.Linear(4, 4).bfloat16()
    container = Container(model)
    optimizer = pk.AmpOptimizer([container.adamw], model, dtype=torch.bfloat16)
    for _ in range(steps):
        model(torch.ones(4).bfloat16()).float().pow(2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer, {**model.state_dict(), "optimizer": container}


@pytest.mark.parametrize("loader", ["theirs", "ours"])
def test_a_resume_has_the_moments(tmp_path, loader):
    (first, saved, saving), (second, loaded, loading) = make(3), make(0)
    dcp.save(saving, checkpoint_id=tmp_path)
    if loader == "theirs":
        dcp.load(loading, checkpoint_id=tmp_path)
    else:
        pk.load_checkpoint(tmp_path, model=second, optimizer=loaded, trusted=True)
    assert saved.state_dict()["state"][0]["exp_avg"].any()
    assert_same(loaded.state_dict()["state"], saved.state_dict()["state"])
    assert_same(second.state_dict(), first.state_dict())
