"""Swapping a model's dense layers for sparse ones."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import overload

import torch
from torch import Tensor, nn

from spmul._core.errors import ArgumentError, PatternError
from spmul.torch import _sources
from spmul.torch._layer import SparseLinear
from spmul.torch._model_layers import Layers, tensors_of
from spmul.torch._options import Options, prune_method
from spmul.torch._stacked_layer import sparse_like


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """What `sparsify` did with one layer."""

    name: str
    converted: bool
    reason: str = ""
    """Why the layer was left as it was."""
    bytes_saved: int = 0
    """Negative for a trainable layer, and for one so small that padding outweighs the saving."""
    error: float = 0.0
    """The norm of what pruning removed, over the weight's norm."""


@dataclass(frozen=True)
class Report(Sequence[LayerReport]):
    """One entry for each linear layer, in the model's order. It prints as a table."""

    layers: tuple[LayerReport, ...]

    @property
    def bytes_saved(self) -> int:
        return sum(layer.bytes_saved for layer in self.layers)

    @overload
    def __getitem__(self, index: int) -> LayerReport: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[LayerReport]: ...
    def __getitem__(self, index: int | slice) -> LayerReport | Sequence[LayerReport]:
        return self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def __str__(self) -> str:
        width = max((len(layer.name) for layer in self.layers), default=0)
        lines = [
            f"{layer.name:{width}}  converted, {layer.bytes_saved:,} bytes saved, pruning error {layer.error:.3g}"
            if layer.converted
            else f"{layer.name:{width}}  left: {layer.reason}"
            for layer in self.layers
        ]
        converted = sum(layer.converted for layer in self.layers)
        return "\n".join([*lines, f"{converted} of {len(self)} layers converted, {self.bytes_saved:,} bytes saved"])


def _bytes_of(module: nn.Module) -> int:
    return sum(tensor.nbytes for _, tensor in tensors_of(module))


def _covered(names: list[str], pattern: str) -> set[str]:
    return {
        name for name in names if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


def _skipped_names(model: nn.Module, layers: Layers, skip: str | Iterable[str]) -> set[str]:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    names += [alias for aliases in layers.aliases.values() for alias in aliases]  # A dense stack is no module.
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip:
        if not isinstance(pattern, str):
            raise ArgumentError(f"skip holds a {type(pattern).__name__}; expected names of modules")
        covered = _covered(names, pattern) or _covered(names, f"*.{pattern}")
        if not covered:
            warnings.warn(f"skip names {pattern!r}, which matches no module of the model", stacklevel=3)
        skipped |= covered
    return skipped


def _pruning_error(weight: Tensor, pruned: Tensor) -> float:
    if pruned is weight:
        return 0.0
    rows = max(1, (1 << 20) // max(1, weight.shape[1:].numel()))  # Sums need fp32, but not a whole layer of it.
    squares = torch.zeros(2, dtype=torch.float64, device=weight.device)
    for before, after in zip(weight.split(rows), pruned.split(rows), strict=True):
        squares += (
            torch.stack([torch.linalg.vector_norm(t, dtype=torch.float32) for t in (before - after, before)]) ** 2
        )
    removed, whole = squares.tolist()
    return float((removed / whole) ** 0.5) if whole else 0.0


def _convert(layers: Layers, name: str, prune: str | None, options: Options) -> LayerReport:
    old = layers[name]
    reason = layers.obstacle(name)
    # A quantized layer stays so unless the options ask for something else.
    if isinstance(old, SparseLinear) and options in (old._storage.options, Options(old.trainable)):
        reason = "it is a SparseLinear already"
    if reason is None and (weight := _sources.weight_of(old)).is_meta:
        reason = "its weight is on the meta device, and has no values"
    if reason is None and options.trainable and not weight.any():
        reason = "its weight is all zeros, so a mask would leave nothing to train"
    if reason is not None:
        return LayerReport(name=name, converted=False, reason=reason)

    pruned = _sources.pruned(weight, prune)
    try:
        new = sparse_like(old, pruned, options)
    except PatternError as error:
        reason = f"it is not 2:4 (first at row {error.row}, column {error.column}), and prune was not given"
        return LayerReport(name=name, converted=False, reason=reason)
    report = LayerReport(
        name=name, converted=True, bytes_saved=_bytes_of(old) - _bytes_of(new), error=_pruning_error(weight, pruned)
    )
    layers.replace(name, new)
    return report


def sparsify(
    model: nn.Module,
    prune: str | bool | None = None,
    skip: str | Iterable[str] = (),
    *,
    trainable: bool = False,
    quantize: torch.dtype | None = None,
    bits: int | None = None,
    group_size: int | None = 128,
) -> Report:
    """Swaps the model's 2:4 `nn.Linear` and `Conv1D` layers for `SparseLinear`, in place and one at a time.

    The stacked experts of a transformers model become `SparseExperts`, and their routers stay dense.

    Args:
        model: Any module. Layers that cannot be swapped keep working as they are, and the report says why.
        prune: "strip" (or True) or "tile" prunes the layers by magnitude first. By default no weight changes.
        skip: Names of modules to leave, with everything inside them. Shell wildcards work. A name that no module
            has in full is taken for the end of names, as "q_proj" is.
        trainable: Whether the kept weights can be trained. A later call without it packs them again.
        quantize: `torch.int8`, `torch.float8_e4m3fn` or `torch.float8_e5m2`, for 8-bit weights and inputs.
        bits: 4 or 8 quantizes the weights alone, as `spmul.quantize` does.
        group_size: With `bits`, the inputs that share a scale, or None for a whole row.
    """
    method, options = prune_method(prune), Options.checked(trainable, quantize, bits, group_size)
    layers = Layers(model)
    skipped = _skipped_names(model, layers, skip)
    return Report(
        tuple(
            _convert(layers, name, method, options)
            if skipped.isdisjoint(aliases)
            else LayerReport(name=name, converted=False, reason="skip names it")
            for name, aliases in layers.aliases.items()
        )
    )
