"""Measure the peak memory of loading a model in int8, beside loading it and then converting. Linux only.

    python benchmarks/int8_load_memory.py [MODEL]

Each way runs in a process of its own, and ends with one forward pass, so that every weight has been read.
"Allocated" leaves out the pages of mapped files, which the system can drop at any time. "Resident" has them.
"""

import argparse
import multiprocessing
import re
import tempfile
import threading
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401  # Its import is not counted.
from transformers.utils import logging

import precision_kit as pk
from precision_kit.integrations.transformers import Int8QuantizationConfig

WAYS = "load, then convert", "quantize on load", "load an int8 folder"


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(way: str, name: str, dtype: torch.dtype, folder: str) -> None:
    allocated, resident, done = [megabytes("RssAnon")], megabytes("VmRSS"), threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            allocated.append(megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    if way == WAYS[0]:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        pk.convert_to_int8(model)
        pk.convert_int8_model_to_inference_mode(model)
    elif way == WAYS[1]:
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, quantization_config=Int8QuantizationConfig()
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        model(torch.arange(4)[None])
    done.set()
    peaks = max(allocated) - allocated[0], megabytes("VmHWM") - resident, model.get_memory_footprint() / 1e6
    print(f"{dtype!s:15} {way:20}" + "".join(f"{value:12.0f}" for value in peaks), flush=True)
    if way == WAYS[1]:
        model.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    logging.disable_progress_bar()
    print(f"{'Peak, in MB':36}{'allocated':>12}{'resident':>12}{'the result':>12}", flush=True)
    for dtype in torch.float32, torch.bfloat16:
        with tempfile.TemporaryDirectory() as folder:
            for way in WAYS:
                process = multiprocessing.get_context("fork").Process(
                    target=measure, args=(way, name, dtype, folder)
                )
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
