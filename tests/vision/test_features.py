import warnings

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_kit import capture_features
from tests.helpers import lines_run


def small_net():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("indices", [None, 2, [0, -1], [1]], ids=str)
def test_equal_to_timm_on_vit_blocks(indices, device):
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=4).to(device).eval()
    x = torch.randn(2, 3, 32, 32, device=device)
    expected = model.forward_intermediates(
        x, indices=indices, return_prefix_tokens=True, output_fmt="NLC", intermediates_only=True
    )
    with capture_features(model, "blocks", indices) as features:
        output = model(x)
    for feature, (patches, prefix) in zip(features.values(), expected, strict=True):
        assert torch.equal(feature, torch.cat([prefix, patches], dim=1))
    assert torch.equal(output, model(x))


@pytest.mark.parametrize(
    ("layers", "indices", "names"),
    [(["2", "0"], None, ["2", "0"]), ("", [2, 0, 2], ["2", "0"]), ("1", None, ["1"]), (["2", "0"], 1, ["0"])],
)
def test_order_is_the_one_asked_for(layers, indices, names):
    model = small_net()
    with capture_features(model, layers, indices) as features:
        model(torch.randn(3, 4))
        assert list(features) == names


@pytest.mark.parametrize("detach", [False, True])
def test_safe_from_in_place_operations(detach):
    model, x = small_net(), torch.randn(8, 4)
    with capture_features(model, ["0"], detach=detach) as features:
        model(x)
    assert torch.equal(features["0"], model[0](x)) and features["0"].min() < 0
    assert features["0"].requires_grad != detach


def test_gradients_flow_to_and_through_a_feature():
    model, x = small_net(), torch.randn(8, 4)
    with capture_features(model, ["0"]) as features:
        loss = model(x).sum() + features["0"].square().sum()
    hidden = model[0](x)
    expected = torch.autograd.grad(
        model[2](hidden.relu()).sum() + hidden.square().sum(), [hidden, model[0].weight]
    )
    torch.testing.assert_close(torch.autograd.grad(loss, [features["0"], model[0].weight]), expected)


def test_backward_after_the_block_with_activation_checkpointing():
    model, x = small_net(), torch.randn(8, 4, requires_grad=True)
    with capture_features(model, ["0"]) as features:
        output = checkpoint(model, x, use_reentrant=False)
    actual = torch.autograd.grad(output.sum() + features["0"].sum(), x)
    torch.testing.assert_close(actual, torch.autograd.grad(model(x).sum() + model[0](x).sum(), x))


def test_tuple_output():
    model, x = nn.Sequential(nn.LSTM(4, 3)), torch.randn(5, 1, 4)
    with capture_features(model, ["0"]) as features:
        model(x)
    torch.testing.assert_close(features["0"], model(x))


def test_layer_that_never_ran_is_an_error_and_hooks_go():
    model = small_net()
    with (
        pytest.raises(RuntimeError, match="Nothing was captured from '2'"),
        capture_features(model, ["0", "2"]),
    ):
        model[0](torch.randn(1, 4))
    assert not has_hooks(model)


def test_hooks_go_after_an_exception_which_is_not_masked():
    model = small_net()
    with pytest.raises(ZeroDivisionError), capture_features(model, ""):
        assert has_hooks(model)
        raise ZeroDivisionError
    assert not has_hooks(model)


def test_features_of_an_earlier_batch_never_linger():
    class Branches(nn.ModuleList):
        def forward(self, x, branch):
            return self[branch](x)

    model = Branches(small_net())
    with pytest.raises(RuntimeError, match="from '0'"), capture_features(model, ["0", "2"]) as features:
        for branch in (0, 2):
            model(torch.randn(1, 4), branch)
            assert list(features) == [str(branch)]


def test_layer_that_runs_twice_warns():
    layer, x = nn.Linear(4, 4), torch.randn(1, 4)
    model = nn.Sequential(layer, layer)
    with (
        pytest.warns(UserWarning, match="'0' runs more than once"),
        capture_features(model, ["0"]) as features,
    ):
        output = model(x)
    assert torch.equal(features["0"], output)


@pytest.mark.slow
def test_model_first_compiled_inside_the_block():
    model = small_net()
    torch.compiler.reset()
    with capture_features(model, ["2", "0"]) as features:
        compiled = torch.compile(model, backend="eager")
        for x in torch.randn(2, 3, 4):
            compiled(x)
            assert list(features) == ["2", "0"]
            assert torch.equal(features["0"], nn.functional.linear(x, model[0].weight, model[0].bias))


@pytest.mark.parametrize(
    ("layers", "indices", "error", "message"),
    [
        (["blokcs"], None, ValueError, "no layer named 'blokcs'. Did you mean 'blocks'"),
        ([], None, ValueError, "layers is empty"),
        ("blocks", [3], ValueError, "-3 to 2"),
        ([0], None, TypeError, "got a int"),
        (nn.ReLU(), None, TypeError, "got a ReLU"),
    ],
)
def test_bad_arguments(layers, indices, error, message):
    model = nn.ModuleDict({"blocks": small_net()})
    with pytest.raises(error, match=message), capture_features(model, layers, indices):
        pass
    assert not has_hooks(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_in_the_backward_pass_leaves_the_features_alone(reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    with capture_features(model, ["0", "2"]) as features:
        out = checkpoint(model, torch.randn(2, 4, requires_grad=True), use_reentrant=reentrant)
        before = dict(features)
        out.sum().backward()
    assert list(features) == ["0", "2"] and all(features[name] is before[name] for name in before)


def test_a_feature_that_reentrant_checkpointing_cuts_from_the_graph_warns():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    model, x = Checkpointed(nn.Linear(4, 4)), torch.randn(2, 4, requires_grad=True)
    with pytest.warns(UserWarning, match="'0' runs without gradients"), capture_features(model, ["0"]):
        model(x)
    with warnings.catch_warnings(), capture_features(model, ["0"], detach=True):
        warnings.simplefilter("error")
        model(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_drops_its_padding_gives_padded_features():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[5], [3]])
    with torch.no_grad(), capture_features(encoder, "layers") as features:
        out = encoder(src=x, src_key_padding_mask=padding)
    assert torch.equal(features["layers.1"], out)
    expected = encoder.layers[0](x, src_key_padding_mask=padding)
    torch.testing.assert_close(features["layers.0"][~padding], expected[~padding])


def test_the_cost_grows_with_the_layers():
    def cost(count):
        model = nn.Sequential(*(nn.Identity() for _ in range(count)))
        names = [str(index) for index in reversed(range(count))]
        with capture_features(model, names) as features:
            lines = lines_run(lambda: model(torch.ones(1)))
        assert list(features) == names
        return lines

    assert cost(200) < 4.2 * cost(50)
