"""Times PyTorch's own 2:4 layer on NVIDIA's cuSPARSELt and under `spmul dropin`: python bench/dropin.py"""

import json
import subprocess
import sys
import warnings
from functools import partial

import torch
from torch.nn.functional import linear

import spmul
from spmul._bench import cusparselt
from spmul._bench.timing import cold_copies, gpu_clock, race, wall_clock
from spmul.cli._terminal import results, table

SIZE = 4096
EAGER_TOKENS = (1, 8, 16, 64)
GRAPH_TOKENS = (8, 16, 64, 256, 1024)  # PyTorch's operator takes multiples of 8.
SECONDS = 0.05


def operands(tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    x, w = (torch.randn(rows, SIZE, device="cuda", dtype=torch.bfloat16) for rows in (tokens, SIZE))
    return x, spmul.prune(w)


def check(result: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> None:
    torch.testing.assert_close(result.float(), x.float() @ w.float().T, rtol=1e-2, atol=1e-2)


def eager(tokens: int) -> dict[str, float]:
    """By the wall clock: the layer as users write it, and the bare operator inside it."""
    x, w = operands(tokens)
    sparse = torch.sparse.to_sparse_semi_structured(w)
    padded = torch.nn.functional.pad(x, (0, 0, 0, -tokens % 8))
    check(linear(x, sparse), x, w)
    ways = {
        "layer": [partial(linear, x, sparse)],
        "operator": [partial(torch._cslt_sparse_mm, sparse.packed, padded.T)],
    }
    return race(ways, partial(wall_clock, wait=torch.cuda.synchronize), SECONDS)


def in_graph(tokens: int) -> dict[str, float]:
    """By the GPU's clock, with a cold cache: PyTorch's operator with either order of result, and the native call."""
    x, w = operands(tokens)
    copies = range(cold_copies(w.nbytes * 9 // 16))
    packed = [torch._cslt_compress(w) for _ in copies]
    ways = {
        "native": [partial(spmul.linear, x, spmul.compress(w)) for _ in copies],
        "by tokens": [partial(torch._cslt_sparse_mm, weight, x.T, transpose_result=True) for weight in packed],
        "by features": [partial(torch._cslt_sparse_mm, weight, x.T) for weight in packed],
    }
    check(ways["by tokens"][0](), x, w)
    check(ways["by features"][0]().T, x, w)
    return race(ways, gpu_clock, SECONDS)


def measure(is_dropin: bool) -> None:
    warnings.simplefilter("ignore")
    with torch.no_grad():
        times = [eager(tokens) for tokens in EAGER_TOKENS], [in_graph(tokens) for tokens in GRAPH_TOKENS * is_dropin]
    print(json.dumps(times))


def main() -> None:
    child = [sys.executable, __file__]
    nvidia, _ = json.loads(subprocess.check_output([*child, "nvidia"]))
    ours, graphs = json.loads(subprocess.check_output([sys.executable, "-m", "spmul", "dropin", *child, "dropin"]))
    results.print(f"PyTorch {torch.__version__}, cuSPARSELt {cusparselt.version()}, microseconds a call")
    shown = table("eager", "tokens", "NVIDIA", "drop-in", "speed-up")
    for way in "layer", "operator":
        for tokens, theirs, mine in zip(EAGER_TOKENS, nvidia, ours, strict=True):
            shown.add_row(way, str(tokens), f"{theirs[way]:.0f}", f"{mine[way]:.1f}", f"{theirs[way] / mine[way]:.1f}x")
    results.print(shown)
    shown = table("in a graph, tokens", *graphs[0])
    for tokens, times in zip(GRAPH_TOKENS, graphs, strict=True):
        shown.add_row(str(tokens), *(f"{time:.2f}" for time in times.values()))
    results.print(shown)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measure(sys.argv[1] == "dropin")
    else:
        main()
