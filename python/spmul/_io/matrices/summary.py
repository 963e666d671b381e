"""A matrix in a few figures, and its pattern in a few lines."""

from typing import Any

import numpy as np

from spmul._general.matrix import as_sparse

_SHADES = " .:+*#@"


def _entries(matrix: Any) -> Any:
    """As a sorted SciPy COO array. A vector is a column."""
    return as_sparse(matrix[:, None] if matrix.ndim == 1 else matrix).to_scipy(layout="coo")


def _symmetry(entries: Any) -> str:
    if entries.shape[0] != entries.shape[1]:
        return "not square"
    order = np.lexsort((entries.row, entries.col))
    if not (np.array_equal(entries.row, entries.col[order]) and np.array_equal(entries.col, entries.row[order])):
        return "none"
    values, mirrored = entries.data, entries.data[order]
    if np.array_equal(values, mirrored, equal_nan=True):
        return "symmetric"
    if np.array_equal(values, mirrored.conj(), equal_nan=True):
        return "Hermitian"
    is_skew = values.dtype.kind in "ifc" and np.array_equal(values, -mirrored, equal_nan=True)
    return "skew-symmetric" if is_skew else "of the pattern only"


def _value_range(values: Any) -> str:
    finite = values[np.isfinite(values)]
    notes = []
    if finite.size:
        is_complex = finite.dtype.kind == "c"
        shown, form = np.abs(finite) if is_complex else finite, ".6g" if finite.dtype.kind in "fc" else ""
        notes.append(f"{shown.min():{form}} to {shown.max():{form}}{' in magnitude' if is_complex else ''}")
    for count, what in ((values.size - finite.size, "not finite"), (np.count_nonzero(values == 0), "stored zeros")):
        notes += [f"{count:,} {what}"] if count else []
    return ", ".join(notes)


def describe(matrix: Any) -> dict[str, str]:
    """Of what read_matrix returned. Its cost follows the entries, whatever the shape."""
    entries = _entries(matrix)
    (rows, columns), count = entries.shape, entries.nnz
    facts = {
        "kind": "dense" if isinstance(matrix, np.ndarray) else "sparse",
        "shape": " x ".join(f"{size:,}" for size in matrix.shape),
        "type": str(matrix.dtype),
        "entries": f"{count:,} ({100 * count / max(rows * columns, 1):.3g}% full)",
    }
    if count == 0:
        return facts
    lengths = np.unique(entries.row, return_counts=True)[1]
    shortest = lengths.min() if lengths.size == rows else 0
    offsets = entries.row.astype(np.int64) - entries.col
    return facts | {
        "row lengths": f"{shortest:,} to {lengths.max():,}, mean {count / rows:.1f}",
        "empty rows": f"{rows - lengths.size:,}",
        "bandwidth": f"{max(offsets.max(), 0):,} below the diagonal, {max(-offsets.min(), 0):,} above",
        "symmetry": _symmetry(entries),
        "values": _value_range(entries.data),
    }


def draw(matrix: Any, width: int = 64) -> str:
    """A character for each block of the matrix: blank if it is empty, and darker as it holds more."""
    entries = _entries(matrix)
    rows, columns = entries.shape
    if rows == 0 or columns == 0:
        return ""
    # A character is about twice as tall as it is wide.
    scale = min(width / max(rows, columns), 2)
    height = min(rows, max(round(rows * scale / 2), 8))
    across = min(columns, max(round(columns * scale), 16))
    cells = entries.row.astype(np.int64) * height // rows * across + entries.col.astype(np.int64) * across // columns
    counts = np.bincount(cells, minlength=height * across).reshape(height, across)
    shades = np.ceil(np.sqrt(counts / max(int(counts.max()), 1)) * (len(_SHADES) - 1)).astype(int)
    stretch = 2 if 2 * across <= width and across == columns else 1
    lines = ["|" + "".join(_SHADES[shade] * stretch for shade in line) + "|" for line in shades]
    edge = "+" + "-" * (across * stretch) + "+"
    return "\n".join([edge, *lines, edge])
