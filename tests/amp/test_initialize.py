import collections
import copy
import inspect
import io
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import precision_kit as pk
from precision_kit import AmpOptimizer, amp
from precision_kit.amp.model import _device_type
from tests.amp.toys import LEVELS, Weight, backward, batch, masters, network, one_weight, scale, train
from tests.helpers import relative_error

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)


def dtypes_inside(model):
    seen = []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    return seen


@pytest.mark.parametrize(
    ("level", "options", "weight", "norm", "compute", "master", "start"),
    [
        ("O0", {}, FP32, FP32, FP32, FP32, 1),
        ("O1", {}, FP32, FP32, FP16, FP32, 65536),
        ("O2", {}, FP16, FP32, FP16, FP32, 65536),
        ("O3", {}, FP16, FP16, FP16, FP16, 1),
        ("O0", {"loss_scale": "dynamic", "max_loss_scale": 512}, FP32, FP32, FP32, FP32, 512),
        ("O1", {"cast_model_type": BF16}, FP32, FP32, BF16, FP32, 65536),
        ("O1", {"patch_torch_functions": False, "loss_scale": 8}, FP32, FP32, FP32, FP32, 8),
        ("O2", {"cast_model_type": BF16, "loss_scale": 1.0}, BF16, FP32, BF16, FP32, 1),
        ("O2", {"master_weights": "False", "loss_scale": "128.0"}, FP16, FP32, FP16, FP16, 128),
        ("O2", {"keep_batchnorm_fp32": "False"}, FP16, FP16, FP16, FP32, 65536),
        ("O3", {"keep_batchnorm_fp32": True, "master_weights": True}, FP16, FP32, FP16, FP32, 1),
    ],
)
def test_level_trains_like_fp32(device, level, options, weight, norm, compute, master, start):
    model, reference = network(device), network(device).double()
    optimizer, plain, params = sgd(model), sgd(reference), list(model.parameters())
    returned = amp.initialize(model, optimizer, opt_level=level, **options)
    assert returned[0] is model and returned[1] is optimizer
    assert (type(model), type(optimizer)) == (nn.Sequential, torch.optim.SGD)
    assert all(now is before for now, before in zip(model.parameters(), params, strict=True))
    assert (model[0].weight.dtype, model[1].weight.dtype, model[1].running_var.dtype) == (weight, norm, norm)
    assert (next(amp.master_params(optimizer)).dtype, scale()) == (master, start)
    seen, before = dtypes_inside(model), masters(optimizer)
    train(model, optimizer, range(8))
    for step in range(8):
        plain.zero_grad()
        ((reference(batch(step, device).double()) - 1).pow(2).mean() * 0.05).backward()
        plain.step()
    assert set(seen) == {compute} and model(batch(0, device)).dtype == FP32
    assert (masters(optimizer) - masters(plain)).norm() < 0.02 * (masters(plain) - before).norm()


def test_return_shapes():
    a, b = network(), network()
    models, optimizers = [a, b], [sgd(a), sgd(b)]
    returned = amp.initialize(models=models, optimizers=optimizers, opt_level="O2")
    assert returned[0] is models and returned[1] is optimizers
    alone = network()
    assert amp.initialize(alone) is alone


def test_disabled_changes_nothing():
    model = network().half()
    optimizer = sgd(model)
    assert amp.initialize(model, optimizer, enabled=False, opt_level="nonsense") == (model, optimizer)
    assert "forward" not in vars(model) and "step" not in vars(optimizer)
    loss = model(batch(0).half()).sum()
    with amp.scale_loss(loss, optimizer) as scaled:
        assert scaled is loss
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 0}})
    assert amp.state_dict() == {}


