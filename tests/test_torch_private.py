"""Each private torch name that the package uses still means what the package takes it to mean."""

import ast
import copy
import datetime
import re
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from precision_kit import _torch_private as private
from tests.helpers import ROOT, run_python

# The private names that the package uses directly, and where. The last tests of this file cover them.
USED_DIRECTLY = {
    "_apply": ("int8/layers/storage.py", "vision/frozen_batch_norm.py"),
    "_save_to_state_dict": ("int8/layers/state_dict.py",),
    "_load_from_state_dict": ("int8/layers/state_dict.py", "vision/frozen_batch_norm.py"),
    "_parameters": ("int8/",),
    "_buffers": ("int8/", "vision/frozen_batch_norm.py"),
    "_base": ("int8/layers/operand.py",),
    "_int_mm": ("cli/bench/",),
}
SOURCES = {
    path.relative_to(ROOT / "precision_kit").as_posix(): path.read_text()
    for path in (ROOT / "precision_kit").rglob("*.py")
}


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = torch.distributed.HashStore(), datetime.timedelta(seconds=7)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timeout)
    store.set_timeout(datetime.timedelta(seconds=9))
    yield store
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_no_other_module_uses_a_private_name_unless_it_is_listed():
    optimizer = torch.optim.SGD([torch.ones(1)])
    owners = (
        torch,
        torch.cuda,
        torch.utils,
        torch.Tensor,
        nn.Conv2d(1, 1, 1),
        DistributedDataParallel,
        optimizer,
    )
    names = {name for owner in owners for name in dir(owner) if re.fullmatch("_(?!foreach).*[^_]_?", name)}
    names.discard("_check")  # An attribute of ours that happens to be one of torch's too.
    found = {
        (path, name)
        for path, source in SOURCES.items()
        if not path.startswith(("_torch_private.py", "kernels/", "integrations/"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute | ast.Constant)
        and (name := node.attr if isinstance(node, ast.Attribute) else node.value) in names
        and not path.startswith(USED_DIRECTLY.get(name, ()))
    }
    assert "_version" in names and not found


def test_a_func_transform_is_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(private.inside_func_transform()) or x)(torch.ones(2))
    assert seen == [True]
    assert not private.inside_func_transform()


def test_the_carveout_is_the_one_that_was_set():
    torch._C._set_sm_carveout_experimental(16)
    try:
        assert private.sm_carveout() == 16
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert private.sm_carveout() is None


def test_the_ops_that_may_write():
    aten = torch.ops.aten
    targets = aten.add_.Tensor, aten.add.out, torch.ops.higher_order.cond, aten.add.Tensor, "a placeholder"
    assert [*map(private.may_write, targets)] == [True, True, True, False, False]


def test_a_callback_runs_after_the_last_gradient():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 3
    y.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.tolist())))
    y.sum().backward()
    assert seen == [[3.0, 3.0]]


def test_archive_offsets_lead_to_a_tensors_bytes(tmp_path):
    torch.save(torch.tensor([7, 8, 9], dtype=torch.uint8), tmp_path / "a.pt")
    with open(tmp_path / "a.pt", "rb") as file:
        file.seek(private.archive_offsets(file)["data/0"])
        assert file.read(3) == bytes([7, 8, 9])


def test_a_loader_can_make_one_iterator_without_drawing():
    loader, before = torch.utils.data.DataLoader([1, 2]), torch.get_rng_state()
    private.make_next_iterator_within(loader, torch.random.fork_rng(devices=[]))
    assert len(list(loader)) == 2 and torch.equal(torch.get_rng_state(), before)
    assert len(list(loader)) == 2 and not torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_loaders_place_in_its_epoch_is_known():
    loader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader([1, 2])
    assert private.batches_into_epoch(loader) is None
    loader.state_dict()
    assert private.has_unused_iterator(loader) and iter(loader) and not private.has_unused_iterator(loader)
    assert [private.batches_into_epoch(loader) for _ in loader] == [1, 2]
    assert private.batches_into_epoch(loader) is None


