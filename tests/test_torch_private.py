"""Each private torch name that the package uses still means what the package takes it to mean."""

import datetime
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from precision_kit import _torch_private as private


def test_a_func_transform_is_noticed():
    seen = []
    torch.vmap(lambda x: seen.append(private.inside_func_transform()) or x)(torch.ones(2))
    assert seen == [True]
    assert not private.inside_func_transform()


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
    private.make_next_iterator_without_draws(loader)
    assert len(list(loader)) == 2 and torch.equal(torch.get_rng_state(), before)
    assert len(list(loader)) == 2 and not torch.equal(torch.get_rng_state(), before)


def test_the_default_groups_store_and_timeout(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store, timeout = torch.distributed.HashStore(), datetime.timedelta(seconds=7)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timeout)
    try:
        private.default_store().set("key", "value")
        assert (private.default_store().get("key"), private.process_group_timeout()) == (b"value", 7)
    finally:
        torch.distributed.destroy_process_group()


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


def test_archive_offsets_lead_to_a_tensors_bytes(tmp_path):
    torch.save(torch.tensor([7, 8, 9], dtype=torch.uint8), tmp_path / "a.pt")
    with open(tmp_path / "a.pt", "rb") as file:
        file.seek(private.archive_offsets(file)["data/0"])
        assert file.read(3) == bytes([7, 8, 9])


@pytest.mark.parametrize("hooked", [False, True])
def test_a_forward_pass_is_told_from_its_hooks(hooked):
    seen = []

    def look(*arguments):
        seen.append(private.is_forward_pass(sys._getframe()))
        return arguments[-1]

    module = type("Renamed", (torch.nn.Module,), {"forward": look})()
    if hooked:
        module.register_forward_hook(lambda *arguments: look(*arguments))
    module(0)
    look(0)
    x = torch.ones(1, requires_grad=True)
    checkpoint(lambda x: look(x).exp(), x, use_reentrant=False).backward()
    assert seen == [True, *[False] * hooked, False, True, True]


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


def test_a_callback_runs_after_those_queued_later():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 3
    y.register_hook(lambda _: private.after_all_backward_callbacks(lambda: seen.append("ours")))
    x.register_hook(lambda _: private.after_backward(lambda: seen.append("theirs")))
    y.sum().backward()
    assert seen == ["theirs", "ours"]


def test_a_reentrant_pass_is_noticed():
    from torch.utils.checkpoint import checkpoint

    x, weight, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(private.inside_reentrant_backward()))
    for reentrant in (False, True):
        checkpoint(lambda x: x * weight, x, use_reentrant=reentrant).backward()
    assert seen == [False, True]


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


# `join_config` and `fsdp_groups` need a process group: see tests/optim/test_across_ranks.py.
