"""Collects one projection of a mixture's experts as vLLM reads it, until it can be packed."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from spmul._core.errors import FormatError
from spmul._io.model_folder import Form
from spmul._structured.formats.base import check_part
from spmul._vllm.shard import Window
from spmul._vllm.staging import held_layout, layout_of


@dataclass(kw_only=True)
class ExpertStaging:
    """The part of a stack that one rank holds: some experts, and some of each one's rows or columns."""

    name: str
    form: Form | None
    """None for a projection that was left dense."""
    dtype: torch.dtype
    places: dict[int, int]
    """For each of this rank's experts, its place in the stack."""
    parts: dict[str, slice]
    """For each of vLLM's names of an expert's layers, its rows in the stack."""
    shape: tuple[int, int]
    """Of a stored layer, when it is dense."""
    rows: range
    """Those of a stored layer that this rank keeps."""
    window: Window
    _arrived: set[tuple[str, int, str]] = field(default_factory=set)

    @property
    def stack_shape(self) -> tuple[int, int]:
        """The experts and the rows of each."""
        return len(self.places), len(self.parts) * len(self.rows)

    def parameters(self) -> dict[str, nn.Parameter]:
        made = {}
        for name, (dtype, columns) in held_layout(self.form, self.window, self.dtype).items():
            made[name] = nn.Parameter(torch.empty(*self.stack_shape, columns, dtype=dtype), requires_grad=False)
            vars(made[name])["weight_loader"] = self._loader(name)
        return made

    def _loader(self, name: str) -> Callable[..., bool]:
        def weight_loader(
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            return self.load(name, param, loaded_weight, shard_id, expert_id)

        vars(weight_loader)["supports_moe_loading"] = True
        return weight_loader

    def load(self, name: str, stack: Tensor, tensor: Tensor, part: str, expert: int) -> bool:
        """Whether the expert is this rank's."""
        if expert not in self.places:
            return False
        types, columns = layout_of(self.form, self.shape[1])[name]
        check_part(f"{self.name}.{expert}.{part}.{name}", tensor, types, (self.shape[0], columns), ", by the config")
        target = stack.data[self.places[expert], self.parts[part]]
        own_rows = tensor[self.rows.start : self.rows.stop]
        target.copy_(own_rows.narrow(1, self.window.first_column(name, self.form), target.shape[1]))
        self._arrived.add((name, expert, part))
        return True

    @property
    def is_empty(self) -> bool:
        return not self._arrived

    def finish(self) -> None:
        """vLLM does not look for what a quantized checkpoint lacks, so that is done here."""
        names, arrived, self._arrived = layout_of(self.form, self.shape[1]), self._arrived, set()
        expected = {(name, expert, part) for name in names for expert in self.places for part in self.parts}
        if missing := expected - arrived:
            name, expert, part = min(missing)
            raise FormatError(f"the model's files lack the tensor '{self.name}.{expert}.{part}.{name}'")
