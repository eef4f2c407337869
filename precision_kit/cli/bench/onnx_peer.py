"""onnxruntime's dynamic quantization of a float model, as a peer on a CPU."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn


def quantized_session(model: nn.Module, example: Tensor) -> tuple[Callable[[Tensor], Tensor], int]:
    """Export `model` for inputs of this shape and quantize it. Return its forward pass and its size."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        logging.disable(logging.WARNING)  # Both tools give advice in every run.
        try:
            graph = torch.onnx.export(model, (example.contiguous(),), verbose=False).model_proto  # type: ignore[union-attr]
            del graph.graph.value_info[
                :
            ]  # The quantizer transposes weights, and leaves their old shapes here.
            quantize_dynamic(graph, path, op_types_to_quantize=["MatMul"], per_channel=True)
        finally:
            logging.disable(logging.NOTSET)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry(
            "session.force_spinning_stop", "1"
        )  # Or it slows the next contender.
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        size = path.stat().st_size
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.contiguous().numpy()})[0]), size
