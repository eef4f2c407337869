import os
import types

import pytest
import torch
import torch.distributed as dist

import precision_kit as pk
from precision_kit.samples import tensors_in
from tests.helpers import run_torchrun
from tests.ranks import run_ranks

SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_JOB_ID": "1234567",
    "SLURM_STEP_NODELIST": "gpu[03-05,9]-ib,other",
}


@pytest.fixture
def launch(monkeypatch):
    """Set a launcher's variables, and record how the group would start. Nothing connects."""
    calls = []
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **kwargs: calls.append((backend, kwargs)))

    def launch(variables, gpus=0, **options):
        monkeypatch.setattr(os, "environ", dict(variables))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "set_device", calls.append)
        return pk.init_distributed(**options), calls

    return launch


@pytest.mark.parametrize(
    "variables", [{}, {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}], ids=["bare", "sbatch"]
)
def test_one_process_needs_no_group(launch, variables):
    assert launch(variables) == (torch.device("cpu"), [])
    assert (pk.get_rank(), pk.get_world_size(), pk.is_main_process()) == (0, 1, True)
    assert pk.all_gather({"a": 1}) == [{"a": 1}]


@pytest.mark.parametrize(("gpus", "index"), [(4, 1), (1, 0)], ids=["all GPUs visible", "one GPU per task"])
def test_srun(launch, gpus, index):
    device, calls = launch(SRUN, gpus)
    assert device == torch.device("cuda", index)
    assert calls == [device, ("nccl", {"rank": 5, "world_size": 8, "timeout": None})]
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("gpu03-ib", "24567")


def test_torchrun_inside_slurm_wins(launch):
    variables = {**SRUN, "RANK": "2", "WORLD_SIZE": "16", "LOCAL_RANK": "2", "MASTER_ADDR": "localhost"}
    device, calls = launch(variables, gpus=4, backend="gloo")
    assert (device.type, calls) == ("cpu", [("gloo", {"rank": 2, "world_size": 16, "timeout": None})])
    assert os.environ["MASTER_ADDR"] == "localhost"


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"RANK": "0"}, {}, "WORLD_SIZE is not set"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, {}, "RANK is 'one'"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "outside a world of 2"),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}, {"gpus": 1}, "Local rank 1 has no GPU"),
        ({}, {"backend": "nccl"}, "needs a CUDA GPU"),
        ({}, {"backend": "mpi"}, "'mpi'"),
    ],
)
def test_a_bad_launch(launch, variables, options, message):
    with pytest.raises(ValueError, match=message):
        launch(variables, **options)


@pytest.mark.slow
def test_real_torchrun(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, precision_kit as pk\n"
        "assert pk.init_distributed('gloo') == pk.init_distributed() == torch.device('cpu')\n"
        "ranks = pk.all_gather(pk.get_rank())\n"
        "if pk.is_main_process(): print('ranks', ranks, 'of', pk.get_world_size())\n"
        "torch.distributed.destroy_process_group()\n"
    )
    assert "ranks [0, 1] of 2\n" in run_torchrun(2, script).stdout


def values(rank, device):
    return [
        torch.arange(rank * 3, device=device),  # Empty on rank 0.
        torch.arange(6.0, device=device).view(2, 3).T[rank:].bfloat16().requires_grad_(),
        torch.tensor(rank == 1, device=device),
        torch.ones([2] * rank, device=device, dtype=(torch.int8, torch.float64, torch.complex64)[rank]),
        {"rank": rank, "sizes": [rank] * rank},
        {"loss": torch.ones(rank + 1, device=device, requires_grad=True) * 2, "on the host": torch.ones(1)},
        None if rank else torch.ones(2),
    ]


def gather(device):
    pair = dist.new_group([1, 2])
    if dist.get_rank():
        assert pk.all_gather(pk.get_rank(pair), pair) == [0, 1]
    return [pk.all_gather(value) for value in values(dist.get_rank(), device)]


def test_all_gather_takes_uneven_tensors_and_objects():
    expected = list(zip(*(values(rank, "cpu") for rank in range(3)), strict=True))
    for gathered in run_ranks(3, gather):
        torch.testing.assert_close(gathered, expected, rtol=0, atol=0)


def test_a_tensor_inside_an_object_travels_on_the_cpu_and_arrives_here(device, monkeypatch):
    def all_gather_object(gathered, value, group):
        assert all(tensor.is_cpu for tensor in tensors_in(value))
        gathered[:] = [value] * 2

    monkeypatch.setattr(pk.distributed, "get_world_size", lambda group=None: 2)
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    value = types.SimpleNamespace(loss=torch.ones(2, device=device, requires_grad=True), count=torch.ones(1))
    value.again = value.loss
    for received in pk.all_gather(value):
        assert received.again is received.loss
        assert (received.loss.device, received.loss.requires_grad) == (device, False)
        assert received.loss.tolist() == [1, 1] and received.count.is_cpu
