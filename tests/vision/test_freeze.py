import copy
import inspect
import pickle

import pytest
import timm
import torch
import torchvision
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torch.nn.utils import parametrize, prune

import precision_kit as pk
from tests.vision.norms import with_statistics

MODELS = {
    "resnet18": lambda: timm.create_model("resnet18"),
    "efficientnet_b0": lambda: timm.create_model("efficientnet_b0"),
    "regnety_002": lambda: timm.create_model("regnety_002"),
    "regnety_002 with SyncBatchNormAct": lambda: convert_sync_batchnorm(timm.create_model("regnety_002")),
    "torchvision mobilenet_v3_small": lambda: torchvision.models.mobilenet_v3_small(dropout=0),
}


class Tagged(nn.BatchNorm2d):
    tag = "a subclass that leaves forward alone"


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def frozen_names(model):
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, pk.FrozenBatchNorm2d)]


def assert_same_state(actual, expected):
    assert list(actual.state_dict()) == list(expected.state_dict())
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def stages():
    return nn.ModuleDict(
        {name: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(2)) for name in ("layer1", "layer10")}
    )


@pytest.mark.parametrize("name", MODELS)
def test_frozen_model_equals_eval_mode_and_unfreezes_to_the_original(name, device):
    live = with_statistics(MODELS[name]()).to(device).eval()
    model, x = copy.deepcopy(live), torch.randn(2, 3, 32, 32, device=device)
    assert pk.freeze_batch_norm_2d(model) is model
    assert not any(isinstance(module, (nn.BatchNorm2d, nn.SyncBatchNorm)) for module in model.modules())
    torch.testing.assert_close(model.train()(x), live(x), rtol=0, atol=1e-4)
    assert_same_state(model, live)
    model.load_state_dict(live.state_dict())
    live.load_state_dict(model.state_dict())

    assert pk.unfreeze_batch_norm_2d(model) is model
    assert repr(model) == repr(live)
    assert_same_state(model, live)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4, eps=1e-3, momentum=None),
        lambda: nn.BatchNorm2d(4, affine=False),
        lambda: nn.BatchNorm2d(4).requires_grad_(False).eval(),
        lambda: nn.SyncBatchNorm(4, momentum=0.3, process_group="a group").eval(),
        lambda: BatchNormAct2d(4, act_layer=nn.PReLU),
        lambda: Tagged(4),
        pytest.param(
            lambda: nn.BatchNorm2d(4, bias=False),
            marks=pytest.mark.skipif(
                "bias" not in inspect.signature(nn.BatchNorm2d).parameters,
                reason="this torch has no bias=False",
            ),
        ),
    ],
)
def test_round_trip_of_a_root_norm(make):
    norm, x = with_statistics(make()), torch.randn(3, 4, 2, 2)
    before = copy.deepcopy(norm)
    frozen = pk.freeze_batch_norm_2d(norm)
    assert isinstance(frozen, pk.FrozenBatchNorm2d) and type(norm) is type(before)
    assert_same_state(frozen, before)
    assert torch.equal(frozen(x), copy.deepcopy(before).eval()(x))

    thawed = pk.unfreeze_batch_norm_2d(pickle.loads(pickle.dumps(frozen)))
    assert type(thawed) is type(before) and vars(thawed).keys() == vars(before).keys()
    assert all(getattr(thawed, key) == value for key, value in vars(before).items() if key[0] != "_")
    assert [p.requires_grad for p in thawed.parameters()] == [p.requires_grad for p in before.parameters()]
    assert torch.equal(thawed(x), before(x))
    assert_same_state(thawed, before)
    assert_same_state(frozen, norm)


def test_torch_sync_conversion_of_a_fused_layer_is_frozen_as_it_runs():
    # torch's converter keeps `act` as a child and never calls it.
    norm = nn.SyncBatchNorm.convert_sync_batchnorm(with_statistics(BatchNormAct2d(4))).eval()
    x = torch.randn(2, 4, 3, 3)
    assert torch.equal(pk.freeze_batch_norm_2d(norm)(x), norm(x))


