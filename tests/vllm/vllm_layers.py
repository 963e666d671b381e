"""Builds vLLM's linear layers from the tensors of spmul's."""

import torch

from spmul._io import model_folder
from spmul.torch import SparseLinear, _folder
from torch_support import folder_tensors

FORMS = {
    "dense": None,
    "16-bit": {},
    "int8": {"quantize": torch.int8},
    "fp8": {"quantize": torch.float8_e4m3fn},
    "4-bit": {"bits": 4},
    "4-bit in 32s": {"bits": 4, "group_size": 32},
    "4-bit by rows": {"bits": 4, "group_size": None},
    "8-bit levels": {"bits": 8},
}


def source(form, inputs, outputs, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    dense = torch.nn.Linear(inputs, outputs, dtype=dtype)
    dense.weight.data *= torch.rand(inputs).to(dtype) + torch.arange(inputs).to(dtype) / 64  # Scales then differ.
    return dense if FORMS[form] is None else SparseLinear.from_dense(dense, prune="strip", **FORMS[form])


def stored(layer):
    tensors = folder_tensors(layer) if isinstance(layer, SparseLinear) else {"weight": layer.weight.data}
    return tensors | {"bias": layer.bias.data}


def build(kind, sizes, sources, name="proj", change=lambda tensors: tensors, **options):
    """`sources` maps each stored layer's name to its shard id and itself."""
    from vllm.model_executor.layers import linear

    from spmul._vllm.config import SpmulConfig

    forms = {part: _folder.form_of(each) for part, (_, each) in sources.items() if isinstance(each, SparseLinear)}
    config = SpmulConfig.from_config(model_folder.describe(forms))
    options = {"params_dtype": torch.bfloat16, "bias": True, "return_bias": False} | options
    layer = getattr(linear, kind)(*sizes, quant_config=config, prefix=name, **options)
    for shard, each in sources.values():
        for part, tensor in change(stored(each)).items():
            parameter = getattr(layer, part)
            parameter.weight_loader(parameter, tensor, *(() if shard is None else (shard,)))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def tokens(inputs, dtype=torch.bfloat16):
    return torch.randn(5, inputs, generator=torch.Generator().manual_seed(1)).to(dtype)


def assert_near(got, want, tolerance=0.01):
    assert got.shape == want.shape and got.dtype == want.dtype
    assert (got.float() - want.float()).abs().max() <= tolerance * want.float().abs().max()
