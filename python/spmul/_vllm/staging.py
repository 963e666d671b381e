"""Collects a layer's stored tensors as vLLM reads them, until they can be packed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spmul._core.arrays import Type
from spmul._core.errors import FormatError
from spmul._io.model_folder import BITMASK, FLOAT_TYPES, WEIGHT, Form
from spmul._structured.formats.base import check_part
from spmul._vllm.shard import Span, Window

ShardId = str | int | tuple[int, ...] | None


def layout_of(form: Form | None, inputs: int) -> dict[str, tuple[tuple[Type, ...], int]]:
    """The types that each of a layer's tensors may have in a file, and its columns."""
    if form is None:
        return {WEIGHT: (FLOAT_TYPES, inputs)}
    return {name: (types, columns) for name, (types, (_, columns)) in form.parts(0).items()}


def held_layout(form: Form | None, window: Window, dtype: torch.dtype) -> dict[str, tuple[torch.dtype, int]]:
    """The type and columns of each tensor on this rank. Where a file has a choice of type, the model's is taken."""
    return {
        name: (getattr(torch, types[0].name) if len(types) == 1 else dtype, columns)
        for name, (types, columns) in layout_of(form and window.form_of(form), window.width).items()
    }


@dataclass
class Staging:
    """Each stored tensor has a parameter of bytes, so that parts of any type and width can lie in its rows.

    vLLM's own loader picks a rank's rows, since it knows how heads are split or repeated. Columns are cut here.
    """

    name: str
    spans: list[Span]
    window: Window
    inputs: int
    dtype: torch.dtype
    load_rows: Callable[..., None]

    def __post_init__(self) -> None:
        self._arrived: set[tuple[str, int]] = set()
        self._copied: set[str] = set()

    def _held(self, span: Span) -> dict[str, tuple[torch.dtype, int]]:
        return held_layout(span.form, self.window, self.dtype)

    def _view(self, span: Span, name: str, parameter: Tensor) -> Tensor:
        dtype, columns = self._held(span)[name]
        return parameter.data[:, : columns * dtype.itemsize].view(dtype)

    def parameters(self) -> dict[str, nn.Parameter]:
        row_bytes: dict[str, int] = {}
        for span in self.spans:
            for name, (dtype, columns) in self._held(span).items():
                row_bytes[name] = max(row_bytes.get(name, 0), -(-columns * dtype.itemsize // 4) * 4)  # Any type fits.
        return {name: self._parameter(name, size) for name, size in row_bytes.items()}

    def _parameter(self, name: str, row_bytes: int) -> nn.Parameter:
        def weight_loader(param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
            self._load(name, param, loaded_weight, loaded_shard_id)

        parameter = nn.Parameter(torch.empty(self.spans[-1].rows.stop, row_bytes, dtype=torch.uint8), False)
        vars(parameter).update(output_dim=0, weight_loader=weight_loader)
        return parameter

    def _parts(self, shard: ShardId) -> list[int]:
        if shard is None:
            return list(range(self.spans[-1].parts.stop))
        return list(shard) if isinstance(shard, tuple) else ["qkv".index(shard) if isinstance(shard, str) else shard]

    def _load(self, name: str, parameter: Tensor, tensor: Tensor, shard: ShardId) -> None:
        parts = self._parts(shard)
        span = next(span for span in self.spans if parts[0] in span.parts)
        label = f"{self.name}.{name}" + ("" if shard is None else f" (part {shard})")
        layout = layout_of(span.form, self.inputs)
        if name not in layout or parts[-1] not in span.parts:
            raise FormatError(f"tensor '{label}' does not fit the form that the config gives its layer")
        if name == WEIGHT and tensor.dim() == 2 and tensor.stride(0) == 1 < tensor.stride(1):
            tensor = tensor.T  # vLLM transposes GPT-2's weights, but a folder has them with a row for each output.
        types, columns = layout[name]
        check_part(label, tensor, types, (*tensor.shape[:1], columns), ", by the config")

        target: Any = self._view(span, name, parameter)
        target.output_dim = 0
        cut = tensor.narrow(1, self.window.first_column(name, span.form), target.shape[1])
        self.load_rows(target, cut, *(() if shard is None else (shard,)))
        self._arrived.update((name, part) for part in parts)
        if span.form and tensor.untyped_storage().resizable():  # What safetensors reads cannot be resized.
            self._copied.add(name)

    @property
    def is_empty(self) -> bool:
        return not self._arrived

    def finish(self, layer: nn.Module) -> list[dict[str, Tensor]]:
        """Each span's tensors. vLLM does not look for what a quantized checkpoint lacks, so that is done here."""
        arrived, copied = self._arrived, self._copied
        self.__post_init__()
        expected = {(name, part) for span in self.spans for name in self._held(span) for part in span.parts}
        if missing := expected - arrived:
            name, part = min(missing)
            which = f" (part {part})" if self.spans[-1].parts.stop > 1 else ""
            raise FormatError(f"the model's files lack the tensor '{self.name}.{name}'{which}")
        if WEIGHT in copied and BITMASK not in copied:  # Llama 4's code reorders the rows of q and k in this way.
            raise FormatError(
                f"vLLM's code for this model rearranges '{self.name}.{WEIGHT}' but not its bitmask, so the layer "
                "cannot be served packed. Leave it dense with `spmul prune --skip`"
            )
        return [
            {name: self._view(span, name, getattr(layer, name))[span.rows].contiguous() for name in self._held(span)}
            for span in self.spans
        ]
