"""The general product, which picks an implementation by the kinds of its operands."""

from typing import Any

from spmul import _native
from spmul._core.activation import Activation
from spmul._core.arrays import Array
from spmul._core.errors import ArgumentError, DTypeError, GradientError
from spmul._core.modules import load
from spmul._core.operand import SparseOperand
from spmul._core.tracing import is_observed, is_tensor
from spmul._general.product import multiply
from spmul._structured.plan import Plan
from spmul._structured.settings import settings
from spmul._structured.weight import Sparse24


def _split(a: Any, b: Any) -> tuple[Sparse24, Array]:
    """The 2:4 operand and the dense one."""
    is_left = isinstance(a, Sparse24)
    weight, dense = (a, b) if is_left else (b, a)
    if isinstance(dense, Sparse24):
        raise DTypeError("a and b are both Sparse24; expected one dense operand, such as b.to_dense()")
    if weight._is_transposed == is_left:
        raise ArgumentError(
            f"{'w.T @ b' if is_left else 'a @ w'} would sum along the weight's ungrouped axis; "
            "use w @ b or a @ w.T, or compress the transpose"
        )
    return weight, dense


def matmul(
    a: Any,
    b: Any,
    *,
    alpha: Array | complex = 1,
    beta: Array | complex = 0,
    c: Any = None,
    bias: Array | float | None = None,
    activation: str | Activation | None = None,
    out_dtype: Any = None,
    out: Any = None,
    plan: Plan | None = None,
    fast: bool = False,
    kernel: str | None = None,
    scratch_bytes: int | None = None,
    semiring: str = "plus_times",
    mask: Any = None,
    one_off: bool = False,
) -> Any:
    """activation(alpha * (a @ b) + beta * c + bias), with a sparse operand on either side.

    A 2:4 weight goes in as `w @ b` or `a @ w.T`. Batches, `c` and `bias` broadcast as in NumPy: a bias [n] gives a
    value to each column, and [m, 1] to each row. `alpha` and `beta` are numbers, or vectors with a value for each row
    of the result. `c` may be `out`, and is not read where beta is 0. The other options are those of `linear`.

    With a `SparseMatrix`, types promote as in the result's library, and a wider result widens the sums. `alpha` and
    `beta` are numbers, and `c` defaults to `out`. The result is sparse if `a`, `b` and `c` all are; a sparse `out`
    has its contents replaced. `semiring` may also be "min_plus", "max_plus", "min_times" or "max_times".

    Sparse x sparse is computed only at the stored entries of `mask`, if there is one. It works in slices whose scratch
    stays within `scratch_bytes` (by default 256 MiB). Its factors keep the result's pattern for a repeat, unless the
    product is `one_off`.
    """
    if isinstance(a, Sparse24) or isinstance(b, Sparse24):
        if alpha is None or beta is None:  # The extension would take an absent factor for 1.
            raise DTypeError(f"{'alpha' if alpha is None else 'beta'} is None; expected a real number or an array")
        if scratch_bytes is not None:
            raise ArgumentError("scratch_bytes is for two general sparse factors; a 2:4 product needs no scratch")
        if semiring != "plus_times" or mask is not None or one_off:
            raise ArgumentError("semiring, mask and one_off are for a SparseMatrix, but a factor is a Sparse24")
        weight, dense = _split(a, b)
        if not (is_observed() and any(map(is_tensor, (dense, alpha, beta, c, bias, out)))):
            options = settings(activation, out_dtype, plan, fast, kernel)
            try:
                return _native.matmul(dense, weight._weight, options, weight is a, alpha, beta, c, bias, out)
            except GradientError:
                pass
        load("spmul._structured.tensors")
        from spmul._structured import tensors

        return tensors.multiply(
            dense,
            weight,
            is_left=not weight._is_transposed,
            alpha=alpha,
            beta=beta,
            c=c,
            bias=bias,
            activation=activation,
            out_dtype=out_dtype,
            out=out,
            plan=plan,
            fast=fast,
            kernel=kernel,
        )
    if plan is not None or kernel is not None:
        raise ArgumentError("plan and kernel choose among the 2:4 kernels, but neither a nor b is a Sparse24")
    return multiply(a, b, alpha, beta, c, bias, activation, out_dtype, out, scratch_bytes, semiring, mask, one_off)


SparseOperand._matmul = matmul
