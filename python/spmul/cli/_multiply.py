"""`spmul multiply`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from spmul._core.arrays import Type, library_named, move, type_of
from spmul._core.errors import ArgumentError
from spmul._general.matrix import SparseMatrix, as_sparse
from spmul._general.promotion import promote, widened
from spmul._io.atomic import check_destination
from spmul._io.matrices import check_name, read_matrix, write_matrix
from spmul._matmul import matmul
from spmul.cli._options import OUT_FLAGS, DeviceChoice, DeviceOption, choose_device
from spmul.cli._terminal import results


def _shape(matrix: Any) -> str:
    return " x ".join(map(str, matrix.shape))


def _on_gpu(matrix: Any) -> Any:
    if isinstance(matrix, SparseMatrix):
        return matrix.to("cuda", framework="torch")
    torch = library_named("torch")
    return move(matrix, torch, torch.current_gpu())


def _product_type(left: Any, right: Any) -> Type:
    """The factors' type, but with 64 bits for integers, and with float32 for float16, as the file will have."""
    element = widened(promote(type_of(left.dtype), type_of(right.dtype)))
    return Type.int64 if element.numpy.kind in "iu" and element is not Type.uint64 else element


def _values(matrix: Any) -> Any:
    return (matrix.to_scipy(layout="csr").data if isinstance(matrix, SparseMatrix) else matrix).astype(np.float64)


def _magnitudes(matrix: Any) -> Any:
    is_sparse = isinstance(matrix, SparseMatrix)
    return as_sparse(abs(matrix.to_scipy().astype(np.float64))) if is_sparse else abs(_values(matrix))


def _largest_sum(left: Any, right: Any) -> float:
    return float(left.shape[-1] * abs(_values(left)).max(initial=0) * abs(_values(right)).max(initial=0))


def _may_have_wrapped(left: Any, right: Any, product: Any) -> bool:
    """A 64-bit sum that has wrapped is off by at least 2^64, which the same sum in float64 reveals."""
    if _largest_sum(left, right) < 2**62:
        return False
    estimate = _values(matmul(left, right, out_dtype=np.float64))
    roundings = left.shape[-1] + 2
    rounding = _values(matmul(_magnitudes(left), _magnitudes(right))) * roundings * np.finfo(np.float64).eps
    return bool((abs(estimate - _values(product)) + rounding >= 2**63).any())


def multiply(
    a: Annotated[Path, typer.Argument(help="The left factor: .mtx, .mtx.gz, .npz or .npy.")],
    b: Annotated[Path, typer.Argument(help="The right factor.")],
    out: Annotated[Path, typer.Option(*OUT_FLAGS, help="The product's file; its ending picks the format.")],
    transpose_a: Annotated[bool, typer.Option("--transpose-a", help="Use the transpose of A.")] = False,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="Use the transpose of B.")] = False,
    dtype: Annotated[
        str | None, typer.Option(help="The product's type. By default integers get 64 bits, and overflow is refused.")
    ] = None,
    device: DeviceOption = DeviceChoice.cpu,
) -> None:
    """Multiply two matrix files. The product is sparse if both are."""
    check_destination(out)
    check_name(out)
    asked = None if dtype is None else type_of(dtype, "--dtype")
    is_on_gpu = choose_device(device) == "cuda"
    left = read_matrix(a)
    right = left if a == b else read_matrix(b)
    left, right = left.T if transpose_a else left, right.T if transpose_b else right
    if left.shape[-1] != right.shape[0]:
        raise ArgumentError(
            f"cannot multiply {a} ({_shape(left)}) by {b} ({_shape(right)}); "
            f"expected the second to have {left.shape[-1]} rows"
        )
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        if left.ndim == 2 or right.ndim == 1:
            left = as_sparse(np.atleast_2d(left))
        else:
            right = as_sparse(right)
    element = asked or _product_type(left, right)
    is_rounded = element.numpy.kind == "f" and {left.dtype.kind, right.dtype.kind} == {"i", "u"}
    if asked is None and is_rounded and _largest_sum(left, right) >= 2**53:
        raise ArgumentError(f"no integer type holds both {left.dtype} and {right.dtype}; add --dtype float64 to round")
    begin = time.perf_counter()
    product = matmul(*(map(_on_gpu, (left, right)) if is_on_gpu else (left, right)), out_dtype=element.name)
    product = product if isinstance(product, SparseMatrix) else move(product, library_named("numpy"), None)
    seconds = time.perf_counter() - begin
    if asked is None and element.numpy.kind in "iu" and _may_have_wrapped(left, right, product):
        raise ArgumentError(f"the product of {a} and {b} overflows {element}; add --dtype float64 to round it instead")
    write_matrix(out, product)
    contents = f"{product.nnz:,} entries" if isinstance(product, SparseMatrix) else "dense"
    text = f"{out}: {_shape(product)}, {element}, {contents}, computed in {seconds * 1000:.1f} ms"
    results.print(text, soft_wrap=True)