def test_optimizer_from_before_the_freeze_trains_again_after_unfreezing():
    model = nn.Sequential(nn.BatchNorm2d(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    pk.freeze_batch_norm_2d(model)[0].bias.fill_(5)
    assert not list(model.parameters())
    pk.unfreeze_batch_norm_2d(model.float())(torch.randn(1, 2, 2, 2)).sum().backward()
    optimizer.step()
    assert model[0].bias.tolist() == [1, 1]


@pytest.mark.parametrize("cast_first", [True, False])
def test_unfrozen_layer_has_the_dtype_and_device_of_the_model(cast_first, device):
    norm = with_statistics(nn.BatchNorm2d(4))
    expected = copy.deepcopy(norm).to(device, torch.float16)
    frozen = pk.freeze_batch_norm_2d(norm.half() if cast_first else norm).to(device, torch.float16)
    assert frozen.weight.dtype == torch.float32
    thawed = pk.unfreeze_batch_norm_2d(frozen)
    assert_same_state(thawed, expected)
    assert thawed.weight.requires_grad and not thawed.running_mean.requires_grad


@pytest.mark.parametrize("assign", [True, False])
def test_meta_model(assign):
    live = with_statistics(nn.BatchNorm2d(4))
    frozen = pk.freeze_batch_norm_2d(nn.BatchNorm2d(4, device="meta"))
    assert all(buffer.is_meta for buffer in frozen.buffers())
    (frozen if assign else frozen.to_empty(device="cpu")).load_state_dict(live.state_dict(), assign=assign)
    assert_same_state(pk.unfreeze_batch_norm_2d(frozen), live)


def test_one_norm_under_two_names():
    model = stages()
    model.layer10[1] = model.layer1[1]
    pk.freeze_batch_norm_2d(model, ["layer10"])
    assert frozen_names(model) == ["layer1.1", "layer10.1"] and model.layer10[1] is model.layer1[1]
    pk.unfreeze_batch_norm_2d(model)
    assert not frozen_names(model) and model.layer10[1] is model.layer1[1]


def test_hooks_are_kept_and_can_still_be_removed():
    model, calls = nn.Sequential(nn.BatchNorm2d(2)), []
    with model[0].register_forward_hook(lambda layer, *_: calls.append(layer)):
        pk.freeze_batch_norm_2d(model)(torch.ones(1, 2, 1, 1))
    model(torch.ones(1, 2, 1, 1))
    assert calls == [model[0]]


@pytest.mark.parametrize("match", [["layer1"], {"layer1"}, {"layer1": 0}, "layer1", ("layer1.1",)], ids=str)
def test_module_match_selects_a_subtree(match):
    assert frozen_names(pk.freeze_batch_norm_2d(stages(), match)) == ["layer1.1"]


def test_module_match_with_a_name_for_the_root_or_empty():
    assert frozen_names(pk.freeze_batch_norm_2d(stages(), ["trunk.layer10"], "trunk")) == ["layer10.1"]
    assert frozen_names(pk.freeze_batch_norm_2d(stages(), {})) == ["layer1.1", "layer10.1"]


def test_bad_arguments():
    model = stages()
    with pytest.raises(ValueError, match=r"'layr1', which names no module. Did you mean 'layer1'"):
        pk.freeze_batch_norm_2d(model, ["layer10", "layr1"])
    with pytest.raises(TypeError, match="got a Sequential"):
        pk.freeze_batch_norm_2d(model, [model.layer1])
    with pytest.raises(TypeError, match="got dict"):
        pk.freeze_batch_norm_2d({})
    assert not frozen_names(model)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(2), r"\(Doubling\): it has its own forward"),
        (lambda: nn.BatchNorm2d(2, track_running_stats=False), "track_running_stats=False"),
        (nn.LazyBatchNorm2d, "Run the model once"),
        (lambda: prune.identity(nn.BatchNorm2d(2), "weight"), "pruned"),
        (
            lambda: parametrize.register_parametrization(nn.BatchNorm2d(2), "weight", nn.ReLU()),
            "parametrized",
        ),
    ],
)
def test_refused_by_name_before_anything_changes(make, reason):
    model = stages()
    model.layer10[1] = make()
    with pytest.raises(ValueError, match=f"Cannot freeze 'layer10.1' .*{reason}"):
        pk.freeze_batch_norm_2d(model)
    assert not frozen_names(model)
    assert frozen_names(pk.freeze_batch_norm_2d(model, ["layer1"])) == ["layer1.1"]


@pytest.mark.filterwarnings("error")
def test_finding_no_norm_warns_and_freezing_twice_does_not():
    pk.freeze_batch_norm_2d(pk.freeze_batch_norm_2d(stages()))
    with pytest.warns(UserWarning, match="Nothing was frozen: this BatchNorm1d"):
        pk.freeze_batch_norm_2d(nn.BatchNorm1d(2))
    with pytest.warns(UserWarning, match="Nothing was frozen: module_match"):
        pk.freeze_batch_norm_2d(stages(), ["layer1.0"])
    with pytest.warns(UserWarning, match="Nothing was unfrozen"):
        pk.unfreeze_batch_norm_2d(stages())


@pytest.mark.parametrize(
    ("frozen_class", "live_class"),
    [
        (pk.FrozenBatchNorm2d, nn.BatchNorm2d),
        (torchvision.ops.FrozenBatchNorm2d, nn.BatchNorm2d),
        (FrozenBatchNormAct2d, BatchNormAct2d),
    ],
)
def test_layer_that_was_built_frozen_unfreezes(frozen_class, live_class):
    live, frozen, x = with_statistics(live_class(4, eps=0.1)), frozen_class(4, 0.1), torch.randn(2, 4, 3, 3)
    live.num_batches_tracked.zero_()
    frozen.load_state_dict(live.state_dict())
    thawed = pk.unfreeze_batch_norm_2d(frozen)
    assert repr(thawed) == repr(live) and thawed.weight.requires_grad
    assert torch.equal(thawed(x), live(x))
    assert_same_state(thawed, live)


def test_unknown_frozen_forward_is_not_unfrozen():
    class Clamping(torchvision.ops.FrozenBatchNorm2d):
        def forward(self, x):
            return super().forward(x).clamp(0, 1)

    with pytest.raises(ValueError, match=r"Cannot unfreeze '0' \(Clamping\)"):
        pk.unfreeze_batch_norm_2d(nn.Sequential(Clamping(2)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_optimizer_trains_the_layers_again_after_a_cast_while_frozen(dtype):
    model = nn.Sequential(nn.BatchNorm2d(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    pk.unfreeze_batch_norm_2d(pk.freeze_batch_norm_2d(model).to(dtype))
    model(torch.randn(1, 2, 2, 2, dtype=dtype)).sum().backward()
    optimizer.step()
    assert model[0].bias.dtype == dtype and model[0].bias.tolist() == [-1, -1]
