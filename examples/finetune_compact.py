"""Fine-tune all of SmolLM2-135M with int8 layers and CompactAdamW, and print the peak memory beside AdamW's.

    python examples/finetune_compact.py my_text.txt --steps 100

Run it again with more steps, and it resumes. With no file it trains on Python's language reference. It needs
the `examples` extra, and downloads the model.
"""

import argparse
import gc
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from finetune_gpt2 import positive, read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import precision_kit as pk

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a plain text file")
    parser.add_argument("--encoding", default="utf-8-sig", help="the text file's; by default, UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--output", type=Path, default=Path("outputs/smollm2-compact.pt"))
    parser.add_argument("--steps", type=positive, default=30, help="in all, with those of earlier runs")
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=64, help="tokens to predict in each sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    return parser.parse_args()


def peak_of(work: Callable[[], object]) -> int:
    """The most bytes that `work` holds at once on the device, beyond what was there before."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler writes to the terminal.
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    changes = sorted(
        (event["ts"], event["args"]["Bytes"]) for event in events if event.get("name") == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in changes))


def main() -> None:
    args = parse_args()
    text = read_text(args.text, args.encoding) if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < 2 * (width := args.length + 1):
        raise SystemExit(
            f"The text has {len(tokens)} tokens, and needs {2 * width}: use more text, or a smaller --length."
        )
    rows = tokens.unfold(0, width, width).clone().to(DEVICE)
    held_out, training = rows.tensor_split([min(8, max(1, len(rows) // 10))])

    def load_model() -> Any:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(DEVICE)
        if args.length >= (context := model.config.max_position_embeddings):
            raise SystemExit(f"--length is {args.length}, and this model allows at most {context - 1}.")
        pk.convert_to_int8(model)
        return model

    def train(model: Any, optimizer: pk.AmpOptimizer, steps: range) -> None:
        for _ in steps:
            batch = training[torch.randint(len(training), (args.batch_size,))]
            optimizer.backward(model.train()(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()

    def wrap(make: Callable[..., torch.optim.Optimizer], model: Any) -> pk.AmpOptimizer:
        return pk.AmpOptimizer(make(model.parameters(), args.lr), model, max_grad_norm=1.0)

    def peak_with(make: Callable[..., torch.optim.Optimizer]) -> float:
        """In MB, over two steps of a model that is then thrown away. The second step has all the state."""
        model = load_model()
        weights = sum(weight.nbytes for weight in model.parameters())
        return (weights + peak_of(lambda: train(model, wrap(make, model), range(2)))) / 1e6

    if not args.output.exists():
        if DEVICE.type == "cuda":
            peak_with(pk.CompactAdamW)  # The first run tunes kernels, which takes memory of its own.
            gc.collect()
        for make in (torch.optim.AdamW, pk.CompactAdamW):
            print(f"Peak memory with {make.__name__}: {peak_with(make):.1f} MB")
            gc.collect()

    torch.manual_seed(0)
    model = load_model()
    optimizer = wrap(pk.CompactAdamW, model)
    run = {"model": model, "optimizer": optimizer}
    start = pk.load_checkpoint(args.output, **run).step if args.output.exists() else 0

    @torch.no_grad()
    def report(step: int) -> None:
        print(f"Held-out loss at step {step}: {model.eval()(held_out, labels=held_out).loss.item():.4f}")

    report(start)
    if start < args.steps:
        train(model, optimizer, range(start, args.steps))
        pk.save_checkpoint(args.output, **run, step=args.steps)
        report(args.steps)


if __name__ == "__main__":
    main()
