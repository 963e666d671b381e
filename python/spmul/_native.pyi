from collections.abc import Sequence
from typing import Any

def version() -> int: ...
def build_info() -> dict[str, Any]: ...
def gpu_info(index: int, /) -> dict[str, Any]: ...
def set_log(level: int, to_python: bool, /) -> None: ...

class Weight:
    def __init__(
        self,
        buffer: Any,
        type: int,
        shape: Sequence[int],
        pattern: int,
        bits: int,
        group_size: int,
        records_streams: bool = True,
        /,
    ) -> None: ...
    def compress(self, dense: Any, checks: bool, /) -> None: ...
    def to_dense(self) -> Any: ...
    def write_levels(self, levels: Any, scales: Any, /) -> None: ...
    def read_levels(self) -> tuple[Any, Any]: ...

def packed_bytes(type: int, shape: Sequence[int], pattern: int, bits: int, group_size: int, /) -> int: ...
def prune(weight: Any, pattern: int, method: int, /) -> Any: ...
def is_pruned(weight: Any, pattern: int, /) -> bool: ...
def compress_masked(weight: Any, mask: Any, packed: Weight, transposed: Weight | None, /) -> Any: ...
def transpose(packed: Weight, transposed: Weight | None, /) -> Any: ...
def apply_mask(weight: Any, mask: Any, out: Any, /) -> None: ...
def quantize_rows(x: Any, type: int, /) -> tuple[Any, Any]: ...

class Settings:
    def __init__(
        self,
        activation: int,
        threshold: float,
        upper_bound: float,
        scale: float,
        out_type: int,
        fast: bool,
        kernel: int,
        plan: str,
        gated: bool,
        residual_is_factor: bool,
        /,
    ) -> None: ...

def check_plan_text(json: str, /) -> None: ...

# With `ends`, these three are about grouped_linear: bias and weight_scale are then [groups, out] or [out].
def linear(
    x: Any,
    weight: Weight,
    settings: Settings,
    bias: Any,
    weight_scale: Any,
    input_scale: Any,
    out: Any,
    residual: Any = None,
    ends: Any = None,
    /,
) -> Any: ...
def explain(
    x: Any,
    weight: Weight,
    settings: Settings,
    bias: Any,
    weight_scale: Any,
    input_scale: Any,
    out: Any,
    residual: Any = None,
    ends: Any = None,
    /,
) -> str: ...
def tune(
    x: Any,
    weight: Weight,
    settings: Settings,
    bias: Any,
    weight_scale: Any,
    input_scale: Any,
    out: Any,
    residual: Any = None,
    ends: Any = None,
    /,
) -> tuple[str, float, float]: ...
def quantized_linear(
    x: Any, weight: Weight, settings: Settings, bias: Any, weight_scale: Any, residual: Any, /
) -> Any: ...
def matmul(
    dense: Any,
    weight: Weight,
    settings: Settings,
    is_weight_left: bool,
    alpha: Any,
    beta: Any,
    c: Any,
    bias: Any,
    out: Any,
    /,
) -> Any: ...

class Sparse:
    shape: tuple[int, int]
    type: int
    library: Any
    gpu: int | None
    entries: int
    bytes: int
    is_by_rows: bool
    @staticmethod
    def from_arrays(layout: int, shape: Sequence[int], rows: Any, columns: Any, values: Any, /) -> Sparse: ...
    @staticmethod
    def from_dense(dense: Any, /) -> Sparse: ...
    def view(self, operation: int, /) -> Sparse: ...
    def values(self) -> Any: ...
    def with_values(self, values: Any, /) -> Sparse: ...
    def add(self, alpha: complex, other: Sparse | None, beta: complex, type: int, /) -> Sparse: ...
    def to_arrays(self, layout: int, type: int, prefers_wide: bool, /) -> tuple[Any, Any, Any]: ...
    def to_dense(self) -> Any: ...

def multiply_plainly(a: Any, b: Any, out: Any, /) -> Any: ...
def multiply_into(a: Any, b: Any, options: tuple[Any, ...], out: Any, /) -> None: ...
def multiply_into_sparse(a: Any, b: Any, options: tuple[Any, ...], type: int, /) -> Sparse: ...
def sample_into(pattern: Sparse, a: Any, b: Any, values: Any, /) -> None: ...
def multiply_foreign(
    layout: int, shape: Sequence[int], rows: Any, columns: Any, values: Any, dense: Any, is_left: bool, /
) -> Any: ...
def explain_into(a: Any, b: Any, options: tuple[Any, ...], out: Any, /) -> str: ...
def check_output(out: Any, /) -> None: ...
def promote_types(a: int, b: int, /) -> int: ...
def promote_with_scalar(type: int, scalar_type: int, /) -> int: ...
