"""Whether a weight's transpose is 2:4, so that the backward pass can be sparse too.

PyTorch does not count every write to a mask or a buffer, so an answer is good for one pass only. The forward pass has a
kernel find it, and the backward pass reads it. The host then waits for that kernel alone, which has usually long ended.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

_OVERFULL_COLUMN = 2


@dataclass
class _Answer:
    overfull: Tensor  # On the host, once `copied` has happened.
    copied: torch.cuda.Event | None
    version: int
    was_refused: bool = False


_answers: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, _Answer]] = weakref.WeakKeyDictionary()


def _place(pattern: Tensor) -> object:
    return pattern.storage_offset(), pattern.shape, pattern.stride()


def _latest(pattern: Tensor) -> _Answer | None:
    return _answers.get(pattern.untyped_storage(), {}).get(_place(pattern))


def can_ask(pattern: Tensor) -> bool:
    """A CUDA graph is replayed without the host, for whatever pattern it then finds."""
    return not (pattern.is_inference() or (pattern.is_cuda and torch.cuda.is_current_stream_capturing()))


def record(pattern: Tensor, overfull: Tensor) -> None:
    """`pattern` is a mask or a packed weight, and `overfull` is what a kernel is finding out about it."""
    on_host = overfull.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(overfull.device).record_event() if overfull.is_cuda else None
    _answers.setdefault(pattern.untyped_storage(), {})[_place(pattern)] = _Answer(on_host, copied, pattern._version)


def is_transposable(pattern: Tensor) -> bool:
    if not can_ask(pattern) or (answer := _latest(pattern)) is None:
        return False
    if answer.copied is not None:
        answer.copied.synchronize()
    answer.was_refused = bool(int(answer.overfull) & _OVERFULL_COLUMN)
    return not answer.was_refused


def was_refused(pattern: Tensor) -> bool:
    """Whether a backward pass has had a no, since the last write that PyTorch counted."""
    answer = _latest(pattern)
    return answer is not None and answer.was_refused and answer.version == pattern._version
