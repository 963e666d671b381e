"""The suites for general sparse matrices. PyTorch's products are cuSPARSE's on a GPU, and MKL's on an x86 CPU."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import torch

import spmul
from spmul._bench.structured import clock
from spmul._bench.suite import OURS, Case, Options
from spmul._bench.timing import race
from spmul._core.arrays import Type, library_named
from spmul._core.extras import is_installed

# The smaller matrices stay in a cache, and the larger ones do not.
ROWS = {"cuda": (1 << 14, 1 << 20), "cpu": (1 << 13, 1 << 16)}

_ROW_LENGTH = 12
_COLUMNS = 64
_FEATURES = (32, 128)
_CALLS_IN_A_GRAPH = 8
_MOST_PRODUCTS = 4e8  # keeps the rivals' sparse x sparse within memory


def _stencil(rows: int, device: str) -> tuple[torch.Tensor, int]:
    """Each point of a cube, with its 26 neighbours."""
    side = round(rows ** (1 / 3))
    line = torch.ones(side, side, device=device).triu(-1).tril(1).nonzero().T
    plane = (line[:, :, None] * side + line[:, None, :]).flatten(1)
    return (plane[:, :, None] * side + line[:, None, :]).flatten(1), side**3


def _scattered(skew: int, rows: int, device: str) -> tuple[torch.Tensor, int]:
    places = torch.rand(2, _ROW_LENGTH * rows, dtype=torch.float64, device=device)
    places[0] **= skew
    return (places * rows).long(), rows


_PATTERNS: dict[str, Callable[[int, str], tuple[torch.Tensor, int]]] = {
    "stencil": _stencil,
    "uniform": partial(_scattered, 1),
    "power-law": partial(_scattered, 3),
}


@lru_cache(maxsize=1)
def _pattern(name: str, rows: int, device: str) -> torch.Tensor:
    indices, size = _PATTERNS[name](rows, device)
    values = torch.ones(indices.shape[1], device=device)
    return torch.sparse_coo_tensor(indices, values, (size, size), check_invariants=False).coalesce().to_sparse_csr()


def _small_numbers(shape: tuple[int, ...], element: Type, device: str) -> torch.Tensor:
    return torch.randint(1, 4, shape, device=device).to(library_named("torch").dtype(element))


def _with_values(pattern: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    indices = pattern.crow_indices().int(), pattern.col_indices().int()
    return torch.sparse_csr_tensor(*indices, values, pattern.shape, check_invariants=False)


class _Product:
    """A square matrix times a vector (no columns), a dense matrix, or itself (None)."""

    def __init__(self, options: Options, name: str, rows: int, columns: tuple[int, ...] | None, element: Type) -> None:
        warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")
        pattern = _pattern(name, rows, options.device)
        self.options, self.is_square = options, columns is None
        self.peer = _with_values(pattern, _small_numbers(pattern.values().shape, element, options.device))
        self.dense = _small_numbers((pattern.shape[1], *(columns or ())), element, options.device)
        self.ours = spmul.as_sparse(self.peer)

    def way(self, matrix: Any, dense: Any = None) -> Callable[[], Any]:
        if self.is_square and isinstance(matrix, spmul.SparseMatrix):  # The rivals find the pattern each time too.
            return partial(spmul.matmul, matrix, matrix, one_off=True)
        return partial(operator.matmul, matrix, matrix if self.is_square else self.dense if dense is None else dense)

    def check(self) -> None:
        """Against PyTorch in double precision. A sparse result is probed with a vector."""
        exact = _with_values(self.peer, self.peer.values().clone().real.double().contiguous())
        found, expected = self.way(self.ours)(), exact @ self.dense.real.double()
        if self.is_square:
            found, expected = found @ self.dense, exact @ expected
        if not (found.is_floating_point() or found.is_complex()):
            is_right = found == expected.long().to(found.dtype)
        else:
            tolerance = 2**-6 if found.itemsize == 2 else 1e-4
            is_right = (found.real == expected.to(found.real.dtype)) | (
                (found - expected).abs() <= tolerance * expected
            )
        if not is_right.all():
            raise spmul.InternalError(f"{int((~is_right).sum())} of {found.numel()} results are wrong")

    def rivals(self) -> dict[str, Callable[[], Any]]:
        ways = {"PyTorch": self.way(self.peer)}
        try:
            ways["PyTorch"]()
        except RuntimeError:  # It lacks most types.
            ways = {}
        if self.options.device == "cpu" and self.dense.itemsize != 2 and is_installed("scipy"):
            ways["SciPy"] = self.way(self.ours.to_scipy(), self.dense.numpy())
        return ways

    def race(self, ways: dict[str, Callable[[], Any]], *, counts_host: bool = False) -> dict[str, float]:
        self.check()
        counts_host = counts_host or self.is_square  # A sparse result makes the host wait for its size.
        repeats = 1 if counts_host or self.options.device == "cpu" else _CALLS_IN_A_GRAPH
        calls = {name: [way] * repeats for name, way in ways.items()}
        return race(calls, clock(self.options, counts_host), self.options.seconds)


def _against_rivals(make: Callable[[Type], _Product], element: Type) -> dict[str, float]:
    product = make(element)
    return product.race({OURS: product.way(product.ours), **product.rivals()})


def _against_fp32(make: Callable[[Type], _Product], element: Type) -> dict[str, float]:
    product, in_fp32 = make(element), make(Type.float32)
    return product.race({OURS: product.way(product.ours), "spmul fp32": in_fp32.way(in_fp32.ours)})


def _from_a_new_matrix(make: Callable[[Type], _Product], element: Type) -> dict[str, float]:
    product = make(element)
    ways = {OURS: lambda: product.way(spmul.as_sparse(product.peer))(), "a later call": product.way(product.ours)}
    return product.race(ways | product.rivals(), counts_host=True)


def _repeated(make: Callable[[Type], _Product], element: Type) -> dict[str, float]:
    product = make(element)
    again, first = partial(operator.matmul, product.ours, product.ours), product.way(product.ours)
    if not torch.equal(first().values, [again(), again()][1].values):
        raise spmul.InternalError("a repeated product differs from a first")
    return product.race({OURS: again, "a first product": first})


def _sddmm_ways(product: _Product, x: torch.Tensor, y: torch.Tensor) -> dict[str, Callable[[], Any]]:
    return {
        OURS: lambda: spmul.sddmm(product.ours, x, y.T).values,
        "PyTorch": lambda: torch.sparse.sampled_addmm(product.peer, x, y.T, beta=0).values(),
    }


def _edge_ways(product: _Product, x: torch.Tensor, dy: torch.Tensor) -> dict[str, Callable[[], Any]]:
    """Forward and backward, with gradients for the dense factor and for each entry."""
    peer, values = product.ours.to_torch().requires_grad_(), product.ours.values.requires_grad_()
    x.requires_grad_()
    return {
        OURS: lambda: torch.autograd.grad(product.ours.with_values(values) @ x, (values, x), dy)[0],
        "PyTorch": lambda: torch.autograd.grad(torch.sparse.mm(peer, x), (peer, x), dy)[0].values(),
    }


@torch.enable_grad()
def _on_edges(
    ways_of: Callable[..., dict[str, Callable[[], Any]]], make: Callable[[Type], _Product], element: Type
) -> dict[str, float]:
    product = make(element)
    ways = ways_of(product, product.dense.clone(), product.dense.flip(0))
    if not torch.allclose(ways[OURS](), ways["PyTorch"]()):
        raise spmul.InternalError("the values on the edges are wrong")
    return product.race(ways, counts_host=True)


def _cases(
    options: Options,
    measure: Callable[..., dict[str, float]],
    widths: list[tuple[int, ...] | None],
    types: tuple[Type, ...] = (Type.float32,),
) -> Iterator[Case]:
    every = itertools.product(ROWS[options.device], _PATTERNS, widths, options.types or types)
    for rows, name, columns, element in every:
        if columns is None and name == "stencil" and rows * 27**2 > _MOST_PRODUCTS:
            continue
        right = "squared" if columns is None else f"n={columns[0]}" if columns else "vector"
        make = partial(_Product, options, name, rows, columns)
        yield Case(f"{element} {name} {rows} {right}", partial(measure, make, element))


def spmv(options: Options) -> Iterator[Case]:
    return _cases(options, _against_rivals, [()])


def spmm(options: Options) -> Iterator[Case]:
    return _cases(options, _against_rivals, [(count,) for count in options.tokens or [_COLUMNS]])


def spgemm(options: Options) -> Iterator[Case]:
    return _cases(options, _against_rivals, [None])


def repeat(options: Options) -> Iterator[Case]:
    return _cases(options, _repeated, [None])


def sddmm(options: Options) -> Iterator[Case]:
    return _cases(options, partial(_on_edges, _sddmm_ways), [(count,) for count in options.tokens or _FEATURES])


def edges(options: Options) -> Iterator[Case]:
    return _cases(options, partial(_on_edges, _edge_ways), [(count,) for count in options.tokens or _FEATURES])


def integers(options: Options) -> Iterator[Case]:
    return _cases(options, _against_fp32, [(), (_COLUMNS,), None], (Type.int32, Type.bool))


def first_call(options: Options) -> Iterator[Case]:
    return _cases(options, _from_a_new_matrix, [()])