def test_disabled_call_for_another_model_leaves_training_alone():
    model, optimizer = one_weight("O2")
    amp.initialize(network(), enabled=False)
    backward(model(0.25), optimizer)
    optimizer.step()
    assert model.weight.item() == 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": "01"}, "'01'. Write 'O1', with the capital letter O"),
        ({"opt_level": "o2"}, "Write 'O2'"),
        ({"opt_level": None}, "'O0', 'O1', 'O2' or 'O3'"),
        ({"keep_batchnorm_fp32": False}, "keep_batchnorm_fp32=False.*use O2"),
        ({"master_weights": True}, "master_weights=True.*use O2"),
        ({"cast_model_type": FP16}, "float16.*use O2"),
        ({"opt_level": "O2", "patch_torch_functions": True}, "use opt_level='O1'"),
        ({"opt_level": "O2", "master_weights": "no"}, "True, False"),
        ({"opt_level": "O2", "cast_model_type": torch.int8}, "float dtype"),
        ({"opt_level": "O2", "loss_scale": "auto"}, "'dynamic' or a number"),
        ({"opt_level": "O2", "loss_scale": 0}, "positive"),
        ({"opt_level": "O2", "num_losses": 0}, "at least 1"),
        ({"opt_level": "O2", "min_loss_scale": 8, "max_loss_scale": 4}, "swap"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = network()
    optimizer = sgd(model)
    with pytest.raises(ValueError, match=message):
        amp.initialize(model, optimizer, **options)
    assert model[0].weight.dtype == FP32 and "step" not in vars(optimizer)
    assert amp._amp_state.opt_properties is None


def test_bad_objects():
    model = network()
    with pytest.raises(RuntimeError, match="wrap it afterwards"):
        amp.initialize(nn.DataParallel(network()))
    with pytest.raises(RuntimeError, match=r"0\.weight is already torch\.float16"):
        amp.initialize([model, network().half()], opt_level="O2")
    with pytest.raises(TypeError, match="SGD"):
        amp.initialize(sgd(model), model)
    with pytest.raises(TypeError, match="Optimizer, got generator"):
        amp.initialize(model, model.parameters(), opt_level="O2")
    with pytest.raises(RuntimeError, match="plain optimizer"):
        amp.initialize(model, pk.AmpOptimizer(sgd(model)), opt_level="O2")
    assert model[0].weight.dtype == FP32
    _, optimizer = amp.initialize(model, sgd(model))
    with pytest.raises(RuntimeError, match="only once"):
        amp.initialize(model, optimizer)
    with pytest.raises(AttributeError, match=r"does not provide amp\.lists\."):
        amp.lists()


def test_hard_override_turns_errors_into_warnings():
    amp._amp_state.hard_override = True
    with pytest.warns(UserWarning, match="master_weights"):
        amp.initialize(network(), master_weights=False)
    with pytest.warns(UserWarning, match="already torch.float16"):
        amp.initialize(network().half(), opt_level="O2")


def test_second_call_replaces_the_casts_and_scalers():
    model = network()
    seen = dtypes_inside(amp.initialize(model, opt_level="O1", num_losses=2))
    _, optimizer = amp.initialize(model, sgd(model), opt_level="O0")
    train(model, optimizer, [0])
    assert seen == [FP32] and list(amp.state_dict()) == ["loss_scaler0"]


def test_o1_patches_nothing():
    before = (torch.matmul, nn.functional.linear, torch.Tensor.matmul)
    model = amp.initialize(network())
    model(batch(0))
    assert before == (torch.matmul, nn.functional.linear, torch.Tensor.matmul)
    assert network()(batch(0)).dtype == FP32


def test_o1_weight_used_under_no_grad_first_still_gets_a_gradient():
    class Twice(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                x = super().forward(x)
            return super().forward(x)

    model = amp.initialize(Twice(4, 4))
    model(batch(0)).sum().backward()
    assert model.weight.grad is not None


def test_autocast_device():
    with FakeTensorMode():
        mixed = nn.ParameterList([torch.empty(1), torch.empty(1, device="cuda")])
    assert (_device_type(mixed), _device_type(network())) == ("cuda", "cpu")


def test_containers_keep_their_types():
    Pair = collections.namedtuple("Pair", "x ids")

    class Images:
        def __init__(self, pixels):
            self.pixels = pixels

        def to(self, dtype):
            return Images(self.pixels.to(dtype))

    class Model(nn.Linear):
        def forward(self, pair, images, *, steps):
            assert (pair.x.dtype, pair.ids.dtype, images[0].pixels.dtype) == (FP16, torch.int64, FP16)
            return collections.OrderedDict(y=Pair(super().forward(pair.x), pair.ids), steps=steps)

    model = amp.initialize(Model(4, 2), opt_level="O2")
    output = model.forward(Pair(batch(0).double(), torch.arange(3)), [Images(batch(1))], steps=range(3))
    assert type(output) is collections.OrderedDict and output["steps"] == range(3)
    assert (output["y"].x.dtype, output["y"].ids.dtype) == (FP32, torch.int64)
    assert list(inspect.signature(model.forward).parameters) == ["pair", "images", "steps"]


@pytest.mark.parametrize("level", LEVELS)
def test_cast_model_outputs(level):
    assert amp.initialize(network(), opt_level=level, cast_model_outputs=FP16)(batch(0)).dtype == FP16


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_runs_its_own_weights(device, level, duplicate):
    model = network(device)
    train(*amp.initialize(model, sgd(model), opt_level=level), range(2))
    twin, x = duplicate(model), batch(0, device)
    expected = model(x)
    nn.init.zeros_(model[3].weight)
    assert torch.equal(twin(x), expected) and not torch.equal(model(x), expected)


def test_a_data_parallel_replica_runs_its_own_weights():
    model = amp.initialize(nn.Linear(4, 1, bias=False), opt_level="O2")
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros_like(model.weight), None
    assert not replica(batch(0)).any() and model(batch(0)).all()


@pytest.mark.cuda
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_data_parallel(level):
    model = amp.initialize(nn.Linear(4, 3).cuda(), opt_level=level)
    wrapped = nn.DataParallel(model, [0, torch.cuda.device_count() - 1])
    torch.testing.assert_close(wrapped(batch(0, "cuda")), model(batch(0, "cuda")), atol=2e-3, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compiles_as_one_graph(level):
    model, x = amp.initialize(network(), opt_level=level), batch(0)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_exports(level):
    model, x = amp.initialize(network(), opt_level=level).eval(), batch(0)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model():
    model, x = nn.Linear(4, 1), batch(0)
    scripted = amp.initialize(torch.jit.script(copy.deepcopy(model)), opt_level="O2")
    assert torch.equal(scripted(x), model.half()(x.half()).float())


def test_forward_set_on_the_instance_is_kept():
    model = nn.Linear(4, 1)
    model.forward = lambda x: nn.Linear.forward(model, x) * 0
    output = amp.initialize(model, opt_level="O2")(batch(0))
    assert output.dtype == FP32 and not output.any()


def test_state_dict_is_fp32_and_allows_extra_state():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"epoch": 3}

    model = amp.initialize(Extra(4, 1), opt_level="O2")
    state = nn.ModuleDict({"sibling": nn.Linear(1, 1).half(), "model": model}).state_dict()
    assert (state["model.weight"].dtype, state["sibling.weight"].dtype) == (FP32, FP16)
    assert torch.equal(state["model.weight"], model.weight) and state["model._extra_state"] == {"epoch": 3}
    assert model.state_dict(keep_vars=True)["weight"] is model.weight


def test_batch_norm_is_never_rounded():
    model = network()
    nn.init.constant_(model[1].running_var, 1e6 + 1)
    amp.initialize(model, opt_level="O2")
    assert (model[1].running_var == 1e6 + 1).all()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("built", ["before", "after"])
def test_schedulers_do_not_warn(level, built):
    model = network()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.01, eps=1e-4)  # It has state from the start.
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)] if built == "before" else []
    amp.initialize(model, optimizer, opt_level=level)
    schedulers = schedulers or [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for factor in (float("inf"), 0.05):
            train(model, optimizer, [0], factor)
            schedulers[0].step()
    assert optimizer.param_groups[0]["lr"] == 0.0025
    assert all(optimizer.state[param]["sum"].dtype == param.dtype for param in amp.master_params(optimizer))


def test_a_model_halved_for_export_at_o1_is_saved_in_half():
    assert amp.initialize(network()).half().state_dict()["0.weight"].dtype == FP16


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["ModelEma", "ModelEmaV2", "ModelEmaV3"])
def test_timms_moving_averages_follow_a_half_model_in_fp32(device, name):
    model = amp.initialize(Weight().to(device), opt_level="O2")
    average = getattr(pytest.importorskip("timm.utils"), name)(model, decay=0.9999)
    nn.init.constant_(model.weight, 2.0)
    for _ in range(100):  # Each of these steps is too small for fp16.
        average.update(model)
    module = average.ema if name == "ModelEma" else average.module
    assert module.state_dict()["weight"].item() == pytest.approx(2 - 0.9999**100, abs=1e-5)
    assert module.weight.item() == pytest.approx(2 - 0.9999**100, abs=2**-11)


