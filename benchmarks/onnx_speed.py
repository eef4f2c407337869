"""Time a pretrained model in onnxruntime on this CPU: in fp32, and in int8 for each ONNX target."""

import argparse
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn

import precision_kit as pk
from precision_kit.cli.bench import workloads


def export(model: nn.Module, example: Tensor, folder: Path) -> list[Path]:
    """Write each form, with fp32 first. That converts the model."""

    def write(name: str) -> Path:
        path, sizes = folder / f"{name}.onnx", ({0: "batch"},)
        torch.onnx.export(model, (torch.cat([example] * 2),), path, dynamic_shapes=sizes, verbose=False)
        return path

    paths = [write("fp32")]
    pk.convert_to_int8(model)
    pk.convert_int8_model_to_inference_mode(model)
    for target in "portable", "vnni", "cuda":
        with pk.int8_onnx_target(target):
            paths.append(write(target))
    return paths


def compare(paths: list[Path], x: Tensor, threads: int, seconds: float) -> None:
    """Run the forms in turn, and print each one's best time and its distance from the first."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or each slows the next.
    sessions = [onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]) for path in paths]
    inputs = {"x": x.contiguous().numpy()}
    outputs = [torch.from_numpy(session.run(None, inputs)[0]) for session in sessions]
    best, end = [float("inf")] * len(paths), time.perf_counter() + seconds
    while time.perf_counter() < end:
        for i, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, inputs)
            best[i] = min(best[i], time.perf_counter() - start)
    for path, taken, out in zip(paths, best, outputs, strict=True):
        error = (out - outputs[0]).norm() / outputs[0].norm()
        print(f"  {path.stem:10}{taken * 1e3:9.1f} ms {best[0] / taken:6.2f}x   error {error:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default=workloads.DEFAULT_MODELS[0], help="a hub or timm name, or a folder"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=20, help="how long to time each workload")
    options = parser.parse_args()
    model, jobs = workloads.load(options.model, gpu=False)
    jobs = [job for job in jobs if job.job == "forward"]
    with tempfile.TemporaryDirectory() as folder:
        paths = export(model, jobs[0].inputs[0], Path(folder))
        for job in jobs:
            print(job.label)
            compare(paths, job.inputs[0], options.threads, options.seconds)


if __name__ == "__main__":
    main()
