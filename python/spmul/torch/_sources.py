"""The dense layers that a SparseLinear can replace."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import spmul
from spmul.torch import _stacks
from spmul.torch._options import FLOAT_TYPES


def _conv1d_class(module: nn.Module) -> Any:
    """Hugging Face's Conv1D, a linear layer whose weight is [in, out]. It is found by name to spare the import."""
    found = (base for base in type(module).__mro__ if base.__name__ == "Conv1D" and hasattr(module, "nf"))
    return next(found, None)


def is_dense_layer(module: nn.Module) -> bool:
    is_sparse = hasattr(type(module), "_as_sparse24")  # A SparseLinear is an nn.Linear too.
    return (isinstance(module, nn.Linear) and not is_sparse) or _conv1d_class(module) is not None


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer's `.weight` is [in, out]."""
    return _conv1d_class(layer) is not None or getattr(layer, "_is_transposed", False)


class _OnlyProducts(TorchDispatchMode):
    """Refuses any operator but those that multiply matrices, add them or rearrange them."""

    _ALLOWED = frozenset(
        [
            "mm",
            "bmm",
            "addmm",
            "add",
            "add_",
            "t",
            "transpose",
            "permute",
            "view",
            "_unsafe_view",
            "unsqueeze",
            "squeeze",
            "expand",
            "clone",
        ]
    )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in self._ALLOWED:
            raise TypeError(func)
        return func(*args, **(kwargs or {}))


@torch.inference_mode(False)
def _is_plain_map(layer: nn.Linear) -> bool:
    """Whether a subclass's own forward is x @ weight.T + bias, as Falcon's is. It is run on a small copy.

    Values alone could miss a clamp, and operators alone a second bias. Together they decide: the allowed operators make
    a polynomial, and two polynomials that agree on large random integers are the same.
    """
    generator, twin = torch.Generator().manual_seed(0), copy.copy(layer)

    def draw(*shape: int) -> Tensor:
        return torch.randint(-(2**20), 2**20, shape, generator=generator, dtype=torch.float64, device="cpu")

    twin.in_features, twin.out_features = 12, 8
    twin._parameters = {"weight": draw(8, 12), "bias": None if layer.bias is None else draw(8)}  # type: ignore[dict-item]
    for twin.training, x in ((True, draw(3, 12)), (False, draw(2, 3, 12))):
        before, expected = dict(vars(twin)), nn.functional.linear(x, twin.weight, twin.bias)
        try:
            with _OnlyProducts():
                y = twin.forward(x)
        except Exception:  # The method is someone else's, and may fail in any way.
            return False
        has_side_effects = any(before.get(name) is not value for name, value in vars(twin).items())
        if has_side_effects or not isinstance(y, Tensor) or not torch.equal(y, expected):
            return False
    return len(inspect.signature(layer.forward).parameters) == 1


def obstacle(layer: nn.Module) -> str | None:
    """Why a dense layer does not simply compute x @ weight.T + bias in a type that spmul has."""
    weight = layer._parameters.get("weight")
    owner = layer.experts if isinstance(layer, _stacks.DenseStack) else layer
    if "_hf_hook" in vars(owner):
        return "Accelerate has dispatched it; call sparsify before dispatch_model, or load without device_map"
    if "forward" in vars(owner):
        return "it has a forward method of its own"
    if weight is None:
        return "its weight is computed; call torch.nn.utils.prune.remove or remove_parametrizations first"
    if layer._parameters.keys() - {"weight", "bias"} or layer._buffers or layer._modules:
        return "it holds more than a weight and a bias"
    if type(weight) not in (nn.Parameter, Tensor):
        return f"its weight is a {type(weight).__name__}, not a plain tensor"
    if weight.dtype not in FLOAT_TYPES:
        return f"its weight is {weight.dtype}, not float16, bfloat16 or float32"
    if weight.device.type not in ("cpu", "cuda", "meta"):
        return f"its weight is on {weight.device}, not on the CPU or a CUDA device"
    if owner is not layer:
        return _stacks.obstacle(owner)
    is_inherited = type(layer).forward is (_conv1d_class(layer) or nn.Linear).forward
    if not is_inherited and not (isinstance(layer, nn.Linear) and _is_plain_map(layer)):
        return "it has a forward method of its own, which is not a plain linear map"
    return None


def weight_of(layer: Any) -> Tensor:
    """The [..., out, in] weight of a dense layer, a dense stack or a SparseLinear."""
    if not is_dense_layer(layer) and not isinstance(layer, _stacks.DenseStack):
        return layer.to_dense()  # type: ignore[no-any-return]
    weight: Tensor = layer.weight.detach()
    return weight.mT if is_transposed(layer) else weight


def pruned(weight: Tensor, method: str | None) -> Tensor:
    return weight if method is None or weight.is_meta else spmul.prune(weight, method=method)
