"""Whether a weight's transpose is 2:4, so that the backward pass can be sparse too.

PyTorch does not count every write to a mask or a buffer, so an answer is good for one pass only. The forward pass has a
kernel find it, and the backward pass reads it. The host then waits for that kernel alone, which has usually long ended.

A trainable layer's answer goes with the packed transpose that the same kernel wrote. So a pass that was replayed from a
CUDA graph, and recorded nothing, finds no other pass's answer.
"""

import weakref

import torch
from torch import Tensor

_OVERFULL_COLUMN = 2


class Answer:
    """What a kernel on the current stream is finding out."""

    def __init__(self, overfull: Tensor, version: int = 0) -> None:
        self.version, self.was_refused = version, False
        self._overfull = overfull.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(overfull.get_device()).record_event() if overfull.is_cuda else None

    def wait(self) -> bool:
        if self._copied is not None:
            self._copied.synchronize()
        self.was_refused = bool(int(self._overfull) & _OVERFULL_COLUMN)
        return not self.was_refused


_answers: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, Answer]] = weakref.WeakKeyDictionary()


def _place(pattern: Tensor) -> object:
    return pattern.storage_offset(), pattern.shape, pattern.stride()


def _latest(pattern: Tensor) -> Answer | None:
    return _answers.get(pattern.untyped_storage(), {}).get(_place(pattern))


def can_ask(pattern: Tensor) -> bool:
    """A CUDA graph is replayed without the host, for whatever pattern it then finds."""
    return not (pattern.is_inference() or (pattern.is_cuda and torch.cuda.is_current_stream_capturing()))


def record(pattern: Tensor, overfull: Tensor) -> None:
    """`pattern` is a packed weight or its transpose, and `overfull` is what a kernel is finding out about it."""
    _answers.setdefault(pattern.untyped_storage(), {})[_place(pattern)] = Answer(overfull, pattern._version)


def is_transposable(pattern: Tensor) -> bool:
    return can_ask(pattern) and (answer := _latest(pattern)) is not None and answer.wait()


def was_refused(pattern: Tensor) -> bool:
    """Whether a backward pass has had a no, since the last write that PyTorch counted."""
    answer = _latest(pattern)
    return answer is not None and answer.was_refused and answer.version == pattern._version
