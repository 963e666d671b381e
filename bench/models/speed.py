"""A model of Llama-3-8B's shape with random bf16 weights: dense, and then packed, run as `spmul generate` runs it."""

import argparse
from typing import Any

import torch
import transformers

from spmul.models._speed import decode_speed, prompt_speed
from spmul.torch import sparsify

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def random_model(shape: dict[str, int], device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=torch.bfloat16)


def measure(model: Any) -> dict[str, float]:
    """Attention reads the whole static cache, so the longer prompt also stands for a long answer to a short one."""
    prompt = torch.randint(model.config.vocab_size, (2048,), generator=torch.Generator().manual_seed(0))
    blocks = model.model.layers

    def writing(length: int, *, compile: bool) -> float:
        return decode_speed(model, prompt[:length], new_tokens=64, repeats=3, compile=compile)

    return {
        "batch 1 after 128 tokens, compiled, tokens/s": writing(128, compile=True),
        "batch 1 after 2048 tokens, compiled, tokens/s": writing(2048, compile=True),
        "batch 1 after 128 tokens, uncompiled, tokens/s": writing(128, compile=False),
        "2048-token prompt, tokens/s": prompt_speed(model, prompt, repeats=9),
        "blocks' weights, MiB": sum(tensor.nbytes for tensor in (*blocks.parameters(), *blocks.buffers())) / 2**20,
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    model = random_model(LLAMA_3_8B, "cuda").eval()
    dense = measure(model)
    sparsify(model.model.layers, prune="strip")
    torch.compiler.reset()
    packed = measure(model)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{'':48} {'dense':>9} {'2:4':>9} {'ratio':>6}")
    for label, figure in dense.items():
        print(f"{label:48} {figure:9.1f} {packed[label]:9.1f} {packed[label] / figure:6.3f}")


if __name__ == "__main__":
    main()
