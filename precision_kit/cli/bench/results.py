"""The results file, and the hardware and versions that it names."""

import contextlib
import datetime
import json
import platform
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from precision_kit import __version__, kernels
from precision_kit._files import atomic_path
from precision_kit._versions import installed_version
from precision_kit.cli.bench.case import Setting
from precision_kit.cli.bench.measure import Record
from precision_kit.kernels.native import library
from precision_kit.kernels.tiles import triton_release

FORMAT, VERSION = "precision_kit.bench", 1
_PACKAGES = "torchao", "bitsandbytes", "onnxruntime"


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def _hardware(device: torch.device) -> Record:
    hardware = {"kind": "CPU", "name": _cpu_name(), "cpu": _cpu_name(), "threads": torch.get_num_threads()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware.update(kind="GPU", name=gpu.name, capability=f"{gpu.major}.{gpu.minor}")
        hardware.update(multiprocessors=gpu.multi_processor_count, memory_bytes=gpu.total_memory)
    return hardware


def new_results(setting: Setting, argv: Sequence[str]) -> Record:
    """Results that have no cases yet."""
    backend = kernels.int8_backend_for(setting.device)
    return {
        "format": FORMAT,
        "version": VERSION,
        "command": shlex.join(["precision-kit", "bench", *argv]),
        "started": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "hardware": _hardware(setting.device),
        "backend": backend,
        **({"instruction_set": library.instruction_set()} if backend == "native" else {}),
        "versions": {
            "precision_kit": __version__,
            "Python": platform.python_version(),
            "torch": str(torch.__version__),
            **({"CUDA": torch.version.cuda} if setting.device.type == "cuda" else {}),
            "triton": triton_release(),
            **{package: installed_version(package) for package in _PACKAGES},
        },
        "complete": False,
        "cases": [],
    }


def continued(results: Record, path: Path) -> Record:
    """New `results` with the cases of the run at `path`, if there is one."""
    if not path.exists():
        return results
    earlier = load_results(path)
    for key in ("hardware", "backend", "versions"):
        ours, theirs = (x[key]["name"] if key == "hardware" else x[key] for x in (results, earlier))
        if ours != theirs:
            raise ValueError(f"{path} was measured with {theirs}, and this is {ours}: leave out --resume.")
    return {**results, "cases": earlier["cases"]}


def save_results(results: Record, path: Path) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(results, indent=1) + "\n")


def load_results(path: Path) -> Record:
    try:
        results = json.loads(path.read_bytes())
    except ValueError:
        results = None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise ValueError(f"{path} holds no benchmark results: give the bench.json that a run wrote.")
    if results.get("version") != VERSION:
        raise ValueError(
            f"{path} has version {results.get('version')!r} of the format: upgrade precision_kit."
        )
    return results
