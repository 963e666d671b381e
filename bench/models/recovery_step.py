"""The time and the GPU memory of one step of recovery, on a model of Llama-3.2-3B's shape with random weights."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

import spmul.models
from spmul.torch import sparsify


def write_models(root: Path, options: argparse.Namespace) -> None:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=options.width,
        intermediate_size=options.width * 8 // 3,
        num_hidden_layers=options.blocks,
        num_attention_heads=24,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device(options.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(root / "dense")
    sparsify(model, prune="strip", skip="lm_head")
    model.save_pretrained(root / "pruned")
    for name in ("dense", "pruned"):
        transformers.AutoTokenizer.from_pretrained(options.tokenizer).save_pretrained(root / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True, help="any model's")
    parser.add_argument("--text", required=True)
    parser.add_argument("--tokens", type=int, default=40000)
    parser.add_argument("--batch", type=int, default=2048)
    parser.add_argument("--width", type=int, default=3072)
    parser.add_argument("--blocks", type=int, default=28)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    def progress(stage: str, fraction: float, divergence: float | None) -> None:
        peak = torch.cuda.max_memory_allocated() / 1e9 if options.device == "cuda" else 0
        note = "" if divergence is None else f", divergence {divergence:.4f}"
        print(f"{time.perf_counter() - start:6.1f} s, {peak:4.1f} GB at most: {stage} {fraction:.0%}{note}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_models(root, options)
        start = time.perf_counter()
        report = spmul.models.recover(
            root / "pruned",
            root / "recovered",
            teacher=root / "dense",
            text=options.text,
            tokens=options.tokens,
            batch=options.batch,
            device=options.device,
            progress=progress,
        )
    print(f"{report.tokens - report.written:,} tokens trained on, {report.written:,} written")


if __name__ == "__main__":
    main()