def test_compiling_is_told_from_exporting():
    class Probe(torch.nn.Module):
        def forward(self, x):
            return x + int(private.is_exporting())

    x = torch.zeros(1)
    assert Probe()(x) == torch.compile(Probe(), backend="eager", fullgraph=True)(x) == 0
    for strict in (False, True):
        assert torch.export.export(Probe(), (x,), strict=strict).module()(x) == 1


def test_forward_ad_is_noticed():
    with forward_ad.dual_level():
        assert private.inside_forward_ad()
    assert not private.inside_forward_ad()


@pytest.mark.filterwarnings("ignore")  # torch.jit is deprecated, and still in use.
def test_modes_tracers_and_transforms_intercept_ops():
    seen = []

    def look(x):
        seen.append(private.ops_are_intercepted())
        return x + 1

    x = torch.ones(2)
    with FlopCounterMode(display=False):
        look(x)
    torch.jit.trace(look, x, check_trace=False)
    torch.vmap(look)(x)
    assert seen == [True] * 3
    for plain in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with plain:
            assert not private.ops_are_intercepted()


def test_checkpointing_hooks_saved_tensors():
    x, seen = torch.ones(2, requires_grad=True), []
    checkpoint(lambda x: seen.append(private.saved_tensors_are_hooked()) or x.sin(), x, use_reentrant=False)
    assert seen == [True] and not private.saved_tensors_are_hooked()


def test_a_view_leads_to_its_tensor():
    x = torch.ones(2, 3)
    assert private.viewed_tensor(x.t()[1:]) is private.viewed_tensor(x) is x


def test_a_widening_product_runs_just_where_it_is_said_to(device):
    a = torch.full((8, 8), 300.0, dtype=torch.float16, device=device)
    if private.has_widening_mm(device, a.dtype):
        assert torch.mm(a, a, out_dtype=torch.float32)[0, 0] == 720_000
    else:
        with pytest.raises(NotImplementedError):
            torch.mm(a, a, out_dtype=torch.float32)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_vnni_is_what_the_kernel_reports():
    assert private.cpu_has_vnni() == ("avx512_vnni" in Path("/proc/cpuinfo").read_text())


def test_a_checkpoints_unpack_hook_lives_as_long_as_it_may_recompute():
    hooks = []
    x = torch.ones(1, requires_grad=True)
    out = checkpoint(
        lambda x: hooks.append(weakref.ref(private.saved_tensors_hooks()[1])) or x.exp(),
        x,
        use_reentrant=False,
    )
    out.backward(retain_graph=True)
    assert private.saved_tensors_hooks() is None and hooks[0]() is not None
    out.backward()
    assert hooks[0]() is None


def test_a_marked_function_runs_while_tracing():
    calls = []
    note = private.run_while_tracing(lambda: calls.append(sys._getframe().f_lineno))
    compiled = torch.compile(lambda x: (note(), x + 1)[1], fullgraph=True, backend="eager")
    assert [compiled(torch.ones(1)).item() for _ in range(2)] == [2, 2] and len(calls) == 1


def test_map_tensors_reaches_into_containers():
    assert private.map_tensors(torch.Tensor, len, ([torch.ones(2)], {"a": torch.ones(3), "b": 1})) == (
        [2],
        {"a": 3, "b": 1},
    )


def test_a_function_is_kept_from_the_compiler():
    inner = private.not_compiled(lambda x: x + torch.compiler.is_compiling())
    assert torch.compile(lambda x: inner(x * 2), backend="eager")(torch.ones(())) == 2


def test_a_version_counts_writes():
    x = torch.ones(2)
    assert private.version_of(x) + 1 == private.version_of(x.add_(1))


