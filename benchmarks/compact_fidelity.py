"""How closely CompactAdamW and the other small optimizers follow AdamW.

    python benchmarks/compact_fidelity.py [--models small distilgpt2] [--seeds 0 1]

Each model trains in bf16 on Python's language reference, with AdamW over fp32 masters and with CompactAdamW.
The gradients of the first run also go to copies of some weights, one for each optimizer and one for AdamW in
float64. Drift is a copy's distance from that last one, over the distance that it has moved.
It needs the `bench` and `bnb` extras.
"""

import argparse
import collections
import functools
import re
from pydoc_data.topics import topics

import bitsandbytes
import torch
import torchao.optim
import transformers

import precision_kit as pk

PRETRAINED = "distilbert/distilgpt2"
LENGTH, HELD_OUT, RARE = 64, 48, 128
RUNS = {"small": (1e-3, 400, 4), "distilgpt2": (5e-5, 100, 2)}  # The rate, the steps and the batch.
RATES = (1e-3, 1e-5)
EXACT = "float64"
OPTIMIZERS = {
    EXACT: (torch.float64, functools.partial(torch.optim.AdamW, fused=True)),
    "CompactAdamW, bf16": (torch.bfloat16, pk.CompactAdamW),
    "AdamW, bf16": (torch.bfloat16, functools.partial(torch.optim.AdamW, fused=True)),
    "bitsandbytes AdamW8bit, bf16": (torch.bfloat16, bitsandbytes.optim.AdamW8bit),
    "bitsandbytes AdamW8bit, fp32": (torch.float32, bitsandbytes.optim.AdamW8bit),
    "torchao AdamW8bit, stochastic bf16": (
        torch.bfloat16,
        functools.partial(torchao.optim.AdamW8bit, bf16_stochastic_round=True),
    ),
}


def sequences(name):
    """Shuffled runs of tokens. The small model's tokens are words."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    text = "\n".join(dict.fromkeys(paragraphs))
    if name == "small":
        words = re.findall(r"[a-z]+|\S", text.lower())
        ids = {word: at + 1 for at, (word, _) in enumerate(collections.Counter(words).most_common(2047))}
        tokens = torch.tensor([ids.get(word, 0) for word in words])
    else:
        tokens = torch.tensor(
            transformers.AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids
        )
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def build(name, seed):
    torch.manual_seed(seed)
    if name == "distilgpt2":
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16).eval()
    config = transformers.GPT2Config(
        vocab_size=2048, n_positions=LENGTH, n_embd=128, n_layer=2, n_head=4, tie_word_embeddings=False
    )
    return transformers.GPT2LMHeadModel(config).bfloat16().eval()  # No dropout.


class Copies:
    """A matrix from the middle of the model and the embeddings of its rarest tokens, under each optimizer."""

    def __init__(self, model, tokens):
        seen, counts = tokens.unique(return_counts=True)
        self.rare, body = seen[counts.argsort(stable=True)[:RARE]], model.transformer
        self.sources = body.h[len(body.h) // 2].attn.c_proj.weight, body.wte.weight
        self.start, self.runs = self.select(*(source.detach().clone() for source in self.sources)), {}
        for name, (dtype, make) in OPTIMIZERS.items():
            for rate in RATES:
                weights = [weight.to(dtype, copy=True).requires_grad_() for weight in self.start]
                self.runs[name, rate] = weights, make(weights, lr=rate, weight_decay=0.01)

    def select(self, matrix, embeddings):
        return matrix[:RARE], embeddings[self.rare]

    def step(self):
        grads = self.select(*(source.grad for source in self.sources))
        for weights, optimizer in self.runs.values():
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad.to(weight.dtype, copy=True)
            optimizer.step()

    def drift(self, name, rate, index):
        (weights, optimizer), exact = self.runs[name, rate], self.runs[EXACT, rate][0][index].detach()
        value = getattr(optimizer, "master", torch.detach)(weights[index])
        return ((value - exact).norm() / (exact - self.start[index]).norm()).item()


def over_masters(params, rate):
    return pk.AmpOptimizer(torch.optim.AdamW(params, rate, fused=True), dtype=torch.bfloat16)


def train(name, seed, rows, make, with_copies=False):
    """The held-out loss at the end, and the copies."""
    model, (rate, steps, size) = build(name, seed).to(rows.device), RUNS[name]
    order = torch.randint(HELD_OUT, len(rows), (steps, size), generator=torch.Generator().manual_seed(seed))
    copies = Copies(model, rows[order]) if with_copies else None
    optimizer = make(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: min((at + 1) / 20, 1 - at / steps))
    for batch in rows[order]:
        model(batch, labels=batch).loss.backward()
        if copies:
            copies.step()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        losses = [model.float()(part, labels=part).loss for part in rows[:HELD_OUT].split(8)]
    return torch.stack(losses).mean().item(), copies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1], help="seed 0 also measures the drift")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in args.models:
        rows = sequences(name).to("cuda" if torch.cuda.is_available() else "cpu")
        for seed in args.seeds:
            theirs, copies = train(name, seed, rows, over_masters, with_copies=seed == 0)
            if copies:
                print(f"| Drift, {name} | lr 1e-3 | lr 1e-5 | Rare tokens, lr 1e-3 |\n|---|---|---|---|")
                for each in list(OPTIMIZERS)[1:]:
                    cells = [copies.drift(each, *case) for case in ((1e-3, 0), (1e-5, 0), (1e-3, 1))]
                    print(f"| {each} | {' | '.join(f'{cell:.1%}' for cell in cells)} |", flush=True)
            ours, _ = train(name, seed, rows, pk.CompactAdamW)
            print(
                f"Held-out loss, {name}, seed {seed}: AdamW {theirs:.4f}, CompactAdamW {ours:.4f}", flush=True
            )


if __name__ == "__main__":
    main()
