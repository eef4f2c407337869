"""Fine-tune distilgpt2 in int8 on a text file, convert it for inference, save it, reload it and generate.

    python examples/finetune_gpt2.py my_text.txt --steps 100

With no file it trains on Python's language reference. It needs the `examples` extra, and downloads the model.
"""

import argparse
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import precision_kit as pk


def read_text(path: Path, encoding: str) -> str:
    """The same text whichever editor saved it: any line ending or form of accents."""
    try:
        text = path.read_text(encoding=encoding)
    except (OSError, LookupError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
    except UnicodeError as error:
        raise SystemExit(f"{path} is not {encoding}: name its encoding, as in --encoding utf-16.") from error
    if "\0" in text:
        raise SystemExit(f"{path} has NUL bytes, so it is not {encoding} text. Try --encoding utf-16-le.")
    return unicodedata.normalize("NFC", text).strip("\ufeff\x1a \t\n")


def positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not 1 or more")
    return int(value)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a plain text file")
    parser.add_argument("--encoding", default="utf-8-sig", help="the text file's; by default, UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpt2-int8.safetensors"))
    parser.add_argument("--steps", type=positive, default=40)
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=64, help="tokens to predict in each sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--prompt", help="by default, the first words of the text")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    text = read_text(args.text, args.encoding) if args.text else "\n".join(topics.values())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    if args.length >= (context := model.config.max_position_embeddings):
        raise SystemExit(f"--length is {args.length}, and this model allows at most {context - 1}.")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, dtype=torch.int64, device=device)
    if len(tokens) < 2 * (width := args.length + 1):
        raise SystemExit(
            f"The text has {len(tokens)} tokens, and needs {2 * width}: use more text, or a smaller --length."
        )
    split = len(tokens) - max(len(tokens) // 10, width)
    training, held_out = (
        tokens[:split].unfold(0, width, 1),
        tokens[split:].unfold(0, width, width)[:8].clone(),
    )

    @torch.no_grad()
    def held_out_loss(model: torch.nn.Module) -> float:
        return model.eval()(held_out, labels=held_out).loss.item()

    print(pk.convert_to_int8(model))
    print(f"Held-out loss before: {held_out_loss(model):.4f}")

    optimizer = pk.AmpOptimizer(
        torch.optim.AdamW(model.parameters(), args.lr, fused=True),
        model,
        dtype=torch.float16 if device.type == "cuda" else torch.float32,  # Most CPUs are slow in fp16.
        max_grad_norm=1.0,
    )
    model.train()
    for _ in trange(args.steps, desc="Training"):
        batch = training[torch.randint(len(training), (args.batch_size,), device=device)]
        with optimizer.autocast():
            loss = model(batch, labels=batch).loss
        optimizer.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    del optimizer  # It holds the float weights, which the conversion is about to free.
    print(f"Held-out loss after: {held_out_loss(model):.4f}")

    pk.convert_int8_model_to_inference_mode(model)
    pk.save_int8(model, args.output)
    print(f"Saved {args.output}: {args.output.stat().st_size / 1e6:.1f} MB")

    with torch.device("meta"):  # No float weights are ever allocated.
        reloaded = AutoModelForCausalLM.from_config(model.config)
    pk.load_int8(reloaded, args.output, device=device)
    print(f"Held-out loss reloaded: {held_out_loss(reloaded):.4f}")

    prompt = tokenizer(args.prompt or " ".join(text.split()[:6]), return_tensors="pt").to(device)
    output = reloaded.generate(
        prompt.input_ids,
        attention_mask=prompt.attention_mask,
        max_new_tokens=40,
        do_sample=True,
        pad_token_id=tokenizer.eos_token_id,
    )
    generated, encoding = (
        tokenizer.decode(output[0], skip_special_tokens=True),
        sys.stdout.encoding or "utf-8",
    )
    print(generated.encode(encoding, "backslashreplace").decode(encoding))  # Not every terminal is UTF-8.


if __name__ == "__main__":
    main()
