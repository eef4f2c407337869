"""Finding what in a file belongs to what in the run, and refusing what does not fit."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import precision_kit as pk
from tests.checkpoint.runs import assert_same, build, network, refused, state_of, trained
from tests.checkpoint.test_resume import int8_network, plain_run, plain_steps


def wrap_inside(wrap):
    def wrapped(model):
        model[0], model[1] = wrap(model[0]), wrap(model[1])
        return model

    return wrapped


def compiled(model):
    return torch.compile(model, backend="eager")


WRAPPERS = [
    lambda model: model,
    nn.DataParallel,
    compiled,
    lambda model: compiled(nn.DataParallel(model)),
    wrap_inside(compiled),
    wrap_inside(nn.DataParallel),
    wrap_inside(checkpoint_wrapper),
]


@pytest.mark.parametrize("wrap_saved", WRAPPERS)
def test_wrappers_on_either_side_do_not_matter(tmp_path, wrap_saved):
    first = trained("fp32")
    expected = state_of(first)
    first["model"] = wrap_saved(first["model"])
    pk.save_checkpoint(tmp_path / "ours.pt", **first)
    assert list(torch.load(tmp_path / "ours.pt")["model"]) == list(expected["model"])
    torch.save(first["model"].state_dict(), tmp_path / "bare.pt")
    for wrap in WRAPPERS:
        for name, parts in (("ours.pt", ["model", "optimizer"]), ("bare.pt", ["model"])):
            run = build("fp32", seed=1)
            wrapped = wrap(nn.Sequential(*run["model"]))
            pk.load_checkpoint(tmp_path / name, **{part: run[part] for part in parts} | {"model": wrapped})
            assert_same([state_of(run)[part] for part in parts], [expected[part] for part in parts])


def test_a_child_that_is_really_called_module_keeps_its_name(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        model.module = nn.Linear(2, 2)
        return model

    first, second = make(), make()
    pk.save_checkpoint(tmp_path / "a.pt", model=nn.DataParallel(first))
    pk.load_checkpoint(tmp_path / "a.pt", model=nn.DataParallel(second))
    assert_same(second.cpu().state_dict(), first.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_matching_no_key_is_an_error(tmp_path, strict):
    pk.save_checkpoint(tmp_path / "a.pt", model=nn.ModuleDict({"other": network()}), epoch=3)
    refused(tmp_path / "a.pt", trained(), "none of its keys", strict=strict)


def test_missing_and_unexpected_keys(tmp_path):
    first, model = network(), network()
    first.old, model.new = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    pk.save_checkpoint(tmp_path / "a.pt", model=first)
    refused(tmp_path / "a.pt", {"model": model}, "lacks new.weight, and the model lacks old.weight.*strict=")
    result = pk.load_checkpoint(tmp_path / "a.pt", model=model, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["new.weight"], ["old.weight"])
    assert torch.equal(model[3].weight, first[3].weight)


@pytest.mark.parametrize("strict", [True, False])
def test_a_wrong_shape_in_the_last_layer_changes_nothing(tmp_path, strict):
    model = network()
    model[3] = nn.Linear(16, 5)
    pk.save_checkpoint(tmp_path / "a.pt", **trained("fp32", seed=1, model=model))
    refused(
        tmp_path / "a.pt", trained(), r"3.weight has shape \(5, 16\) in the file and \(4, 16\)", strict=strict
    )


def test_modules_that_adapt_what_they_load_still_can(tmp_path):
    old = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), nn.BatchNorm1d(2))
    state = {
        key.replace("parametrizations.weight.original0", "weight_g").replace(
            "parametrizations.weight.original1", "weight_v"
        ): value + 1
        for key, value in old.state_dict().items()
        if "num_batches" not in key
    }
    torch.save(state, tmp_path / "a.pt")
    pk.load_checkpoint(tmp_path / "a.pt", model=old)
    assert torch.equal(old[0].parametrizations.weight.original1, state["0.weight_v"])


def test_a_hook_that_resizes_its_module_does_so_only_in_a_load_that_fits(tmp_path):
    def resize(module, state, prefix, *_):
        module.table = module.table.new_empty(state[f"{prefix}table"].shape)

    model = nn.Sequential(compiled(nn.Identity()))
    inner = model[0]._orig_mod
    inner.register_buffer("table", torch.zeros(2))
    inner.register_load_state_dict_pre_hook(resize)
    torch.save({"0.table": torch.ones(3), "other": torch.ones(1)}, tmp_path / "a.pt")
    refused(tmp_path / "a.pt", {"model": model}, "the model lacks other")
    pk.load_checkpoint(tmp_path / "a.pt", model=model, strict=False)
    assert inner.table.tolist() == [1, 1, 1]


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_lazy_modules_and_extra_state(tmp_path):
    first = nn.Sequential(nn.Linear(3, 2), Counting(2, 2), nn.Linear(2, 2))
    second = nn.Sequential(nn.LazyLinear(2), Counting(2, 2))
    first[1].calls = 7
    with pytest.raises(pk.CheckpointError, match=r"0\.weight, 0\.bias hold no values"):
        pk.save_checkpoint(tmp_path / "a.pt", model=second)
    pk.save_checkpoint(tmp_path / "a.pt", model=first)
    with pytest.raises(pk.CheckpointError, match=r": the model lacks 2\.weight, 2\.bias\."):
        pk.load_checkpoint(tmp_path / "a.pt", model=second)
    assert second[1].calls == 0 and second[0].has_uninitialized_params()
    pk.load_checkpoint(tmp_path / "a.pt", model=second, strict=False)
    assert_same(second.state_dict(), first[:2].state_dict())


def test_a_model_on_the_meta_device_is_refused(tmp_path):
    pk.save_checkpoint(tmp_path / "a.pt", model=network())
    with pytest.raises(pk.CheckpointError, match="to_empty"):
        pk.load_checkpoint(tmp_path / "a.pt", model=network().to("meta"))


def test_a_state_dict_once_loaded_with_assign_does_not_replace_the_parameters(tmp_path):
    state, model = network().state_dict(), network()
    network().load_state_dict(state, assign=True)
    torch.save(state, tmp_path / "a.pt")
    weight = model[0].weight
    pk.load_checkpoint(tmp_path / "a.pt", model=model)
    assert model[0].weight is weight and torch.equal(weight, state["0.weight"])


def test_int8_codes_never_reach_a_float_layer(tmp_path):
    pk.save_checkpoint(tmp_path / "a.pt", model=int8_network(inference=True))
    refused(
        tmp_path / "a.pt",
        {"model": pk.convert_to_float(int8_network())},
        "call convert_to_int8",
        strict=False,
    )
    torch.save({"weight": torch.ones(2, 2, dtype=torch.int8), "SCB": torch.ones(2)}, tmp_path / "bnb.pt")
    refused(tmp_path / "bnb.pt", {"model": nn.Linear(2, 2)}, "int8 codes", strict=False)


@pytest.mark.parametrize("inference", [False, True])
def test_int8_state_that_a_layer_refuses_changes_nothing(tmp_path, inference):
    state = int8_network(inference=True).state_dict()
    state["2.weight_rotation"].fill_(5)
    torch.save(state, tmp_path / "a.pt")
    refused(tmp_path / "a.pt", {"model": int8_network(inference)}, "2.weight_rotation is 5")


def grouped(*groups, dtype=torch.float16):
    """Three layers of one shape, so that only names can tell their state apart."""
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))).to(dtype)
    listed = [{"params": [model[i].weight for i in group], "lr": 0.01 * (1 + min(group))} for group in groups]
    optimizer = pk.AmpOptimizer(torch.optim.Adam(listed), model, loss_scale=8)
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": lr_scheduler.SequentialLR(optimizer, parts, [4]),
    }


def steps(run, count):
    for _ in range(count):
        run["optimizer"].backward(run["model"](torch.randn(4, 8).half()).float().pow(2).mean())
        run["optimizer"].step()
        run["model"].zero_grad()
        run["scheduler"].step()
    return run


@pytest.mark.parametrize("order", [([2, 0], [1]), ([1], [2, 0])])
def test_parameters_and_groups_in_another_order_are_matched_by_name(tmp_path, order):
    first, second = steps(grouped([0, 2], [1]), 3), grouped(*order)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    expected = state_of(steps(first, 4))["model"]
    pk.load_checkpoint(tmp_path / "a.pt", **second)
    assert_same(state_of(steps(second, 4))["model"], expected)


@pytest.mark.parametrize(
    ("groups", "match"),
    [
        (([0, 1], [2]), "groups the parameters of group 0 otherwise"),
        (([0], [2], [1]), "groups the parameters of group 1 otherwise"),
        (([0], [1]), "this optimizer lacks 2.weight"),
    ],
)
def test_other_groups_are_refused(tmp_path, groups, match):
    pk.save_checkpoint(tmp_path / "a.pt", **steps(grouped([0, 2], [1]), 1))
    refused(tmp_path / "a.pt", steps(grouped(*groups), 1), match)


def test_newly_trained_parameters_start_afresh_unless_strict(tmp_path, caplog):
    first, second = steps(grouped([0, 2]), 1), grouped([0, 2], [1])
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    refused(tmp_path / "a.pt", second, "its optimizer lacks 1.weight")
    refused(tmp_path / "a.pt", second, "scheduler was made for other parameter groups", strict=False)
    pk.load_checkpoint(tmp_path / "a.pt", **{**second, "scheduler": None}, strict=False)
    assert "its optimizer lacks 1.weight" in caplog.text
    assert_same(*(state_of(run)["optimizer"]["state"] for run in (second, first)))


def test_another_kind_of_optimizer_or_scheduler_is_refused(tmp_path):
    first = plain_steps(plain_run(torch.optim.Adam), 1)
    first["scheduler"] = lr_scheduler.StepLR(first["optimizer"], 2)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    torch.save(state_of(first), tmp_path / "foreign.pt")
    refused(tmp_path / "a.pt", plain_run(torch.optim.Adamax), "optimizer is Adam, not Adamax")
    refused(tmp_path / "foreign.pt", plain_run(torch.optim.SGD), "optimizer is of another kind")
    second = plain_run(torch.optim.Adam)
    second["scheduler"] = lr_scheduler.CosineAnnealingLR(second["optimizer"], 2)
    refused(tmp_path / "a.pt", second, "scheduler is StepLR, not CosineAnnealingLR")
    refused(tmp_path / "foreign.pt", second, "scheduler is of another kind")


def test_a_scheduler_of_other_parts_is_refused(tmp_path):
    def chained(*kinds):
        run = plain_run(torch.optim.Adam)
        return {**run, "scheduler": lr_scheduler.ChainedScheduler([k(run["optimizer"], 2) for k in kinds])}

    step, cosine = lr_scheduler.StepLR, lr_scheduler.CosineAnnealingLR
    pk.save_checkpoint(tmp_path / "a.pt", **chained(step, step))
    refused(tmp_path / "a.pt", chained(step, cosine), "scheduler is of another kind")
    refused(tmp_path / "a.pt", chained(step, step, step), "has 2 parts, and this one 3")


def test_a_scheduler_without_its_optimizer_goes_on_at_the_saved_rate(tmp_path):
    first, second = steps(grouped([0], [1, 2]), 6), grouped([0], [1, 2])
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    pk.load_checkpoint(tmp_path / "a.pt", **{**second, "optimizer": None})
    assert steps(second, 2)["scheduler"].get_last_lr() == steps(first, 2)["scheduler"].get_last_lr()


@pytest.mark.parametrize("lacking", ["optimizer", "scheduler"])
def test_a_strict_resume_needs_every_state(tmp_path, lacking):
    pk.save_checkpoint(tmp_path / "a.pt", **{**trained(), lacking: None}, step=5)
    refused(tmp_path / "a.pt", build(), f"no state of an? {lacking}.*strict=False")
    for options in ({"strict": False}, {"mode": "eval"}):
        assert pk.load_checkpoint(tmp_path / "a.pt", **build(), **options).step == 5


def test_without_names_the_order_must_fit(tmp_path):
    torch.save(state_of(plain_steps(plain_run(torch.optim.Adam), 1)), tmp_path / "a.pt")
    model = plain_run(torch.optim.Adam)["model"]
    for params, match in (
        (list(model.parameters())[::-1], "1.bias has shape"),
        ([model[0].bias], "groups of"),
    ):
        refused(tmp_path / "a.pt", {"model": model, "optimizer": torch.optim.Adam(params)}, match)


def test_a_scheduler_that_refuses_its_state_undoes_the_optimizer(tmp_path):
    class Picky:
        def state_dict(self):
            return []

        def load_state_dict(self, state):
            if state:
                raise ValueError("not mine")

    pk.save_checkpoint(tmp_path / "a.pt", **trained(seed=1))
    refused(tmp_path / "a.pt", {**trained(), "scheduler": Picky()}, "not mine")
    first, second = (plain_steps(plain_run(torch.optim.NAdam, torch.bfloat16), n) for n in (1, 2))
    pk.save_checkpoint(tmp_path / "a.pt", **first, scheduler=lr_scheduler.StepLR(first["optimizer"], 2))
    refused(tmp_path / "a.pt", {**second, "scheduler": Picky()}, "not mine")  # Its fp32 scalars stay fp32.


def test_the_optimizer_of_another_model_is_refused(tmp_path):
    first, second = plain_run(torch.optim.Adam), plain_run(torch.optim.Adam)
    pk.save_checkpoint(tmp_path / "a.pt", **first)
    refused(tmp_path / "a.pt", {**second, "optimizer": first["optimizer"]}, "none of the optimizer's")


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"model": {}}, TypeError, "model must be a torch.nn.Module"),
        ({"optimizer": []}, TypeError, "one optimizer"),
        ({"scheduler": {}}, TypeError, "one scheduler"),
        ({"collective": None}, TypeError, "collective must be"),
        ({"timeout": 0}, ValueError, "timeout must be"),
        ({"path": 3}, TypeError, "path must be"),
        ({"path": "s3://bucket/a.pt"}, ValueError, "mounted disk"),
        ({"step": 1.5}, TypeError, "step must be a whole number"),
        ({"epoch": "1"}, TypeError, "epoch must be a number"),
        ({"extra": [1]}, TypeError, "extra must be a dict"),
        ({"mode": "test"}, ValueError, "mode must be"),
        ({"trusted": "no"}, TypeError, "trusted must be"),
    ],
)
def test_bad_arguments(tmp_path, options, error, match):
    arguments = {"path": tmp_path / "a.pt", "model": network(), **options}
    for call, foreign in (
        (pk.save_checkpoint, {"mode", "trusted"}),
        (pk.load_checkpoint, {"step", "epoch", "extra"}),
    ):
        if foreign.isdisjoint(options):
            with pytest.raises(error, match=match):
                call(**arguments)
    assert not list(tmp_path.iterdir())


def test_two_saved_weights_do_not_go_into_one_tied_parameter(tmp_path):
    saved, model = (nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)) for _ in range(2))
    model[1].weight = model[0].weight
    pk.save_checkpoint(tmp_path / "a.pt", model=saved)
    refused(tmp_path / "a.pt", {"model": model}, "0.weight and 1.weight are tied in the model")
    with pytest.warns(pk.PrecisionKitWarning, match="later one"):
        pk.load_checkpoint(tmp_path / "a.pt", model=model, strict=False)
    assert torch.equal(model[0].weight, saved[1].weight)
    saved[0].weight.data.copy_(saved[1].weight)
    pk.save_checkpoint(tmp_path / "a.pt", model=saved)
    assert not pk.load_checkpoint(tmp_path / "a.pt", model=model).missing_keys


@pytest.mark.parametrize(
    ("saved", "live", "fits"),
    [
        (torch.tensor([1.0, -1e5]), torch.zeros(2).half(), False),
        (torch.tensor([torch.inf, 1e5]).bfloat16(), torch.zeros(2).half(), False),
        (torch.tensor([1e300], dtype=torch.float64), torch.zeros(1), False),
        (torch.tensor([2**40]), torch.zeros(1).int(), False),
        (torch.tensor([0.5]), torch.zeros(1).long(), False),
        (torch.tensor([65504.0, -torch.inf, 1e-9]), torch.zeros(3).half(), True),
        (torch.tensor([-1e9]), torch.tensor([-1e9]).half(), True),
        (torch.tensor([7.0]), torch.zeros(1).long(), True),
    ],
)
def test_a_value_that_the_models_dtype_cannot_hold(tmp_path, saved, live, fits):
    torch.save({"value": saved}, tmp_path / "a.pt")
    (model := nn.Module()).register_buffer("value", live.clone())
    if fits:
        pk.load_checkpoint(tmp_path / "a.pt", model=model)
        assert torch.equal(model.value, saved.to(live.dtype))
    else:
        refused(
            tmp_path / "a.pt", {"model": model}, f"value holds .* which {live.dtype} cannot", strict=False
        )


def test_a_schedule_that_the_file_overrides_is_pointed_out(tmp_path, caplog):
    pk.save_checkpoint(tmp_path / "a.pt", **steps(grouped([0, 1, 2]), 2))
    pk.load_checkpoint(tmp_path / "a.pt", **grouped([0, 1, 2]))
    assert not caplog.text
    longer = grouped([0, 1, 2])
    parts = [lr_scheduler.LinearLR(longer["optimizer"], total_iters=2)]
    parts.append(lr_scheduler.CosineAnnealingLR(longer["optimizer"], 20))
    longer["scheduler"] = lr_scheduler.SequentialLR(longer["optimizer"], parts, [5])
    pk.load_checkpoint(tmp_path / "a.pt", **longer)
    assert "milestones=[4] in place of [5], T_max=9 in place of 20" in caplog.text
