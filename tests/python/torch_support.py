"""Layers and inputs of small whole numbers, whose products every type and kernel must give exactly."""

import torch
from torch import nn

import spmul
from spmul.torch._state_parts import parts_of

FLOAT_TYPES = [torch.float16, torch.bfloat16, torch.float32]
QUANTIZED_TYPES = [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]


def whole_numbers(*shape, dtype=torch.float32, device="cpu", seed=0):
    """None is zero, so a pruned weight keeps exactly two of each four."""
    picks = torch.randint(4, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return torch.tensor([-2, -1, 1, 2], device="cpu")[picks].to(device, dtype)


def pruned_linear(in_features, out_features, *, bias=True, method="strip", seed=0, **place):
    layer = nn.Linear(in_features, out_features, bias, **place)
    layer.weight.data = spmul.prune(whole_numbers(out_features, in_features, seed=seed, **place), method=method)
    if bias:
        layer.bias.data = whole_numbers(out_features, seed=seed + 1, **place)
    return layer


def pruned_mlp(*, seed=0, **options):
    first, second = pruned_linear(16, 24, seed=seed, **options), pruned_linear(24, 10, seed=seed + 2, **options)
    return nn.Sequential(first, nn.ReLU(), second)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def held_bytes(module):
    """Of every tensor that the module keeps, registered or not."""
    kept = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, vars(module).values())]
    return sum(tensor.untyped_storage().nbytes() for tensor in kept)


def folder_tensors(layer):
    """What a model folder holds of a frozen layer."""
    parts = parts_of(layer)
    tensors = {name: parts[part] for part, name in layer._storage.options.format.FOLDER_NAMES.items()}
    return tensors if layer.weight_scale is None else {**tensors, "weight_scale": layer.weight_scale}