def test_versions_count_writes_too():
    with torch.inference_mode():
        uncounted = torch.ones(1)
    assert private.versions_of([torch.ones(1).add_(1), uncounted]) == [1, 0]


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_callback_runs_last_in_the_outermost_pass(depth):
    x, weight, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: private.after_outermost_backward(lambda: seen.append("ours")))
    x.register_hook(lambda _: private.after_backward(lambda: seen.append("theirs")))

    def nested(x, depth):
        return checkpoint(nested, x, depth - 1, use_reentrant=True) if depth else x * weight

    loss = nested(x * 3, depth)
    assert private.checkpointed_function(loss.grad_fn) is (nested if depth else None)
    loss.backward()
    assert seen == ["theirs", "ours"]


def test_a_hook_can_tell_whether_its_pass_accumulates():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.append((private.inside_backward(), private.will_accumulate(weight))))
    (weight * 2).backward()
    (weight * 2).backward(inputs=[weight])
    torch.autograd.grad(weight * 2, weight)
    assert seen == [(True, True), (True, True), (True, False)] and not private.inside_backward()


def test_what_a_scheduler_looks_for(recwarn):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private.note_step_attempt(optimizer)
    scheduler.step()
    assert hasattr(optimizer.step, private.SCHEDULER_MARK) and not recwarn


def test_an_optimizers_hooks_are_found():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in (*own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(print):
            assert print in private.step_hooks(optimizer)
    for event in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        with getattr(optimizer, f"register_{event}_hook")(print):
            assert private.state_dict_hooks(optimizer, event) == [print]


def test_a_post_hook_can_run_first():
    optimizer, calls = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    first, second = (lambda *_: calls.append(1)), (lambda *_: calls.append(2))
    optimizer.register_step_post_hook(second)
    private.run_post_hook_first(optimizer, optimizer.register_step_post_hook(first))
    optimizer.step()
    assert calls == [1, 2] and private.own_step_hooks(optimizer) == ([], [first, second])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing_state():
    seen = []
    torch.jit.trace(
        lambda x: seen.append(bool(private.jit_tracing_state())) or x + 1, torch.ones(1), check_trace=False
    )
    assert seen == [True] and private.jit_tracing_state() is None


def test_the_default_groups_store_and_timeout(one_rank):
    private.default_store().set("key", "value")
    assert (private.default_store().get("key"), private.process_group_timeout()) == (b"value", 7)


def test_the_settings_of_a_join_are_found(one_rank):
    model = DistributedDataParallel(nn.Linear(1, 1))
    assert private.join_config(model) is None and private.join_config(object()) is None
    Join([model], throw_on_early_termination=True)
    config = private.join_config(model)
    assert config.throw_on_early_termination and config.is_first_joinable


def test_what_fsdp_tells_of_a_module(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = nn.Sequential(nn.Linear(3, 2, bias=False))
    assert not private.is_managed_by_fsdp(model[0])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    assert private.is_managed_by_fsdp(model[0])
    (chunk,) = private.local_chunks(model[0].weight)
    assert (tuple(chunk.offsets), tuple(chunk.sizes)) == ((0, 0), (2, 3))

    weight = model[0].weight
    (group,) = (group for group in private.fsdp_groups() if group.leaves()[0][0] is weight)
    assert group.leaves()[0][1] is None and list(group.modules) == [model]
    model.set_is_last_backward(False)
    for sync, value in [(False, 256), (False, 1), (True, 1)]:
        model.set_requires_gradient_sync(sync)
        loss = model(torch.full((3,), float(value))).sum()
        group.widen_unreduced_sums()
        loss.backward()
        group.wait_for_reduction()
        assert len(group.unreduced()) == (not sync)
    assert weight.grad.to_local()[0, 0] == 258 and group.leaves()[0][1].shape == (2, 3)
    before = private.versions_of([weight.grad])
    weight.grad.to_local().zero_()
    assert private.versions_of([weight.grad]) > before


def test_fsdp1s_shards_are_known(one_rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    assert not private.has_flat_shards(nn.Linear(2, 2).parameters())
    for original in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": original}
        assert private.has_flat_shards(FullyShardedDataParallel(nn.Linear(2, 2), **options).parameters())


def test_ddp_is_seen_from_inside_and_can_be_run_without_its_reducer(one_rank):
    layer, seen = nn.Linear(1, 1), []
    model = DistributedDataParallel(layer)
    layer.register_forward_pre_hook(lambda *_: seen.append(private.running_ddp()))

    def reduce(state, bucket):
        seen.append("reduced")
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model.register_comm_hook(None, reduce)
    private.forward_without_reducer(model, torch.ones(1)).backward()
    model(torch.ones(1)).backward()
    layer(torch.ones(1))
    assert seen == [model, model, "reduced", None]


def test_ddp_leaves_hidden_parameters_alone(one_rank):
    model, reduced = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), []
    private.hide_from_ddp(model, ["0.weight"])
    private.hide_from_ddp(model, ["1.weight"])

    def reduce(state, bucket):
        reduced.append(bucket.buffer().numel())
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model = DistributedDataParallel(model)
    model.register_comm_hook(None, reduce)
    model(torch.ones(2)).backward()
    assert sum(reduced) == 3 + 1  # The two biases.


def test_a_wrapper_subclass_has_a_shape_and_can_skip_its_override():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **options):
            return "overridden"

        __torch_dispatch__ = __torch_function__

    tensor = private.make_wrapper_subclass(Empty, (2, 3), dtype=torch.float16, device="cpu")
    assert tensor.size() == "overridden"
    with private.without_subclass_overrides():
        assert (tensor.size(), tensor.dtype) == ((2, 3), torch.float16)


def test_the_scale_backs_off_and_grows():
    scale, clean_steps, seen = torch.tensor(64.0), torch.tensor(0, dtype=torch.int32), []
    for found_inf in (1.0, 0.0, 0.0):
        private.update_scale_(scale, clean_steps, torch.tensor(found_inf), 3.0, 0.25, 2)
        seen.append((scale.item(), clean_steps.item()))
    assert seen == [(16, 0), (16, 1), (48, 0)]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_values_of_an_uncoalesced_tensor_can_be_edited():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,))
    private.sparse_values(tensor).mul_(2)
    assert tensor.to_dense().tolist() == [6, 0]


