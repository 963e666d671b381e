"""The loss and its gradients: the student against the teacher, in passes that fit the device."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from spmul.models._outputs import Reader, compare
from spmul.models._placement import gpu_memory
from spmul.models._pruning.blocks import Batch, find_blocks
from spmul.models._recovery.ranks import Ranks
from spmul.models._writing import ANY_LENGTH_ATTENTION

# The backward pass needs about this many values for each input and output of a block's linear layers.
_SAVED_PER_FEATURE = 1.5
# The rest is for gradients of activations, chunks of logits and the allocator's waste.
_ACTIVATIONS_SHARE = 0.75
_CPU_ACTIVATIONS = 1 << 30


def _state_error(states: Tensor, target: Tensor) -> Tensor:
    """Each token's squared error over its target's square: the next norm makes all tokens count alike."""
    error, size = (torch.linalg.vector_norm(each, dim=-1, dtype=torch.float32) for each in (states - target, target))
    mean: Tensor = (error.square() / (size.square() + 1e-20)).mean()
    return mean


class Distiller:
    def __init__(self, student: Reader, teacher: Reader, ranks: Ranks) -> None:
        self._student, self._teacher, self._ranks = student, teacher, ranks
        self._blocks = [list(find_blocks(reader.model).values()) for reader in (student, teacher)]
        shapes = [[part.shape for block in blocks for part in block.parameters()] for blocks in self._blocks]
        # Another model than the original may teach too, but its hidden states mean something else.
        self._matched = self._blocks if _sizes(shapes[0]) == _sizes(shapes[1]) else [[], []]
        chosen = getattr(student.model.config.get_text_config(), "num_experts_per_tok", None) or 1
        self._features = sum(sum(shape[-2:]) * (chosen if shape[2:] else 1) for shape in shapes[0] if len(shape) > 1)
        for reader, blocks in zip((student, teacher), self._blocks, strict=True):
            ranks.shard(reader.model, blocks)
        # Else the first block would differ from the others, and be compiled on its own.
        self._blocks[0][0].register_forward_pre_hook(_require_gradient)
        self._state_error, self._divergence = _state_error, student.divergence
        self.is_compiled = self._recomputes = False
        self._pass_tokens = 0

    def measure(self, batches: Sequence[Batch]) -> float:
        with torch.compiler.set_stance("force_eager"), sdpa_kernel(ANY_LENGTH_ATTENTION):
            return self._ranks.largest(compare(self._student, self._teacher, batches).divergence)

    def prepare(self, pass_tokens: int | None, *, compiles: bool) -> None:
        """Is called after the first `measure`, with the optimizer's state in memory."""
        self._pass_tokens = pass_tokens or int(-self._ranks.largest(-self._tokens_that_fit()))
        self._divergence, self.is_compiled = self._student.divergence, compiles
        if compiles:
            # Blocks are alike, so one compilation serves them all. A whole model would take minutes.
            fused = functools.partial(torch.compile, dynamic=False)
            self._state_error, self._divergence = fused(self._state_error), fused(self._divergence)
            for block in (*self._blocks[0], *self._blocks[1]):
                block.forward = fused(block.forward)

    def _tokens_that_fit(self) -> float:
        model, device, memory = self._student.model, self._ranks.device, float(_CPU_ACTIVATIONS)
        if device.type == "cuda":
            gradients = sum(each.nbytes for each in model.parameters() if each.requires_grad) / self._ranks.size
            memory = _ACTIVATIONS_SHARE * (gpu_memory(device) - torch.cuda.memory_allocated(device) - gradients)
        return max(1, float(memory / (self._features * _SAVED_PER_FEATURE * model.dtype.itemsize)))

    def backward(self, batch: Batch, row_tokens: int, state_weight: float) -> Tensor:
        """Gives the student's parameters their gradients, and returns the divergence of this process's batch."""
        while True:
            if self._pass_tokens < row_tokens and not self._recomputes:
                self._recomputes = True
                for block in self._blocks[0]:
                    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            rows = len(next(iter(batch.values())))
            passes = -(-rows // max(1, self._pass_tokens // row_tokens))
            while self.is_compiled and rows % passes:  # Each shape is compiled anew.
                passes += 1
            try:
                return self._accumulate(batch, passes, state_weight)
            except torch._dynamo.exc.TorchDynamoException as error:
                if self._ranks.size > 1 or not self.is_compiled:
                    raise
                warnings.warn(f"training goes on uncompiled: {str(error).strip().splitlines()[0]}", stacklevel=2)
                self.is_compiled = False
            except (MemoryError, RuntimeError) as error:
                # Other processes would be waiting in the pass that this one left.
                if not is_out_of_memory(error) or self._ranks.size > 1 or (passes == rows and self._recomputes):
                    raise
                self._pass_tokens = -(-rows // passes) * row_tokens // 2
            self._student.model.zero_grad()

    def _accumulate(self, batch: Batch, passes: int, state_weight: float) -> Tensor:
        pieces = {key: values.to(self._ranks.device).tensor_split(passes) for key, values in batch.items()}
        parts = [{key: values[index] for key, values in pieces.items()} for index in range(passes)]
        stance = torch.compiler.set_stance("default" if self.is_compiled else "force_eager")
        # A compiled step has one shape, and so may use cuDNN's attention.
        attention = contextlib.nullcontext() if self.is_compiled else sdpa_kernel(ANY_LENGTH_ATTENTION)
        with torch.enable_grad(), stance, attention:
            return torch.as_tensor(sum(self._pass(part, 1 / passes, state_weight) for part in parts))

    def _pass(self, batch: Batch, share: float, state_weight: float) -> Tensor:
        ours, theirs = self._matched if state_weight else ([], [])
        with torch.no_grad():
            targets, target_states = self._teacher.read(batch, theirs)
        features, states = self._student.read(batch, ours)
        divergence, gradient = self._head_gradient(features.detach(), targets, share / len(features))
        outputs, gradients = [features], [gradient]
        if states:
            error = torch.stack([self._state_error(*pair) for pair in zip(states, target_states, strict=True)]).mean()
            outputs.append(error)
            gradients.append(torch.full_like(error, share * state_weight))
        torch.autograd.backward(outputs, gradients)
        return divergence

    def _head_gradient(self, features: Tensor, targets: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """Each chunk's logits are freed before the next one's are made."""
        losses, gradients = [], []
        for chunk, target in zip(self._student.chunks(features), self._student.chunks(targets), strict=True):
            chunk = chunk.detach().requires_grad_()
            loss = self._divergence(self._student.finish(chunk), self._teacher.finish(target)).sum() * weight
            gradients.append(torch.autograd.grad(loss, chunk)[0])
            losses.append(loss.detach())
        return torch.stack(losses).sum(), torch.cat(gradients)


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch's allocator for the CPU, and cuBLAS, raise a plain RuntimeError."""
    signs = "can't allocate memory", "out of memory", "ALLOC_FAILED"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def _sizes(shapes: Sequence[torch.Size]) -> list[int]:
    """Whichever way round a layer holds its weight."""
    return sorted(shape.numel() for shape in shapes)


def _require_gradient(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    needs_one = args and torch.is_grad_enabled() and not args[0].requires_grad
    return (args[0].detach().requires_grad_(), *args[1:]) if needs_one else args
