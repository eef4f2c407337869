import re
import runpy
import sys
import unicodedata

import pytest
import tokenizers
import transformers

from tests.helpers import ROOT

TEXT = "The café opens at nine.\nIt closes at five.\n" * 20 + "The end."


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/finetune_gpt2.py"))


def save_tiny_model(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({letter: i for i, letter in enumerate(alphabet)}, [])
    tokenizer.save(str(folder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(
        folder
    )
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def test_it_trains_saves_reloads_and_generates(example, tmp_path, monkeypatch, capsys):
    def main(*options):
        paths = [tmp_path / "text.txt", "--model", tmp_path, "--output", tmp_path / "out/int8.safetensors"]
        monkeypatch.setattr(sys, "argv", ["finetune_gpt2.py", *map(str, paths), *options])
        example["main"]()

    save_tiny_model(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    main("--steps", "20", "--lr", "0.01", "--prompt", "It closes")
    printed = capsys.readouterr().out
    before, after, reloaded = map(float, re.findall(r"Held-out loss \w+: (\S+)", printed))
    assert reloaded == after < 0.6 * before and "Converted 4" in printed
    assert len(printed.partition("\nIt closes")[2]) > 10
    with pytest.raises(SystemExit, match="smaller --length"):
        main("--length", "900")
    with pytest.raises(SystemExit, match="at most 1023"):
        main("--length", "1024")


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode("utf-8-sig"), "utf-8-sig"),
        (TEXT.encode("utf-16"), "utf-16"),
        (TEXT.encode("cp1252"), "cp1252"),
        ((TEXT.replace("\n", "\r\n") + "\r\n\x1a").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (unicodedata.normalize("NFD", TEXT).encode(), "utf-8"),
    ],
    ids=["bom", "utf-16", "cp1252", "dos", "cr", "nfd"],
)
def test_text_reads_the_same_from_any_editor(data, encoding, example, tmp_path):
    (tmp_path / "text.txt").write_bytes(data)
    assert example["read_text"](tmp_path / "text.txt", encoding) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\né".encode("cp1252"), "not utf-8: .* --encoding"),
        ("a".encode("utf-16"), "--encoding utf-16"),
        ("a".encode("utf-16-le"), "NUL"),
        (None, "Cannot read"),
    ],
)
def test_unreadable_text_names_the_fix(data, message, example, tmp_path):
    if data:
        (tmp_path / "text.txt").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        example["read_text"](tmp_path / "text.txt", "utf-8")
