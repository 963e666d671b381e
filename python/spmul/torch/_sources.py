"""The dense layers that a SparseLinear can replace."""

from typing import Any

from torch import Tensor, nn

import spmul
from spmul.torch._options import FLOAT_TYPES


def _conv1d_class(module: nn.Module) -> Any:
    """Hugging Face's Conv1D, a linear layer whose weight is [in, out]. It is found by name to spare the import."""
    found = (base for base in type(module).__mro__ if base.__name__ == "Conv1D" and hasattr(module, "nf"))
    return next(found, None)


def is_dense_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _conv1d_class(module) is not None


def is_transposed(layer: nn.Module) -> bool:
    """Whether the layer's `.weight` is [in, out]."""
    return _conv1d_class(layer) is not None or getattr(layer, "_is_transposed", False)


def obstacle(layer: nn.Module) -> str | None:
    """Why a dense layer does not simply compute x @ weight.T + bias in a type that spmul has."""
    weight = layer._parameters.get("weight")
    if "_hf_hook" in vars(layer):
        return "Accelerate has dispatched it; call sparsify before dispatch_model, or load without device_map"
    if type(layer).forward is not (_conv1d_class(layer) or nn.Linear).forward or "forward" in vars(layer):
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
    return None


def weight_of(layer: Any) -> Tensor:
    """The [out, in] weight of a dense layer or a SparseLinear."""
    if not is_dense_layer(layer):
        return layer.to_dense()  # type: ignore[no-any-return]
    weight: Tensor = layer.weight.detach()
    return weight.T if is_transposed(layer) else weight


def pruned(weight: Tensor, method: str | None) -> Tensor:
    return weight if method is None or weight.is_meta else spmul.prune(weight, method=method)
