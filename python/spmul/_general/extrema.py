"""The operator for a minimum or a maximum with a dense tensor. Its derivative is that of the first term that wins."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from spmul._core.arrays.torch_library import LIBRARY, TYPES
from spmul._core.operators import define, define_product
from spmul._general.batches import SEMIRINGS, NativeOptions, multiply_batches
from spmul._general.operators import TAG, general_coordinates, native
from spmul._general.stored import gathered

_TERMS_AT_ONCE = 1 << 24
_ARGUMENTS = "Tensor dense, Tensor values, Tensor key, int base, SymInt rows, int semiring"


def _padded(tensor: Tensor) -> Tensor:
    """Flat, with one more row of zeros."""
    return torch.cat([tensor, tensor.new_zeros((1, *tensor.shape[1:]))]).reshape(-1)


def _added(size: int, positions: Tensor, terms: Tensor) -> Tensor:
    """The gradient of `gathered`, by the function that takes no atomics on this device."""
    zeros = terms.new_zeros(size)
    return zeros.index_add(0, positions, terms) if terms.is_cpu else zeros.index_put((positions,), terms, True)


class _Extremum(NamedTuple):
    """The view `base`, with `values`, times a dense matrix of their type."""

    dense: Tensor
    values: Tensor
    key: Tensor
    base: int
    rows: int
    semiring: int

    @property
    def multiplies(self) -> bool:
        return self.semiring in (SEMIRINGS["min_times"], SEMIRINGS["max_times"])

    def run(self) -> Tensor:
        matrix = native(self.key, self.base, self.values)
        options = NativeOptions(sum_type=TYPES[self.dense.dtype], semiring=self.semiring)
        return multiply_batches(matrix, self.dense.detach(), options, LIBRARY, matrix.gpu).detach()  # type: ignore[no-any-return]

    def describe(self) -> Tensor:
        return self.dense.new_empty((self.rows, self.dense.shape[1]))

    def saved(self, wanted: Container[str]) -> Container[str]:
        return self._fields

    def _winners(self) -> dict[str, Tensor]:
        """For each element of the flat result, where its term's factors lie. An empty sum's point at the padding."""
        entry, column = general_winners(self.dense.detach(), self.values.detach(), *self[2:])
        width = self.dense.shape[1]
        element = column * width + torch.arange(width, device=entry.device)
        return {"values": entry.reshape(-1), "dense": element.reshape(-1)}

    def _times_slope(self, change: Tensor, name: str, winners: Mapping[str, Tensor]) -> Tensor:
        other = "dense" if name == "values" else "values"
        return change * gathered(_padded(getattr(self, other)), winners[other]) if self.multiplies else change

    def gradients(self, dy: Tensor, wanted: Container[str]) -> Mapping[str, Tensor]:
        winners, found = self._winners(), {}
        for name, positions in winners.items():
            if name in wanted:
                rows, *rest = getattr(self, name).shape
                terms = self._times_slope(dy.reshape(-1), name, winners)
                found[name] = _added((rows + 1) * math.prod(rest), positions, terms).reshape(rows + 1, *rest)[:rows]
        return found

    def tangents(self, given: Mapping[str, Tensor]) -> Iterator[Tensor]:
        winners = self._winners()
        for name, tangent in given.items():
            change = self._times_slope(gathered(_padded(tangent), winners[name]), name, winners)
            yield change.reshape(self.rows, self.dense.shape[1])

    def stacked(self) -> None:
        return None


class _Winners(_Extremum):
    """The entry that gives each element of the result, and below that its column. Both are one past the end if none."""

    def run(self) -> Tensor:
        best, entries, (depth, width) = _Extremum(*self).run(), len(self.values), self.dense.shape
        rows, columns = general_coordinates(self.key, self.base, entries, LIBRARY.gpu(self.dense))
        found = torch.full_like(best, entries, dtype=torch.int64)
        step = max(1, _TERMS_AT_ONCE // max(1, width))
        for first in range(0, entries, step):
            part = slice(first, first + step)
            values, factors = self.values[part, None], self.dense[columns[part]]
            terms = values * factors if self.multiplies else values + factors
            wins = (terms == best[rows[part]]) | terms.isnan()
            positions = torch.arange(first, first + len(terms), device=found.device)[:, None].where(wins, entries)
            found.scatter_reduce_(0, rows[part, None].expand_as(positions), positions, "amin")
        return torch.stack([found, torch.cat([columns, columns.new_full((1,), depth)])[found]])

    def describe(self) -> Tensor:
        return self.dense.new_empty((2, self.rows, self.dense.shape[1]), dtype=torch.int64)


general_extremum = define_product(f"general_extremum({_ARGUMENTS}) -> Tensor", _Extremum, TAG)
general_winners = define(f"general_winners({_ARGUMENTS}) -> Tensor", _Winners, TAG)
