"""Generation, evaluation and the three commands."""

import json
import math

import pytest
import torch

import spmul
import tiny_models as tiny
from spmul import models
from spmul.models._decoder import Decoder, _OwnSteps, _static_cache
from spmul.models._generate import _pieces
from spmul.torch import sparsify


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "text.txt").write_text(tiny.text(2, lines=5))
    for family in ("llama", "bert"):
        tiny.save(tiny.make(family), folder / family)
        models.prune(folder / family, folder / f"{family}-2-4", method="magnitude", device="cpu")
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("llama", {}), ("qwen2", {}), ("qwen3", {}), ("mistral", {}), ("mistral", {"sliding_window": 6})],
)
@torch.no_grad()
def test_steps_give_the_logits_of_a_whole_pass(family, changes, device):
    model = tiny.make(family, **changes).to(device)
    sparsify(model, prune="strip", skip="lm_head")
    decoder = Decoder(model, 20)
    assert decoder.uses_graph == (device == "cuda")
    for tokens, start in zip(tiny.inputs(model)[:2, :20], (9, 1), strict=True):
        steps = [decoder.start(tokens[:start]).clone(), *(decoder.step(token).clone() for token in tokens[start:])]
        torch.testing.assert_close(torch.stack(steps), model(tokens[None]).logits[0, start - 1 :], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("mistral", {"sliding_window": 6})])
@torch.no_grad()
def test_the_static_cache_that_a_graph_would_use(family, changes):
    model = tiny.make(family, **changes)
    steps = _OwnSteps(model, _static_cache(model, 16))
    assert steps.is_static
    for tokens in tiny.inputs(model)[:2, :12]:
        found = [steps.read(tokens[:8]), *(steps.step(tokens[i : i + 1], torch.tensor([i])) for i in range(8, 12))]
        torch.testing.assert_close(torch.stack(found), model(tokens[None]).logits[0, 7:], rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, torch.int8])
@torch.no_grad()
def test_a_graph_with_branches_gives_the_bits_of_plain_steps(quantize):
    model = tiny.make("llama", hidden_size=1024, intermediate_size=2048, head_dim=128, initializer_range=0.02)
    sparsify(model.to("cuda", torch.bfloat16), prune="strip", quantize=quantize)
    tokens = tiny.inputs(model)[0]
    graphed, plain = Decoder(model, len(tokens)), Decoder(model, len(tokens))
    plain._graph = None
    assert graphed.uses_graph and torch.equal(graphed.start(tokens[:8]), plain.start(tokens[:8]))
    for token in tokens[8:]:
        assert torch.equal(graphed.step(token), plain.step(token))


def test_greedy_text_is_that_of_transformers(data, device):
    model, tokenizer = models.load(data / "llama-2-4", device=device), tiny.tokenizer()
    ids = torch.tensor([tokenizer("Hello")["input_ids"]], device=device)
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, 5:], skip_special_tokens=True)
    pieces = list(models.generate(model, "Hello", max_new_tokens=20))
    assert "".join(pieces) == expected and len(pieces) > 1


def test_sampling(data, device):
    model = models.load(data / "llama-2-4", device=device)

    def text(**options):
        return "".join(models.generate(model, "Hello", max_new_tokens=12, **options))

    assert text(temperature=2, seed=1) == text(temperature=2, seed=1) != text(temperature=2, seed=2)
    assert text(temperature=2, top_p=1e-6) == text(temperature=1e-30) == text()


def test_writing_stops_at_an_end_token_and_at_the_contexts_end():
    model, tokenizer = tiny.make("gpt2"), tiny.tokenizer()
    assert 0 < len("".join(models.generate(model, "a" * 60, max_new_tokens=10**12, tokenizer=tokenizer))) <= 4
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    assert list(models.generate(model, "a", tokenizer=tokenizer)) == []


def test_chat_wraps_the_prompt():
    model, tokenizer = tiny.make("llama"), tiny.tokenizer()
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    wrapped = list(models.generate(model, "Why?", chat=True, max_new_tokens=8, tokenizer=tokenizer))
    assert wrapped == list(models.generate(model, "Q: Why? A:", max_new_tokens=8, tokenizer=tokenizer))


def test_a_character_of_several_tokens_comes_whole():
    tokenizer = tiny.tokenizer()
    assert list(_pieces(tokenizer, tokenizer("é")["input_ids"], tokenizer("a€ é")["input_ids"])) == list("a€ é")


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("llama", {"prompt": "a" * 64}, "fewer than 64"),
        ("llama", {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ("llama", {"temperature": math.nan}, "temperature is nan"),
        ("llama", {"top_p": 0}, "top_p is 0"),
        ("llama", {"chat": True}, "no chat template"),
        ("bert", {}, "predicts the next token"),
    ],
)
def test_bad_requests_fail_at_the_call(data, folder, options, message):
    with pytest.raises(spmul.ArgumentError, match=message):
        models.generate(data / folder, **{"prompt": "a"} | options)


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
    rows = block.input_layernorm(original.model.embed_tokens(torch.cat(windows[:3])))
    error = (pruned.get_submodule(name)(rows) - block.self_attn.q_proj(rows)).norm() / block.self_attn.q_proj(
        rows
    ).norm()
    assert found.layer_errors[name] == pytest.approx(float(error), rel=1e-3)


def test_an_encoder_gets_sizes_and_layer_errors(data):
    found = models.evaluate(data / "bert-2-4", text=data / "text.txt", device="cpu")
    assert found.model.perplexity is None and len(found.layer_errors) == 12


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
    assert "mlp.down_proj" in (tmp_path / "errors.svg").read_text()
    status, said, notes = command("eval", out, "--json")
    assert json.loads(said)["model"]["perplexity"] is None and "--text" in notes

    status, said, _ = command("generate", out, "Hello", "--max-new-tokens", 9)
    assert status == 0 and said == "".join(models.generate(out, "Hello", max_new_tokens=9)) + "\n"


def test_the_commands_fail_in_one_line(command, data, tmp_path):
    for arguments in (
        ("prune", data / "llama", "--out", data / "llama"),
        ("eval", data / "llama", "--plot", tmp_path / "errors.doc"),
        ("generate", tmp_path, "Hello"),
    ):
        status, _, notes = command(*arguments)
        assert status == 1 and notes.startswith("error: ") and notes.count("\n") == 1


def test_ctrl_c_says_how_to_resume(command, data, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("spmul.models._pruning.pipeline._round", interrupt)
    status, _, notes = command("prune", data / "llama", "-o", tmp_path, "--method", "magnitude")
    assert status == 130 and "same command" in notes
