"""A new folder holds all that belongs to the model, no secret, and no wider permissions."""

import json
import stat

import pytest
import torch

import tiny_models as tiny
from packed_models import rewrite, tensors_in
from spmul import models

TOKEN = "hf_" + "aB3" * 12
BELONGING = {
    "README.md": "# A card, after opus-mt-sk-en-finetuned-on-news-commentary-v16",
    "token_classes.json": "[]",
    "modeling_key_value.py": "password = None",
    "LICENSE": "A licence",
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]),
    "1_Pooling/config.json": '{"pooling_mode_cls_token": true}',
    "2_Dense/model.safetensors": "its own weights",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
}
NOT_BELONGING = {
    "hf_token.json": "{}",
    "license_key.txt": "A",
    "NOTES.md": "password: hunter2",
    "database.json": '{"url": "postgres://me:word@localhost/db"}',
    ".env": "A=1",
    ".git/config": "[core]",
    "notes.txt": f"log in with {TOKEN}",
    "settings.yaml": "api_key: abcdefgh",
    "onnx/model.onnx": "dense weights",
    "optimizer.pt": "moments",
}
COMMANDS = {
    "prune": lambda source, out: models.prune(source, out, method="magnitude", device="cpu"),
    "convert": lambda source, out: models.convert(source, out, format="dense"),
    "recover": lambda source, out: models.recover(source, out, text=tiny.text(0).split(), tokens=2000, device="cpu"),
}


@pytest.fixture
def source(tmp_path):
    models.prune(tiny.save(tiny.make("bert").bert, tmp_path / "dense"), tmp_path / "source", method="magnitude")
    for name, text in (BELONGING | NOT_BELONGING).items():
        (tmp_path / "source" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "source" / name).write_text(text)
    return tmp_path / "source"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("command", COMMANDS)
def test_what_belongs_to_the_model_is_kept_and_nothing_else(source, tmp_path, command):
    rewrite(source, lambda tensors: tensors.update({"mtp.head.weight": torch.arange(6.0).view(2, 3)}))
    (tmp_path / "outside.txt").write_text("private")
    (source / "linked.txt").symlink_to(tmp_path / "outside.txt")
    (source / "mine.txt").touch(0o600)
    COMMANDS[command](source, out := tmp_path / "out")
    assert {name: (out / name).read_text() for name in BELONGING} == BELONGING
    assert not [name for name in (*NOT_BELONGING, "linked.txt", "mine.txt") if (out / name).exists()]
    assert torch.equal(tensors_in(out)["mtp.head.weight"], torch.arange(6.0).view(2, 3))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_private_model_stays_private(source, tmp_path, command):
    for path in (source, *source.rglob("*")):
        path.chmod(0o700 if path.is_dir() else 0o600)
    COMMANDS[command](source, out := tmp_path / "out")
    assert (out / "README.md").exists()
    assert not [path for path in (out, *out.rglob("*")) if mode_of(path) & 0o077]
    assert mode_of(out) == 0o700


def test_a_token_inside_a_file_that_is_needed_is_left_out(source, tmp_path):
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"token": TOKEN, "wandb_api_key": "0f" * 20}))
    COMMANDS["prune"](source, tmp_path / "out")
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text()) == settings | {
        "token": "",
        "wandb_api_key": "",
    }
