"""Stored folders of each version keep opening, and `convert` rewrites any of them with no change to a value."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import spmul
import tiny_models as tiny
from packed_models import assert_identical, config_in, configure, packed, packed_layers, rewrite, tensors_in
from spmul import models
from spmul._io import model_folder

DATA = Path(__file__).parents[1] / "data"
# Releases wrote these, and what `load` gave then is in each version's expected.safetensors. Never write them again.
STORED = [
    *(f"version-1-folders/{name}" for name in ("bf16", "int8", "fp8", "4-bit", "conv1d", "saved-again")),
    *(f"version-2-folders/{name}" for name in ("mixed", "conv1d")),
]


def expected_of(folder):
    tensors = safetensors.torch.load_file(folder.parent / "expected.safetensors")
    return {name.partition("/")[2]: t for name, t in tensors.items() if name.startswith(f"{folder.name}/")}


@torch.no_grad()
def assert_as_stored(model, folder):
    weights = expected_of(folder)
    torch.testing.assert_close(model(torch.arange(8)[None]).logits[0, -1], weights.pop("logits"), atol=0.05, rtol=0.05)
    assert packed_layers(model).keys() == weights.keys()
    assert all(torch.equal(layer.to_dense(), weights[name]) for name, layer in packed_layers(model).items())


@pytest.mark.parametrize("name", STORED)
def test_stored_folders_open_and_convert(tmp_path, name):
    model = models.load(DATA / name)
    assert_as_stored(model, DATA / name)
    if name.endswith("saved-again"):  # Its config says nothing of the packed weights.
        with pytest.raises(spmul.FormatError, match=r"spmul\.models\.load"):
            AutoModelForCausalLM.from_pretrained(DATA / name)
    else:
        assert_identical(AutoModelForCausalLM.from_pretrained(DATA / name), model)

    assert sorted(models.convert(DATA / name, tmp_path / "packed")) == sorted(packed_layers(model))
    assert model_folder.read(tmp_path / "packed").keys() == packed_layers(model).keys()
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path / "packed"), model)

    models.convert(DATA / name, tmp_path / "dense", format="dense")
    dense, notes = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", output_loading_info=True)
    assert not any(notes.values()) and "quantization_config" not in config_in(tmp_path / "dense")
    for layer_name, layer in packed_layers(model).items():
        assert torch.equal(dense.get_submodule(layer_name).weight, layer.weight + 0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_published_eight_bit_folders(tmp_path, dtype):
    """They may have one scale for a whole weight, in 16 bits, and scales for the inputs."""
    state = packed("llama", "int8" if dtype == torch.int8 else "fp8").state_dict()
    for name in [name for name in state if name.endswith("weight_scale")]:
        state[name], state[name.replace("weight", "input")] = state[name].max().bfloat16(), torch.ones(1)
    rewrite(
        tiny.save(tiny.make("llama"), tmp_path / "source"), lambda tensors: tensors.clear() or tensors.update(state)
    )
    sparsity = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4"}
    configure(
        tmp_path / "source", quantization_config={"quant_method": "compressed-tensors", "sparsity_config": sparsity}
    )
    models.convert(tmp_path / "source", tmp_path / "out")
    written = tensors_in(tmp_path / "out")
    assert not [name for name in written if name.endswith(("input_scale", "shape"))]
    for name in model_folder.read(tmp_path / "out"):
        assert torch.equal(written[f"{name}.weight"].view(torch.int8), state[f"{name}.compressed"].view(torch.int8))
        assert (written[f"{name}.weight_scale"] == state[f"{name}.weight_scale"]).all()
    assert_identical(AutoModelForCausalLM.from_pretrained(tmp_path / "source"), models.load(tmp_path / "out"))


@pytest.mark.parametrize("family", ["gpt2", "vit"])
def test_dense_to_packed_and_back_keeps_every_tensor_and_file(tmp_path, monkeypatch, family):
    models.convert(tiny.save(packed(family), tmp_path / "first"), tmp_path / "dense", format="dense")
    rewrite(tmp_path / "dense", lambda tensors: tensors.update({"spare.weight": torch.rand(3, 4).double()}))
    configure(tmp_path / "dense", dtype="bfloat16")
    (tmp_path / "dense/README.md").write_text("A model.")
    monkeypatch.setattr("spmul.models._convert._SHARD_BYTES", 20_000)
    models.convert(tmp_path / "dense", tmp_path / "packed")
    models.convert(tmp_path / "packed", tmp_path / "back", format="dense")
    assert (tmp_path / "packed/model.safetensors.index.json").is_file() and (tmp_path / "back/README.md").is_file()
    torch.testing.assert_close(tensors_in(tmp_path / "back"), tensors_in(tmp_path / "dense"), atol=0, rtol=0)
    assert config_in(tmp_path / "back") == config_in(tmp_path / "dense")
    assert_identical(type(packed(family)).from_pretrained(tmp_path / "packed", dtype="float32"), packed(family))


def test_pickled_weights(tmp_path):
    models.convert(tiny.save(packed("qwen2"), tmp_path / "first"), tmp_path / "old", format="dense")
    torch.save(tensors_in(tmp_path / "old"), tmp_path / "old/pytorch_model.bin")
    (tmp_path / "old/model.safetensors").unlink()
    models.convert(tmp_path / "old", tmp_path / "new")
    assert_identical(models.load(tmp_path / "new"), packed("qwen2"))


def test_the_command(command, tmp_path):
    source = DATA / "version-1-folders/4-bit"
    status, said, _ = command("convert", source, "--out", tmp_path / "out", "--format", "dense")
    assert status == 0 and "a dense folder with 7 2:4 layers" in said
    damaged = tiny.save(packed("llama"), tmp_path / "damaged")
    rewrite(damaged, lambda tensors: tensors["model.layers.1.mlp.up_proj.bitmask"].fill_(1))
    for message, *arguments in (
        ("already holds", source, "--out", tmp_path / "out"),
        ("gguf", source, "--out", tmp_path / "new", "--format", "gguf"),
        ("no 2:4 layer", tiny.save(tiny.make("llama"), tmp_path / "dense"), "--out", tmp_path / "new"),
        ("two bits", damaged, "--out", tmp_path / "new"),
    ):
        status, _, notes = command("convert", *arguments)
        assert status == 1 and message in notes and not (tmp_path / "new/config.json").exists()
