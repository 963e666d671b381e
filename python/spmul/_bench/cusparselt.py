"""NVIDIA's cuSPARSELt as a rival, through the PyTorch that ships it."""

import functools
import multiprocessing
import signal
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from spmul._bench.timing import Calls


def version() -> str | None:
    number = torch.backends.cusparselt.version() if torch.backends.cusparselt.is_available() else None
    # NVIDIA's formula is 1000 * major + 100 * minor + patch, which 0.10.0 outgrew. There has been no major release.
    return None if number is None else f"0.{number // 100}.{number % 100}"


def compress(w: torch.Tensor) -> torch.Tensor:
    return torch._cslt_compress(w)


def _as_columns(x: torch.Tensor) -> torch.Tensor:
    """It takes only whole blocks of tokens. The padding is done once here, and so is not held against it."""
    block = 16 // x.itemsize
    padded = x.new_zeros((-(-len(x) // block) * block, x.shape[1]))
    padded[: len(x)] = x
    return padded.T


def _search(shape: tuple[int, ...], tokens: int, dtype: torch.dtype, out_dtype: torch.dtype | None) -> dict[str, Any]:
    w = torch.randn(shape, device="cuda").mul_(8)
    w[:, ::2] = 0
    packed, columns = compress(w.to(dtype)), _as_columns(torch.randn(tokens, shape[1], device="cuda").mul_(8).to(dtype))
    found = torch._C._cusparselt.mm_search(packed, columns, None, None, out_dtype, True)  # type: ignore[attr-defined]
    choice = {"alg_id": found[0], "split_k": found[1], "split_k_mode": found[2], "transpose_result": True}
    torch._cslt_sparse_mm(packed, columns, out_dtype=out_dtype, **choice)
    torch.cuda.synchronize()
    return choice


@functools.cache
def _child() -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_DFL))


@functools.cache
def _searched_choice(*problem: Any) -> dict[str, Any]:
    """The search can fault, which ruins its process's GPU context. So a child runs it, and is replaced if it fails."""
    try:
        return _child().submit(_search, *problem).result()
    except RuntimeError:
        _child().shutdown()
        _child.cache_clear()
        return {}


def packed_copies(w: torch.Tensor, count: int) -> list[torch.Tensor]:
    """Empty if it refuses the shape or the type."""
    try:
        packed = compress(w)
    except RuntimeError:
        return []
    return [packed.clone() for _ in range(count)]


def products(
    x: torch.Tensor, rows: int, copies: Sequence[torch.Tensor], out_dtype: torch.dtype | None, *, searches: bool
) -> dict[str, Calls]:
    """Calls that multiply by each copy, under a name that says whether they are tuned. Empty if it refuses."""
    if not copies:
        return {}
    columns = _as_columns(x)
    choice = _searched_choice((rows, x.shape[1]), columns.shape[1], x.dtype, out_dtype) if searches else {}

    def call(packed: torch.Tensor) -> torch.Tensor:
        return torch._cslt_sparse_mm(packed, columns, out_dtype=out_dtype, **choice)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            call(copies[0])
    except RuntimeError:
        return {}
    return {"cuSPARSELt" if choice else "cuSPARSELt untuned": [functools.partial(call, packed) for packed in copies]}