def test_a_dispatch_mode_sees_each_op():
    class Names(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            return seen.append(str(op)) or op(*arguments, **(options or {}))

    x, seen = torch.ones(2), []
    with Names():
        x.neg()
    assert seen == ["aten.neg.default"]


@pytest.mark.slow
def test_what_holds_before_the_compiler_and_cuda_have_started():
    run_python(
        "-c",
        """
import torch
from precision_kit import _torch_private as private

torch.cuda.manual_seed_all(1)
queued = torch.cuda._lazy_seed_tracker.get_calls
before = queued()
with private.keeping_queued_seeds():
    torch.cuda.manual_seed_all(2)
    assert queued() != before
assert queued() == before

assert not private.compiler_is_imported()
torch.compile(torch.neg, backend="eager")
assert private.compiler_is_imported()
""",
    )


def test_the_names_of_wrapped_modules():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = nn.ReLU()
    assert private.child_modules(torch.compile(layer, backend="eager")) == {private.COMPILED_CHILD: layer}
    assert private.child_modules(checkpoint_wrapper(layer)) == {private.CHECKPOINTED_CHILD: layer}
    assert private.child_modules(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}


def test_what_a_state_dict_holds_besides_tensors():
    class Layer(nn.Module):
        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            pass

    model, seen = nn.Sequential(Layer()), []
    state = model.state_dict()
    assert list(state) == [f"0.{private.EXTRA_STATE_KEY}"]
    assert private.state_metadata(state)["0"] == {"version": 1} and private.state_metadata({}) is None
    private.set_state_metadata(state, {"0": {"version": 5}})
    model[0].register_load_state_dict_pre_hook(lambda *arguments: seen.append(arguments[3]))
    model.load_state_dict(state, assign=True)
    assert seen == [{"version": 5, private.ASSIGN_FLAG: True}]


def test_data_parallel_asks_a_module_for_its_replica():
    model, replica = nn.ReLU(), nn.Identity()
    vars(model)[private.REPLICATE_METHOD] = lambda: replica
    with pytest.MonkeyPatch.context() as patch:  # A module without tensors needs no GPU but for this.
        patch.setattr(
            sys.modules["torch.nn.parallel.replicate"], "_broadcast_coalesced_reshape", lambda *_, **__: []
        )
        assert nn.parallel.replicate(model, [0]) == [replica]


def test_every_batch_norm_and_no_other_norm_is_one():
    norms = nn.BatchNorm1d(1), nn.BatchNorm3d(1), nn.SyncBatchNorm(1), nn.InstanceNorm2d(1), nn.LayerNorm(1)
    assert list(map(private.is_batch_norm, norms)) == [True, True, True, False, False]


def test_a_convolution_that_changes_its_product_is_noticed():
    class Changed(nn.Conv1d):
        def _conv_forward(self, *arguments):
            return "changed"

    layer = Changed(1, 1, 1)
    assert layer(torch.ones(1, 1)) == "changed" and private.has_own_convolution(layer, [nn.Conv1d])
    assert not private.has_own_convolution(nn.Conv1d(1, 1, 1), [nn.Conv2d, nn.Conv1d])


def test_tensors_are_converted_in_all_children():
    model = nn.Sequential(nn.BatchNorm1d(2))
    private.convert_tensors(model, torch.Tensor.double)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float64}


