"""Tiny models with packed layers, and ways to look at and damage their folders."""

import json

import safetensors.torch
import torch

import tiny_models as tiny
from spmul.torch import SparseLinear, sparsify

FORMS = {
    "plain": {},
    "int8": {"quantize": torch.int8},
    "fp8": {"quantize": torch.float8_e4m3fn},
    "4-bit": {"bits": 4, "group_size": 32},
}


def packed(family, form="plain", **changes):
    model = tiny.make(family, **changes)
    sparsify(model.base_model, prune="strip", **FORMS[form])
    return model


def packed_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, SparseLinear)}


def assert_identical(model, expected):
    """The same layers in the same forms, and the same bits in every tensor."""
    forms = [{name: layer.extra_repr() for name, layer in packed_layers(m).items()} for m in (model, expected)]
    assert forms[0] == forms[1] and forms[0]
    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(tensor.cpu().float(), theirs[name].cpu().float()), name


def tensors_in(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in safetensors.torch.load(path.read_bytes()).items()}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rewrite(folder, change):
    tensors = tensors_in(folder)
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def configure(folder, **settings):
    (folder / "config.json").write_text(json.dumps(config_in(folder) | settings))
