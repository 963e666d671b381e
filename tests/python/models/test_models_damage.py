"""Random damage to version 2 folders, with experts and without."""

import json
import random
import re
import shutil
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch

import spmul
from fuzzing import mutated, seeds
from packed_models import config_in, configure, packed, tensors_in
from spmul import models

DATA = Path(__file__).parents[1] / "data"


def damage_tensors(tensors, rng):
    name = rng.choice([name for name in sorted(tensors) if "experts" in name] or sorted(tensors))
    tensor, way = tensors.pop(name), rng.randrange(6)
    if way == 0:
        tensors[re.sub(r"(?<=experts\.)\d+", rng.choice(["0", "01", "9", "9" * 20]), name)] = tensor
    elif way == 1:
        tensors[name] = rng.choice([tensor[:0], tensor[1:], tensor[..., 1:], tensor[None], tensor.flatten()]).clone()
    elif way == 2:
        tensors[name] = tensor.to(rng.choice([torch.uint8, torch.int8, torch.int64, torch.float16, torch.float64]))
    elif way == 3:
        tensors[name] = tensors[rng.choice(sorted(tensors))].clone()
    elif way == 4:
        tensors[name] = tensor.clone()
        if len(content := tensors[name].flatten().view(torch.uint8)):
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)


def damaged(config, tensors, rng):
    config, tensors, way = dict(config), dict(tensors), rng.randrange(5)
    if way == 0:
        config["quantization_config"] = mutated(config["quantization_config"], rng)
    elif way == 1:
        sizes = [key for key in config if re.search(r"_experts$|(hidden|intermediate)_size|hidden_layers", key)]
        config[rng.choice(sizes or ["n_embd"])] = rng.choice([-1, 0, 1, 2, 3, 8, 16])
    else:
        damage_tensors(tensors, rng)
    return config, tensors


def test_a_negative_count_of_blocks_is_refused(tmp_path):
    folder = shutil.copytree(DATA / "version-2-experts", tmp_path / "model")
    configure(folder, num_hidden_layers=-1)
    with pytest.raises(spmul.FormatError, match="-1"):
        models.load(folder)


def test_fuzzed_folders_run_or_are_refused(tmp_path):
    folders = [DATA / "version-2-experts", DATA / "version-2-folders" / "mixed"]
    for family, form in (("qwen3_moe", "4-bit"), ("mixtral", "int8")):
        packed(family, form, num_hidden_layers=1).save_pretrained(tmp_path / family)
        folders.append(tmp_path / family)
    sound, loaded, refused = [(config_in(folder), tensors_in(folder)) for folder in folders], 0, 0
    for seed in seeds(60):
        rng = random.Random(seed)
        config, tensors = damaged(*rng.choice(sound), rng)
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = models.load(tmp_path)
        except spmul.FormatError:
            refused += 1
            continue
        loaded += 1
        assert model(torch.arange(4)[None]).logits.shape == (1, 4, config["vocab_size"]), seed
    assert min(loaded, refused) > 3