def test_writes_into_the_state_dict_reach_a_half_model_and_its_files_stay_plain(tmp_path):
    model = amp.initialize(nn.Linear(2, 2), opt_level="O2")
    state = model.state_dict()
    state["weight"].data.fill_(3)
    state["weight"][0].zero_()
    (state["weight"] * 1).fill_(7)
    copy.deepcopy(state)["weight"].fill_(7)
    assert model.weight.tolist() == [[0, 0], [3, 3]]
    model.weight.data[1, 1] = 5
    torch.save(model.state_dict(), tmp_path / "model.pt")
    stored = torch.load(tmp_path / "model.pt", weights_only=True)["weight"]
    assert (type(stored), stored.dtype, stored.tolist()) == (torch.Tensor, FP32, [[0, 0], [3, 5]])


def test_o1_refuses_the_half_weights_that_o2_left():
    model = amp.initialize(network(), opt_level="O2")
    with pytest.raises(RuntimeError, match=r"already torch\.float16"):
        amp.initialize(model, sgd(model), opt_level="O1")


def test_lazy_layers_are_refused_before_any_change():
    model = nn.LazyLinear(1)
    with pytest.raises(RuntimeError, match="Run one batch"):
        amp.initialize(model, sgd(model), opt_level="O2")
    assert model.weight.dtype == FP32 and amp._amp_state.opt_properties is None


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("options", [{"opt_level": "O3"}, {"opt_level": "O1", "loss_scale": 2}])
def test_a_later_call_leaves_an_optimizer_its_loss_scale(with_optimizer, options):
    model, optimizer = one_weight("O2")
    teacher = network()
    amp.initialize(teacher, sgd(teacher) if with_optimizer else None, **options)
    backward(model(2.0**-26), optimizer)
    assert next(amp.master_params(optimizer)).grad.item() == 2.0**-26
    assert with_optimizer or amp.state_dict() == {"loss_scaler0": {"loss_scale": 65536.0, "unskipped": 1}}


