"""`evaluate`, and the way from `spmul prune` through `spmul eval` to `spmul generate`."""

import json
import math

import pytest
import torch
import transformers

import spmul
import tiny_models as tiny
from spmul import models
from spmul.cli._terminal import escaped


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "text.txt").write_text(tiny.text(2, lines=5))
    for family in ("llama", "bert"):
        tiny.save(tiny.make(family), folder / family)
        models.prune(folder / family, folder / f"{family}-2-4", method="magnitude", device="cpu")
    return folder


@torch.no_grad()
def test_figures_are_those_worked_out_directly(data, device):
    found = models.evaluate(data / "llama-2-4", text=data / "text.txt", device=device)
    original, pruned = tiny.make("llama"), models.load(data / "llama-2-4")
    windows = torch.tensor([tiny.tokenizer()(tiny.text(2, lines=5))["input_ids"]]).split(tiny.CONTEXT, dim=1)
    for model, figures in ((pruned, found.model), (original, found.original)):
        total = sum(float(model(window, labels=window).loss) * (window.numel() - 1) for window in windows)
        assert figures.perplexity == pytest.approx(math.exp(total / (found.tokens - len(windows))), rel=1e-3)
        assert figures.prompt_speed > 0 and figures.decode_speed > 0
    assert found.tokens == 255 and len(found.layer_errors) == 14

    block, name = original.model.layers[0], "model.layers.0.self_attn.q_proj"
    rows = block.input_layernorm(original.model.embed_tokens(torch.cat(windows, dim=1)))
    true = block.self_attn.q_proj(rows)
    error = (pruned.get_submodule(name)(rows) - true).norm() / true.norm()
    assert found.layer_errors[name] == pytest.approx(float(error), rel=1e-3)

    ours, theirs = (torch.cat([m(w).logits[0] for w in windows]).log_softmax(-1) for m in (pruned, original))
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    assert found.comparison.divergence == pytest.approx(float(divergence), rel=1e-2)
    assert found.comparison.agreement == pytest.approx(
        float((ours.argmax(1) == theirs.argmax(1)).float().mean()), abs=0.01
    )


def test_answers_are_what_each_model_generates(data):
    found = models.evaluate(data / "llama-2-4", prompts="Hello", tokens=128, device="cpu")
    for folder, figures in (("llama-2-4", found.model), ("llama", found.original)):
        model = transformers.AutoModelForCausalLM.from_pretrained(data / folder)
        assert figures.answers == {"Hello": "".join(models.generate(model, "Hello", max_new_tokens=32))}
    assert found.model.answers != found.original.answers
    assert found.tokens == 128 and found.comparison.divergence > 0.1 and found.model.perplexity is None


@torch.no_grad()
def test_a_classifier_and_an_embedding_model(data, tmp_path):
    lines = tiny.text(2, lines=5).splitlines()
    ids = torch.tensor(tiny.tokenizer()(lines)["input_ids"])
    found = models.evaluate(data / "bert-2-4", text=lines, device="cpu")
    ours, theirs = (m(ids).logits.log_softmax(-1) for m in (models.load(data / "bert-2-4"), tiny.make("bert")))
    assert found.comparison.divergence == pytest.approx(
        float((theirs.exp() * (theirs - ours)).sum(-1).mean()), rel=1e-3
    )
    assert found.comparison.cosine is found.model.perplexity is None and len(found.layer_errors) == 12

    encoder = tiny.make("bert").bert
    models.prune(tiny.save(encoder, tmp_path / "dense"), tmp_path / "2-4", method="magnitude", device="cpu")
    embeddings = (m(ids).last_hidden_state.mean(1) for m in (models.load(tmp_path / "2-4"), encoder))
    found = models.evaluate(tmp_path / "2-4", text=lines, device="cpu")
    assert found.comparison.cosine == pytest.approx(float(torch.cosine_similarity(*embeddings).mean()), rel=1e-4)


@pytest.mark.parametrize(("problem", "labels"), [("regression", 1), ("multi_label_classification", 3)])
def test_a_shift_of_every_output_is_noticed(tmp_path, problem, labels):
    model = tiny.make("bert", problem_type=problem, num_labels=labels)
    model.classifier.bias += 20
    tiny.save(model, tmp_path / "a")
    model.classifier.bias -= 30
    options = {"original": tmp_path / "a", "text": tiny.text(2, lines=5).splitlines(), "device": "cpu"}
    found = models.evaluate(tiny.save(model, tmp_path / "b"), **options).comparison
    if problem == "regression":
        assert (found.divergence, found.agreement) == (pytest.approx(900), 1)
    else:
        assert found.divergence > 5 and found.agreement == 0


def test_a_missing_or_foreign_original(data, tmp_path):
    models.prune(
        tiny.save(tiny.make("llama", intermediate_size=64), tmp_path / "a"), tmp_path / "b", method="magnitude"
    )
    (tmp_path / "a").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="original is left out"):
        assert models.evaluate(tmp_path / "b", device="cpu").original is None
    for original in ("bert", "llama"):
        with pytest.raises(spmul.ArgumentError, match="original"):
            models.evaluate(tmp_path / "b", original=data / original, device="cpu")


def test_the_commands(command, data, tmp_path):
    out, text = tmp_path / "out", data / "text.txt"
    status, said, notes = command("prune", data / "llama", "--out", out, "--text", text, "--skip", "up_proj")
    assert status == 0 and "Pruned 12 layers by refine on 255 tokens" in said and "block 2 of 2" in notes

    status, said, _ = command("eval", out, "--text", text, "--plot", tmp_path / "errors.svg")
    assert status == 0 and "Perplexity" in said and "Original" in said and "layers.1.mlp.down_proj" in said
    assert "Same top token" in said and "The capital of France is" in said
    assert "mlp.down_proj" in (tmp_path / "errors.svg").read_text()
    status, said, notes = command("eval", out, "--json")
    assert json.loads(said)["model"]["perplexity"] is None and "--text" in notes

    status, said, _ = command("generate", out, "Hello", "--max-new-tokens", 9)
    assert status == 0 and said == escaped("".join(models.generate(out, "Hello", max_new_tokens=9))) + "\n"


def test_the_commands_fail_in_one_line(command, data, tmp_path):
    for arguments in (
        ("prune", data / "llama", "--out", data / "llama"),
        ("eval", data / "llama", "--plot", tmp_path / "errors.doc"),
        ("generate", tmp_path, "Hello"),
    ):
        status, _, notes = command(*arguments)
        assert status == 1 and notes.startswith("error: ") and notes.count("\n") == 1
