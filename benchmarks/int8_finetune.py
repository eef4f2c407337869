"""Fine-tunes distilgpt2 in fp32 and in int8, on the same batches, and compares the held-out losses.

    python benchmarks/int8_finetune.py [--steps 200]

The text is Python's language reference. The embeddings, and the head that is tied to them, are frozen,
so that nearly all of the learning has to pass through the int8 layers.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import precision_kit as pk

MODEL = "distilbert/distilgpt2"
LENGTH, BATCH, HELD_OUT = 64, 2, 48
RECIPES = {
    "fp32": None,
    "int8, the default": pk.Int8Config(),
    "int8, `grad_weight=True`": pk.Int8Config(grad_weight=True),
}


def sequences():
    """Shuffled runs of tokens. Topics repeat one another, so each paragraph is taken once."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer("\n".join(dict.fromkeys(paragraphs)), verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


@torch.no_grad()
def mean_loss(model, rows):
    return torch.stack([model(part, labels=part).loss for part in rows.split(8)]).mean().item()


def fine_tune(config, rows, steps):
    """The held-out loss before and after."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval().to(rows.device)  # No dropout.
    model.transformer.wte.requires_grad_(False)
    model.transformer.wpe.requires_grad_(False)
    if config:
        pk.convert_to_int8(model, config=config)
    held_out, training = rows[:HELD_OUT], rows[HELD_OUT:].split(BATCH)
    before = mean_loss(model, held_out)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(steps):
        batch = training[step % len(training)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return before, mean_loss(model, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, baseline = sequences().to("cuda" if torch.cuda.is_available() else "cpu"), None
    print("| Recipe | Held-out loss before | After | Against fp32 |\n|---|---|---|---|")
    for name, config in RECIPES.items():
        before, after = fine_tune(config, rows, steps)
        baseline = baseline or after
        print(f"| {name} | {before:.4f} | {after:.4f} | {after / baseline - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
