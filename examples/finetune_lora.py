"""Load SmolLM2 in int8, fine-tune a LoRA adapter on it with transformers' Trainer, save both and reload them.

    python examples/finetune_lora.py my_text.txt --steps 100

With no file it trains on Python's language reference. It needs the `examples` extra, and downloads the model.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from finetune_gpt2 import positive, read_text
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from precision_kit.integrations.transformers import Int8QuantizationConfig


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, help="a plain text file")
    parser.add_argument("--encoding", default="utf-8-sig", help="the text file's; by default, UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    parser.add_argument("--output", type=Path, default=Path("outputs/smollm2-lora"))
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch-size", type=positive, default=2)
    parser.add_argument("--length", type=positive, default=64, help="tokens to predict in each sequence")
    parser.add_argument("--lr", type=float, default=1e-3)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    text = read_text(args.text, args.encoding) if args.text else "\n".join(topics.values())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    set_seed(0)

    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < 2 * (width := args.length + 1):
        raise SystemExit(
            f"The text has {len(tokens)} tokens, and needs {2 * width}: use more text, or a smaller --length."
        )
    rows = tokens.unfold(0, width, width).clone()
    held_out, training = rows.tensor_split([min(8, max(1, len(rows) // 10))])
    held_out = held_out.to(device)

    @torch.no_grad()
    def held_out_loss(model: torch.nn.Module) -> float:
        return model.eval()(held_out, labels=held_out).loss.item()

    base = AutoModelForCausalLM.from_pretrained(
        args.model,
        quantization_config=Int8QuantizationConfig(),
        dtype=torch.bfloat16 if bf16 else torch.float32,
        device_map=device,
    )
    if args.length >= (context := base.config.max_position_embeddings):
        raise SystemExit(f"--length is {args.length}, and this model allows at most {context - 1}.")
    base.save_pretrained(args.output / "base")  # Before peft puts its adapters into it.
    print(f"Held-out loss before: {held_out_loss(base):.4f}")

    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    model.print_trainable_parameters()
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.lr,
        use_cpu=device == "cpu",
        save_strategy="no",
    )
    Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in training]).train()
    print(f"Held-out loss after: {held_out_loss(model):.4f}")
    model.save_pretrained(args.output / "adapter")

    base = AutoModelForCausalLM.from_pretrained(args.output / "base", device_map=device)
    reloaded = PeftModel.from_pretrained(base, args.output / "adapter")
    print(f"Held-out loss reloaded: {held_out_loss(reloaded):.4f}")


if __name__ == "__main__":
    main()
