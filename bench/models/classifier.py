"""The accuracy of text classifiers, such as one before and after pruning."""

import argparse
from pathlib import Path

import torch

from spmul.models import _source
from spmul.models._load import read_model

_BATCH = 32


@torch.no_grad()
def accuracy(name: str, examples: list[tuple[int, str]]) -> float:
    folder = _source.folder_of(name)
    model = read_model(folder, torch.device("cpu"), torch.float32, pack=False)
    tokenizer = _source.read_tokenizer(folder)
    ordered = sorted(examples, key=lambda example: len(tokenizer.tokenize(example[1])))  # Little padding.
    right = 0
    for first in range(0, len(ordered), _BATCH):
        labels, sentences = zip(*ordered[first : first + _BATCH], strict=True)
        logits = model(**tokenizer(list(sentences), padding=True, truncation=True, return_tensors="pt")).logits
        right += int((logits.argmax(-1) == torch.tensor(labels)).sum())
    return right / len(examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("examples", type=Path, help="lines of a class number, a space and a sentence")
    parser.add_argument("models", nargs="+")
    options = parser.parse_args()
    lines = (line.split(" ", 1) for line in options.examples.read_text().splitlines())
    examples = [(int(label), sentence) for label, sentence in lines]
    for name in options.models:
        print(f"{name}: {accuracy(name, examples):.1%} of {len(examples)}", flush=True)


if __name__ == "__main__":
    main()
