"""`spmul multiply`."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from spmul._core.arrays import library_named, move
from spmul._core.errors import ArgumentError
from spmul._general.matrix import SparseMatrix, as_sparse
from spmul._io.matrices import check_name, read_matrix, write_matrix
from spmul._matmul import matmul
from spmul.cli._options import OUT_FLAGS, DeviceChoice, DeviceOption, choose_device, require_writable
from spmul.cli._terminal import results


def _shape(matrix: Any) -> str:
    return " x ".join(map(str, matrix.shape))


def _on_gpu(matrix: Any) -> Any:
    if isinstance(matrix, SparseMatrix):
        return matrix.to("cuda", framework="torch")
    torch = library_named("torch")
    return move(matrix, torch, torch.current_gpu())


def multiply(
    a: Annotated[Path, typer.Argument(help="The left factor: .mtx, .mtx.gz, .npz or .npy.")],
    b: Annotated[Path, typer.Argument(help="The right factor.")],
    out: Annotated[Path, typer.Option(*OUT_FLAGS, help="The product's file; its ending picks the format.")],
    transpose_a: Annotated[bool, typer.Option("--transpose-a", help="Use the transpose of A.")] = False,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="Use the transpose of B.")] = False,
    device: DeviceOption = DeviceChoice.cpu,
) -> None:
    """Multiply two matrix files. The product is sparse if both are."""
    require_writable(out)
    check_name(out)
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
    begin = time.perf_counter()
    product = matmul(_on_gpu(left), _on_gpu(right)) if is_on_gpu else matmul(left, right)
    product = product.cpu() if is_on_gpu and not isinstance(product, SparseMatrix) else product
    seconds = time.perf_counter() - begin
    write_matrix(out, product)
    contents = f"{product.nnz:,} entries" if isinstance(product, SparseMatrix) else "dense"
    element = str(product.dtype).removeprefix("torch.")
    text = f"{out}: {_shape(product)}, {element}, {contents}, computed in {seconds * 1000:.1f} ms"
    results.print(text, markup=False, soft_wrap=True)
