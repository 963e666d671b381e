"""Tokens a second in vLLM, with 2:4 weights and with vLLM's own dense kernels of the same width.

By default the model has Llama-3-8B's shape and random weights, and with `--shape experts` Qwen3-30B-A3B's.
`--models DENSE PRUNED` races two real ones instead.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from spmul._io import model_folder
from spmul._io.model_folder import Form


class Load(NamedTuple):
    label: str
    requests: int
    prompt: int
    answer: int

    @property
    def tokens(self) -> int:
        """Those written, or those read if the answer is a single token."""
        return self.requests * (self.answer if self.answer > 1 else self.prompt)


LOADS = [
    Load("1 stream", 1, 128, 256),
    Load("32 streams", 32, 128, 256),
    Load("256 streams", 256, 128, 128),
    Load("prompts", 32, 2048, 1),
]


class Shape(NamedTuple):
    config: dict[str, Any]
    inputs: dict[str, int]
    """Of each layer of a block."""


SHAPES = {
    "llama": Shape(
        {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 32}
        | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
        {f"self_attn.{part}_proj": 4096 for part in "qkvo"}
        | {"mlp.gate_proj": 4096, "mlp.up_proj": 4096, "mlp.down_proj": 14336},
    ),
    "experts": Shape(  # Qwen3-30B-A3B's, with a third of its blocks.
        {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151936}
        | {"num_hidden_layers": 16, "hidden_size": 2048, "head_dim": 128, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
        {f"self_attn.{part}_proj": 4096 if part == "o" else 2048 for part in "qkvo"}
        | {
            f"mlp.experts.{expert}.{part}_proj": inputs
            for expert in range(128)
            for part, inputs in {"gate": 2048, "up": 2048, "down": 768}.items()
        },
    ),
}
WIDTHS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "fp8": {"quantize": "float8_e4m3fn"},
    "int4": {"bits": 4, "group_size": 128},
}


def dense_quantization(width: str) -> dict[str, Any] | None:
    """The scales are those of the 2:4 forms: one for each output and token in fp8, and for 128 inputs in 4 bits."""
    fp8 = {"num_bits": 8, "type": "float"}
    schemes = {
        "fp8": {
            "format": "float-quantized",
            "weights": fp8 | {"strategy": "channel"},
            "input_activations": fp8 | {"strategy": "token", "dynamic": True},
        },
        "int4": {"format": "pack-quantized", "weights": {"num_bits": 4, "strategy": "group", "group_size": 128}},
    }
    if width not in schemes:
        return None
    group = {"targets": ["Linear"], **schemes[width]}
    groups = {"format": group["format"], "ignore": ["lm_head", r"re:.*\.gate$"], "config_groups": {"blocks": group}}
    return {"quant_method": "compressed-tensors", **groups}


def sparse_quantization(width: str, shape: Shape) -> dict[str, Any]:
    forms = {name: Form(inputs, **WIDTHS[width]) for name, inputs in shape.inputs.items()}
    blocks = range(shape.config["num_hidden_layers"])
    return model_folder.describe({f"model.layers.{i}.{name}": forms[name] for i in blocks for name in forms})


def write_config(folder: Path, shape: Shape, quantization: dict[str, Any] | None) -> str:
    config = shape.config | {"dtype": "bfloat16", "num_attention_heads": 32, "max_position_embeddings": 8192}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    return str(folder)


def spread_routing(model: Any) -> None:
    """vLLM's dummy weights are so small that all tokens choose the same experts. Now each word has its own choice."""
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.data.fill_(1)
        elif name.endswith(("embed_tokens.weight", "mlp.gate.weight")):
            weight.data.normal_(0, 100 if "embed_tokens" in name else 0.02)


def throughputs(model: str, load_format: str, repeats: int, cache_bytes: int, share: float) -> list[float]:
    import vllm

    engine = vllm.LLM(
        model,
        load_format=load_format,
        skip_tokenizer_init=True,
        max_model_len=max(load.prompt + load.answer for load in LOADS),
        max_num_seqs=max(load.requests for load in LOADS),
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=cache_bytes,
        gpu_memory_utilization=share,
        enable_prefix_caching=False,  # Each repeat must read its prompts again.
        compilation_config={"cudagraph_capture_sizes": sorted({load.requests for load in LOADS})},
    )
    if load_format == "dummy" and engine.model_config.is_moe:
        engine.apply_model(spread_routing)
    words, draw = range(engine.model_config.get_vocab_size()), random.Random(0)

    def seconds(load: Load) -> float:
        prompts = [vllm.TokensPrompt(prompt_token_ids=draw.choices(words, k=load.prompt)) for _ in range(load.requests)]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=load.answer, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    for load in LOADS:
        seconds(load._replace(answer=min(load.answer, 4)))
    return [load.tokens / statistics.median(seconds(load) for _ in range(repeats)) for load in LOADS]


def race(title: str, dense: str, sparse: str, load_format: str, options: argparse.Namespace) -> None:
    figures = []
    for model in (dense, sparse):  # An engine gives its memory back only when its process ends.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            settings = options.repeats, options.cache_gib << 30, options.share
            figures.append(process.submit(throughputs, model, load_format, *settings).result())
    ratios = [ours / theirs for theirs, ours in zip(*figures, strict=True)]
    print(f"{title:12} {'dense':>9} {'2:4':>9} {'ratio':>6}")
    for load, theirs, ours, ratio in zip(LOADS, *figures, ratios, strict=True):
        print(f"{load.label:12} {theirs:9,.0f} {ours:9,.0f} {ratio:6.2f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--models", nargs=2, metavar=("DENSE", "PRUNED"))
    parser.add_argument("--shape", choices=SHAPES, default="llama", help="of the random model")
    parser.add_argument("--blocks", type=int, help="of the random model")
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--cache-gib", type=int, default=20, help="the size of the KV cache")
    parser.add_argument("--share", type=float, default=0.5, help="the part of the card's memory that must be free")
    options = parser.parse_args()
    quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "ERROR"}
    os.environ.update(quiet | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | os.environ)
    if options.models:
        dense, sparse = options.models
        race("", dense, sparse, "auto", options)
        return
    shape = SHAPES[options.shape]
    shape.config["num_hidden_layers"] = options.blocks or shape.config["num_hidden_layers"]
    for width in options.widths:
        with tempfile.TemporaryDirectory() as root:
            dense = write_config(Path(root, "dense"), shape, dense_quantization(width))
            sparse = write_config(Path(root, "sparse"), shape, sparse_quantization(width, shape))
            race(width, dense, sparse, "dummy", options)


if __name__ == "__main__":
    main()
