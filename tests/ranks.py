"""Runs a test's function on several real processes: NCCL if each can have a GPU, else gloo."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from a server that has imported torch once, which saves seconds for each.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["precision_kit", "pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
)

# torch 2.9's schedules send an int64 to a float32 buffer as they start, and gloo aborts on that.
PIPELINES_RUN = torch.__version__ >= "2.10" or torch.cuda.device_count() >= 2


def _rank_main(rank, world_size, folder, function, args):
    try:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        torch.set_num_threads(1)
        torch.manual_seed(0)
        on_gpu = torch.cuda.device_count() >= world_size
        device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
        if on_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=(folder / "store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=120),
        )
        torch.save(function(device, *args), folder / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def run_ranks(world_size, function, *args, timeout=300):
    """Call `function(device, *args)`, a module-level function, on each rank. Returns the results by rank."""
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + timeout
        processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, world_size, folder, function, args))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        try:
            while None in (codes := [process.exitcode for process in processes]) and not any(codes):
                assert time.monotonic() < deadline, f"the ranks hung; exit codes {codes}"
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
                process.join()
        assert not any(codes), "\n".join([str(codes), *(path.read_text() for path in folder.glob("*.error"))])
        return [torch.load(folder / f"{rank}.pt", "cpu", weights_only=False) for rank in range(world_size)]
