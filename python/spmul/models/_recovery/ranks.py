"""The processes of a run: one, or those that `torchrun` started."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from spmul._core.errors import Error

T = TypeVar("T")


class Ranks:
    """Every process must make the same calls in the same order."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def largest(self, value: float) -> float:
        """Clocks and sums differ a little between processes, and all must take the same turns."""
        if self.size == 1:
            return value
        values = torch.zeros(self.size, dtype=torch.float64, device=self.device)
        values[self.rank] = value
        dist.all_reduce(values)  # A sum keeps a NaN, which a maximum may drop.
        return float(values.max())

    def wait(self) -> None:
        self.largest(0)

    def by_first(self, action: Callable[[], T]) -> T:
        """Runs `action` in the first process. All get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (Error, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, device=self.device)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]

    def broadcast(self, tensor: Tensor, owner: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, owner)
        return tensor

    def shard(self, model: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Moves a model to the device, with its blocks split by FSDP2. The head stays whole, to be called alone."""
        if self.size > 1:
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # The import takes a second.

            mesh = dist.device_mesh.init_device_mesh(self.device.type, (self.size,))
            policy = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
            tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each.weight.requires_grad]
            whole = set(model.parameters()) - {each for part in (*blocks, *tables) for each in part.parameters()}
            for block in (*blocks, *tables):
                fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params=whole)
        model.to(self.device)

    def gathered(self, tensor: Any) -> Tensor:
        """The whole of a sharded parameter or gradient."""
        whole: Tensor = tensor if self.size == 1 else tensor.full_tensor()
        return whole

    def assign(self, parameters: Sequence[Any], values: Tensor) -> None:
        """Gives each parameter this process's rows of its whole value."""
        if self.size > 1:
            parameters = [parameter.to_local() for parameter in parameters]
            first = self.rank * -(-values.shape[1] // self.size)
            values = values[:, first : first + len(parameters[0])]
        torch._foreach_copy_(list(parameters), values.unbind())


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Uses the program's process group, or starts one if `torchrun` started the program."""
    with contextlib.ExitStack() as stack:
        is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
        if device.type == "cuda":
            if is_launched:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index)))
            stack.enter_context(torch.cuda.device(device))
        if is_launched and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        yield Ranks(device)
