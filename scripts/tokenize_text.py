"""Tokenizes a text file for a Hugging Face model, and copies the model's weights and config."""

import argparse
import filecmp
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer
from transformers.utils.hub import cached_file

# The tokenizer needs about 100 bytes of memory per input character, so the text is read in chunks.
CHUNK_CHARACTERS = 1 << 20


def read_chunks(file: Path) -> Iterator[str]:
    """Splits before a single space between two words, which is always a GPT-2 token boundary."""
    with file.open(encoding="utf-8-sig") as text:
        pending = ""
        while block := text.read(CHUNK_CHARACTERS):
            pending += block
            split_index = pending.rfind(" ", 1, -1)
            while split_index > 0 and (
                pending[split_index - 1].isspace() or pending[split_index + 1].isspace()
            ):
                split_index = pending.rfind(" ", 1, split_index)
            if split_index > 0:
                yield pending[:split_index]
                pending = pending[split_index:]
        yield pending


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model ID such as distilbert/distilgpt2, or a directory")
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument(
        "directory", type=Path, help="output directory for tokens.npy and the model files"
    )
    arguments = parser.parse_args()

    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        dtype = np.min_scalar_type(len(tokenizer))
        tokens = np.concatenate(
            [
                np.array(tokenizer.encode(chunk, add_special_tokens=False, verbose=False), dtype)
                for chunk in read_chunks(arguments.text)
            ]
        )
        if len(tokens) == 0:
            parser.error(f"{arguments.text} is empty, or {arguments.model} has no tokenizer")
        arguments.directory.mkdir(parents=True, exist_ok=True)
        for name in ("model.safetensors", "config.json"):
            source, destination = (
                str(cached_file(arguments.model, name)),
                arguments.directory / name,
            )
            if not destination.exists():
                shutil.copyfile(source, destination)
            elif not filecmp.cmp(source, destination):
                parser.error(f"{destination} is not from {arguments.model}; use another directory")
        np.save(arguments.directory / "tokens.npy", tokens)
    except UnicodeError as error:
        parser.error(f"{arguments.text} is not UTF-8: {error}")
    except OSError as error:
        parser.error(str(error))
    print(f"{len(tokens):,} tokens are in {arguments.directory / 'tokens.npy'}")


if __name__ == "__main__":
    main()