def test_a_pre_hook_is_removed_through_its_table():
    layer = nn.Identity()
    handle = layer.register_forward_pre_hook(lambda *_: 1)
    assert layer(0) == 1
    del private.forward_pre_hooks(layer)[handle.id]
    assert layer(0) == 0


def test_every_kind_of_hook_moves_with_its_options():
    old, new, seen = nn.Identity(), nn.Tanh(), []

    def note(name):
        return lambda *arguments: seen.append((name, len(arguments)))

    handles = [
        old.register_forward_pre_hook(note("before"), with_kwargs=True),
        old.register_forward_hook(note("after"), with_kwargs=True, always_call=True),
        old.register_full_backward_pre_hook(note("back before")),
        old.register_full_backward_hook(note("back after")),
    ]
    private.move_hooks(old, new)
    new(torch.ones(1, requires_grad=True)).backward()
    with pytest.raises(TypeError):
        new(None)
    for handle in handles:
        handle.remove()
    new(torch.ones(1, requires_grad=True)).backward()
    assert seen == [
        ("before", 3),
        ("after", 4),
        ("back before", 2),
        ("back after", 3),
        ("before", 3),
        ("after", 4),
    ]


def test_a_copy_of_another_class_has_tables_of_its_own():
    norm = nn.BatchNorm1d(2).eval()
    norm.child = nn.ReLU()
    twin = private.copy_as_class(norm, nn.BatchNorm2d)
    assert type(twin) is nn.BatchNorm2d and twin.weight is norm.weight and not twin.training
    del twin.weight, twin.running_mean, twin.child
    assert all(hasattr(norm, name) for name in ("weight", "running_mean", "child"))


def test_a_load_into_the_copy_reaches_neither_the_model_nor_its_hooks_module():
    model, seen = nn.Sequential(nn.BatchNorm1d(2)), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    twin = private.copy_for_loading(model, copy.deepcopy)
    twin.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
    assert seen == [twin[0]] and twin[0] is not model[0]
    for name in ("bias", "running_mean"):
        assert (getattr(model[0], name).tolist(), getattr(twin[0], name).tolist()) == ([0, 0], [1, 1])


