"""The perplexity of a language model after each way of pruning it, all on the same calibration tokens."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import spmul.models
from spmul.models import _corpus, _data, _source
from spmul.models._evaluate import perplexity
from spmul.models._load import read_model
from spmul.models._options import device_named
from spmul.models._pruning.blocks import find_blocks, linear_layers
from spmul.models._pruning.pipeline import METHODS, Recipe, prune_blocks
from spmul.models._pruning.resume import Journal

VARIANTS = ("dense", *METHODS, *(f"{method}-4bit" for method in ("dense", *METHODS)))


def build(variant: str, options: argparse.Namespace, scratch: Path) -> Any:
    """The variant's weights in dense fp32 layers."""
    method, _, suffix = variant.partition("-")
    folder, device = _source.folder_of(options.model), device_named(options.device)
    if method != "dense":
        spmul.models.prune(
            folder,
            scratch,
            method=method,
            text=options.calibration,
            tokens=options.calibration_tokens,
            chat_share=0,
            bits=4 if suffix else None,
            format="dense",
            device=device,
        )
        return read_model(scratch, device, torch.float32, pack=False)
    model = read_model(folder, torch.device("cpu"), torch.float32, pack=False).requires_grad_(False)
    if suffix:
        tokens = options.calibration_tokens
        batches = _data.input_batches(
            model, folder, text=options.calibration, images=None, tokens=tokens, context=None, device=device
        )
        names = {f"{prefix}.{name}" for prefix, block in find_blocks(model).items() for name in linear_layers(block)}
        list(prune_blocks(model, batches, names, Recipe(method=None, quantizes=True), device, Journal(None, {})))
    return model.to(device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--calibration-tokens", type=int, required=True)
    parser.add_argument("--test", nargs="+", required=True)
    parser.add_argument("--test-tokens", type=int, help="from all over each text; by default all of it")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["dense", *METHODS])
    parser.add_argument("--keep", type=Path, help="a folder for the pruned models")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    tokenizer = _source.read_tokenizer(_source.folder_of(options.model))
    for variant in options.variants:
        with tempfile.TemporaryDirectory() as scratch:
            start = time.perf_counter()
            model = build(variant, options, (options.keep or Path(scratch)) / variant)
            print(f"{variant}: made in {time.perf_counter() - start:.0f} s", flush=True)
            context = _data.context_length(model, tokenizer, None)
            for source in options.test:
                text = _corpus.read_text(source, tokenizer, split="test", tokens=options.test_tokens)
                windows = _data.text_batches(model, tokenizer, text, tokens=options.test_tokens, context=context)
                print(f"{variant}: perplexity {perplexity(model, windows):.2f} on {Path(source).name}", flush=True)


if __name__ == "__main__":
    main()
