"""What tests of several packages share."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).resolve().parent.parent


def python_env(**extra):
    """The environment for a child process that imports this checkout."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **extra}


def run_python(*args, env=None, cwd=ROOT, timeout=600, check=True):
    """Run Python in a new process. With `check`, a failure shows all that it printed."""
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(
        command, env=python_env(**(env or {})), cwd=cwd, timeout=timeout, capture_output=True, text=True
    )
    if check:
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def lines_run(function):
    """How many lines of Python `function` runs: a cost that does not depend on the machine."""
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def llm_int8(*args, **kwargs):
    """bitsandbytes' layer. It is imported late, so that the CUDA tests can be collected without it."""
    return pytest.importorskip("bitsandbytes").nn.Linear8bitLt(*args, **kwargs, has_fp16_weights=False)


class HostReads(TorchDispatchMode):
    """Counts what would make the host wait for a GPU: values read, and data-dependent shapes."""

    READS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        downloaded = name == "_to_copy" and args[0].is_cuda and result.is_cpu
        self.count += name in self.READS or (downloaded and not (kwargs or {}).get("non_blocking"))
        return result


@contextlib.contextmanager
def count_host_reads():
    """`HostReads`, and also `tolist` and `numpy`, which on a CPU bypass the dispatcher."""
    reads, originals = HostReads(), {name: getattr(torch.Tensor, name) for name in ("tolist", "numpy")}

    def counted(original):
        def method(self, *args, **kwargs):
            before = reads.count
            result = original(self, *args, **kwargs)
            reads.count = before + 1
            return result

        return method

    for name, original in originals.items():
        setattr(torch.Tensor, name, counted(original))
    try:
        with reads:
            yield reads
    finally:
        for name in originals:
            delattr(torch.Tensor, name)


def run_torchrun(processes, *args, **options):
    """Run a script on several ranks, which meet on a free port of the loopback address."""
    rendezvous = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    env = {"GLOO_SOCKET_IFNAME": "lo", **options.pop("env", {})}
    launcher = ("-m", "torch.distributed.run", f"--nproc-per-node={processes}", *rendezvous)
    return run_python(*launcher, *args, env=env, **options)
