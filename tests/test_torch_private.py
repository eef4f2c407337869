"""Each private torch name that the package uses still means what the package takes it to mean."""

import datetime

import torch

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