def test_the_parts_and_the_lists_of_a_schedulers_state():
    optimizer = torch.optim.SGD([{"params": [torch.ones(1)]} for _ in range(5)])
    parts = [lr_scheduler.OneCycleLR(optimizer, 1.0, 10), lr_scheduler.StepLR(optimizer, 1)]
    whole = [lr_scheduler.SequentialLR(optimizer, parts, [3]), lr_scheduler.ChainedScheduler(parts)]
    for scheduler in whole:
        assert list(private.inner_schedulers(scheduler)) == parts
        assert scheduler.state_dict()[private.INNER_STATES_KEY] == [part.state_dict() for part in parts]
    assert not private.inner_schedulers(parts[0])
    states = [scheduler.state_dict() for scheduler in (*parts, *whole)]
    others = {
        key for state in states for key, value in state.items() if type(value) is list and len(value) != 5
    }
    assert others == {private.INNER_STATES_KEY, *private.NOT_BY_GROUP_KEYS}


def test_a_step_can_be_taken_without_its_hooks():
    weight, seen = torch.ones(1, requires_grad=True), []
    optimizer, weight.grad = torch.optim.SGD([weight], lr=1), torch.ones(1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.item()))
    private.step_without_hooks(torch.optim.SGD)(optimizer)
    optimizer.step()
    assert seen == [0] and weight.item() == -1


def test_these_are_all_the_tables_of_an_optimizers_hooks():
    tables = {name for name in vars(torch.optim.SGD([torch.ones(1)])) if "hook" in name}
    assert tables == {*private.STEP_HOOK_TABLES, *private.STATE_DICT_HOOK_TABLES}


def test_a_subclass_can_take_over_casts_and_loads():
    class Layer(nn.Linear):
        def _apply(self, function, recurse=True):
            seen.append(function(torch.ones(1)).dtype)
            return super()._apply(function, recurse)

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            rest[-1].append(f"refused {prefix}")

    model, seen = nn.Sequential(Layer(1, 1)), []
    assert model.half()[0].weight.dtype == torch.float16 and seen == [torch.float16]
    with pytest.raises(RuntimeError, match=r"refused 0\."):
        model.load_state_dict({})


def test_a_modules_tables_are_its_parameters_and_buffers():
    layer = nn.Linear(1, 1)
    layer._buffers["codes"] = layer._parameters.pop("weight").detach()
    assert [*dict(layer.named_parameters()), *dict(layer.named_buffers())] == ["bias", "codes"]


def test_the_int8_product_is_exact():
    a = torch.arange(-16, 16, dtype=torch.int8).repeat(32, 1)
    assert torch.equal(torch._int_mm(a, a), a.int() @ a.int())


@pytest.mark.parametrize(
    "name", sorted(set(re.findall(r"torch\._foreach_(\w+)\(", "".join(SOURCES.values()))))
)
def test_a_foreach_op_does_what_the_tensors_method_does(name):
    count = 3 if name.startswith("addc") else 2 if name.rstrip("_") in ("add", "copy", "div", "mul") else 1
    first, *rest = torch.rand(count, 4) + 1
    expected = getattr(first.clone(), name)(*rest)
    result = getattr(torch, f"_foreach_{name}")([first], *([other] for other in rest))
    torch.testing.assert_close(first if name.endswith("_") else result[0], expected)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_a_fused_optimizer_divides_and_skips_as_its_attributes_say(name):
    weight = torch.ones(8, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weight], fused=True)
    for found_inf in (1.0, 0.0):
        weight.grad = torch.ones(8)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(4.0), torch.tensor(found_inf)
        optimizer.step()
        assert bool((weight == 1).all()) == bool(found_inf)
    assert weight.grad.tolist() == [0.25] * 8


def test_is_zero_tensor():
    x = torch.ones(2, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert private.is_zero_tensor(zeros) and not private.is_zero_tensor(torch.zeros_like(zeros))
