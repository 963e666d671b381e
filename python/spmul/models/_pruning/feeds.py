"""Gives each block, in turn, the calls that the model would make of it with the earlier blocks as they now are."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError
from spmul.models._placement import fastest_copy, shallow_copy
from spmul.models._pruning.blocks import Batch, find_blocks
from spmul.models._pruning.calls import Call, Stop, Visit, forward, hidden_states, is_same, record, widened

_log = logging.getLogger(__name__)

PROBE_TOKENS = 32


class Feed(Protocol):
    def calls(self, name: str) -> list[Call]:
        """The calls of the next block, for all batches."""

    def carry(self, outputs: Iterable[Tensor]) -> None:
        """Takes that block's outputs, if it needs them."""

    def fork(self) -> Feed:
        """A second feed, which later changes to the model do not reach."""


def make_feed(model: Any, batches: Sequence[Batch], device: torch.device) -> Feed:
    """A chain, if a real pass over a few tokens shows that the model is one."""
    if not batches:
        return _Chain([], {}, device)
    sample = probe(batches[-1])
    visits = survey(model, sample)
    if _is_chain(model, sample, visits) and (chain := _trace(model, batches, visits, device)):
        return chain
    _log.info("The blocks share more than hidden states, so the model is run again for each. This takes longer.")
    return _Rerun(model, batches, collections.Counter(visit.name for visit in visits), device)


def probe(batch: Batch) -> Batch:
    """Little enough that a large model can run it on the host."""
    return {name: rows[:1, :PROBE_TOKENS] if name == "input_ids" else rows[:1] for name, rows in batch.items()}


def survey(model: Any, batch: Batch) -> list[Visit]:
    """How a real pass calls the blocks."""
    model = shallow_copy(model)  # Some models adapt themselves to a short input for good.
    if not (visits := record(model, find_blocks(model), batch)):
        raise ArgumentError(
            f"{type(model).__name__} never calls {next(iter(find_blocks(model)))} on {' and '.join(batch)}; "
            "the method 'magnitude' needs no calibration"
        )
    return visits


class _Chain:
    """For a model whose blocks hand on nothing but hidden states. Each block runs once."""

    def __init__(self, hidden: list[Tensor], calls: Mapping[str, list[Call]], device: torch.device) -> None:
        self._hidden, self._calls, self._device = hidden, calls, device

    def calls(self, name: str) -> list[Call]:
        pairs = zip(self._calls.get(name, []), self._hidden, strict=False)
        return [dataclasses.replace(call, hidden=hidden).to(self._device) for call, hidden in pairs]

    def carry(self, outputs: Iterable[Tensor]) -> None:
        self._hidden = list(outputs) or self._hidden  # The model may skip a block.

    def fork(self) -> Feed:
        return _Chain(self._hidden, self._calls, self._device)


class _Rerun:
    """For any other model, such as one that hands on a position bias or keys, or computes between its blocks."""

    def __init__(self, model: Any, batches: Sequence[Batch], counts: Mapping[str, int], device: torch.device) -> None:
        self._model, self._batches, self._counts, self._device = model, batches, counts, device

    def calls(self, name: str) -> list[Call]:
        if name not in self._counts:
            return []
        model = fastest_copy(self._model, self._device)
        found: list[list[Call]] = []

        def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found[-1].append(Call.of(block, args, kwargs).map(lambda tensor: tensor.to("cpu", copy=True)))
            if len(found[-1]) == self._counts[name]:
                raise Stop

        model.get_submodule(name).register_forward_pre_hook(note, with_kwargs=True)
        for batch in self._batches:
            found.append([])
            forward(model, batch)
        return list(itertools.chain(*found))

    def carry(self, outputs: Iterable[Tensor]) -> None:
        pass

    def fork(self) -> Feed:
        return _Rerun(shallow_copy(self._model), self._batches, self._counts, self._device)


def _is_chain(model: Any, batch: Batch, visits: Sequence[Visit]) -> bool:
    """Whether each block runs once, on the output of the one before, and on nothing else that a block computed."""
    names = [visit.name for visit in visits]
    if names != [name for name in find_blocks(model) if name in names]:
        return False
    if not all(is_same(hidden_states(a.output), b.call.hidden) for a, b in itertools.pairwise(visits)):
        return False
    traced = _trace(model, [batch], visits, host := torch.device("cpu"))
    return traced is not None and all(
        traced.calls(visit.name)[0].has_arguments_of(visit.call.to(host)) for visit in visits
    )


def _trace(model: Any, batches: Sequence[Batch], visits: Sequence[Visit], device: torch.device) -> _Chain | None:
    """Runs the model with blocks that only note their arguments. None if it does not run as `visits` did."""
    model = shallow_copy(model)
    seen: list[tuple[str, Call]] = []

    def stand_in(visit: Visit, /, *args: Any, **kwargs: Any) -> Any:
        seen.append((visit.name, call := Call.of(model.get_submodule(visit.name), args, kwargs)))
        if visit is visits[-1]:
            raise Stop
        return call.hidden if isinstance(visit.output, Tensor) else (call.hidden, *[None] * (len(visit.output) - 1))

    for visit in visits:
        model.get_submodule(visit.name).forward = functools.partial(stand_in, visit)
    hidden, calls = [], {visit.name: list[Call]() for visit in visits}
    for batch in batches:
        seen.clear()
        try:
            forward(model, batch)
        except ArgumentError:  # It needs more of its blocks than hidden states.
            return None
        if [name for name, _ in seen] != list(calls) or not all(is_same(c.hidden, seen[0][1].hidden) for _, c in seen):
            return None
        hidden.append(widened(seen[0][1].hidden, device))
        for name, call in seen:
            calls[name].append(dataclasses.replace(call, hidden=torch.empty(0)))
    return _Chain(hidden, calls, device)