@pytest.mark.parametrize("interface", ["amp", "native"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
def test_an_eps_that_vanishes_in_fp16_does_not_ruin_weights_without_masters(device, kind, interface):
    def build():
        model = Weight().to(device)
        if interface == "amp":
            return amp.initialize(model, kind(model.parameters(), 2.0**-6), opt_level="O3")
        inner = kind(model.half().parameters(), 2.0**-6)
        return model, pk.AmpOptimizer(inner, master_weights=False, loss_scale=8)

    (model, optimizer), exact = build(), Weight().double()
    reference = kind(exact.parameters(), 2.0**-6)
    for gradient in (0.0, 2.0**-13, 0.0, 2.0**-13):
        backward(model(gradient), optimizer) if interface == "amp" else optimizer.backward(model(gradient))
        exact(gradient).backward()
        for each in (optimizer, reference):
            each.step()
            each.zero_grad()
        states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        model, optimizer = build()
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    assert exact.weight.item() < 0.98 and model.weight.item() == pytest.approx(exact.weight.item(), abs=1e-3)


@pytest.mark.parametrize("options", [{}, {"cast_model_type": BF16}, {"opt_level": "O2"}])
def test_lstm(device, options):
    model, x = nn.LSTM(4, 4).to(device), batch(0, device).view(8, 2, 4)
    reference = copy.deepcopy(model).double()
    reference(x.double())[0].mean().backward()
    _, optimizer = amp.initialize(model, sgd(model), **options)
    backward(model(x)[0].mean(), optimizer)
    assert torch.backends.mkldnn.enabled
    assert relative_error(next(amp.master_params(optimizer)).grad, reference.weight_ih_l0.grad) < 0.05


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("native", [False, True])
def test_a_later_group_that_lists_a_parameter_twice_is_refused_whole(native):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD([model.weight], lr=1)
    if native:
        optimizer = AmpOptimizer(optimizer, model.half())
    else:
        amp.initialize(model, optimizer, opt_level="O2")
    with pytest.raises(ValueError, match="twice"):
        optimizer.add_param_group({"params": [model.bias, model.bias]})
    optimizer.add_param_group({"params": [model.bias]})
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 1]
