"""`generate` and its command."""

import io
import json
import math
import threading

import pytest
import torch
import transformers
from torch.nn import functional

import spmul
import tiny_models as tiny
from packed_models import packed
from spmul import models
from spmul.models._compiling import attend
from spmul.models._generate import _pieces, _sampling

TEMPLATE = "{% for message in messages %}{{ message.role[0] }}:{{ message.content }} {% endfor %}a:"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    for family in ("llama", "bert"):
        tiny.save(packed(family), folder / family)
    (tiny.save(packed("llama"), folder / "chat") / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def written(model, prompt="Hello", **options):
    return "".join(models.generate(model, prompt, **{"max_new_tokens": 20} | options))


def by_transformers(model, **options):
    ids = torch.tensor([tiny.tokenizer()("Hello")["input_ids"]], device=model.device)
    return tiny.tokenizer().decode(model.generate(ids, max_new_tokens=20, **options)[0, 5:], skip_special_tokens=True)


def test_greedy_text_is_that_of_transformers(data, device):
    model = models.load(data / "llama", device=device)
    plain = by_transformers(model)
    assert written(model) == plain and len(list(models.generate(model, "Hello", max_new_tokens=20))) > 1
    model.generation_config.update(repetition_penalty=1.5, do_sample=True, temperature=2.0, num_beams=2)
    assert written(model) == by_transformers(model, do_sample=False, num_beams=1) != plain


def test_rotary_embeddings_that_change_with_the_length(device):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0, 5.0, 6.0, 7.0]}
    settings = tiny.FAMILIES["llama"][1] | {"original_max_position_embeddings": 12, "pad_token_id": 0}
    model = transformers.Phi3ForCausalLM(transformers.Phi3Config(**settings, rope_parameters=rope)).eval().to(device)
    assert written(model, tokenizer=tiny.tokenizer(), compile=True) == by_transformers(model)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("mistral", {"sliding_window": 12})])
def test_compiled_text_is_the_same_each_time(family, changes):
    model = packed(family, **changes).cuda()
    texts = [written(model, tokenizer=tiny.tokenizer(), compile=True) for _ in range(2)]
    assert hasattr(model, "_compiled_call") and texts == [by_transformers(model)] * 2


@pytest.mark.parametrize("queries", [1, 3])
def test_attention_as_sums(queries):
    query, key, value = torch.randn(2, 4, queries, 8), torch.randn(2, 4, 9, 8), torch.randn(2, 4, 9, 6)
    for mask, scale in ((torch.arange(9) < 5, None), (torch.randn(2, 4, queries, 9), 0.7)):
        mask = mask.expand(2, -1 if mask.ndim > 1 else 1, queries, 9)
        expected = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        torch.testing.assert_close(attend(query, key, value, mask, scale=scale), expected)


def test_sampling(data, device):
    model, state = models.load(data / "llama", device=device), torch.get_rng_state()
    assert written(model, temperature=2, seed=1) == written(model, temperature=2, seed=1)
    assert written(model, temperature=2, seed=1) != written(model, temperature=2, seed=2)
    assert torch.equal(state, torch.get_rng_state())
    assert written(model, temperature=2, top_p=1e-6) == written(model, temperature=1e-60) == written(model)


def test_samples_follow_the_distribution():
    chances = torch.tensor([0.5, 0.3, 0.15, 0.05])
    scores = _sampling(2, 0.9, 0, torch.device("cpu"))(None, 2 * chances.log().expand(20_000, 4))
    found = scores.argmax(-1).bincount(minlength=4) / 20_000
    torch.testing.assert_close(found, torch.tensor([0.5, 0.3, 0.15, 0]) / 0.95, atol=0.015, rtol=0)


def test_writing_stops_at_an_end_token_and_at_the_contexts_end():
    model, tokenizer = tiny.make("gpt2"), tiny.tokenizer()
    assert 0 < len(written(model, "a" * 60, max_new_tokens=10**12, tokenizer=tokenizer)) <= 4
    model.generation_config.eos_token_id = list(range(tiny.VOCABULARY))
    assert list(models.generate(model, "a", tokenizer=tokenizer)) == []


def test_the_model_runs_only_while_a_piece_is_awaited(data):
    model, steps = models.load(data / "llama"), []
    model.register_forward_hook(lambda *_: steps.append(1))
    pieces = models.generate(model, "Hello", max_new_tokens=50)
    next(pieces)
    taken = len(steps)
    pieces.close()
    assert len(steps) == taken < 20 and "spmul generate" not in [thread.name for thread in threading.enumerate()]
    model.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        written(model)


def test_conversations_go_through_the_template(data):
    model = models.load(data / "chat")
    turns = [{"role": role, "content": text} for role, text in (("user", "A"), ("assistant", "B"), ("user", "C"))]
    assert written(model, "Why?", chat=True) == written(model, "u:Why? a:") != written(model, "Why?")
    assert written(model, "Why?", system="Be brief") == written(model, "s:Be brief u:Why? a:")
    assert written(model, turns, system="S") == written(model, "s:S u:A a:B u:C a:")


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
        ("chat", {"prompt": []}, "list of messages"),
        ("chat", {"prompt": ["Hello"]}, "message 0"),
        ("chat", {"prompt": [{"role": "system", "content": "A"}], "system": "B"}, "begin with a system prompt"),
        ("bert", {}, "predicts the next token"),
    ],
)
def test_bad_requests_fail_at_the_call(data, folder, options, message):
    with pytest.raises(spmul.ArgumentError, match=message):
        models.generate(data / folder, **{"prompt": "a"} | options)


def test_the_command(command, data, tmp_path, monkeypatch):
    turns = [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]
    (tmp_path / "turns.json").write_text(json.dumps({"messages": turns}))
    monkeypatch.setattr("sys.stdin", io.StringIO("C"))
    monkeypatch.setattr("spmul.cli.escape_all_output", lambda: None)  # Random bytes are often control characters.
    arguments = ("generate", data / "chat", "--max-new-tokens", 20, "--messages", tmp_path / "turns.json")
    assert command(*arguments, "--system", "S", "-") == (0, written(data / "chat", "s:S u:A a:B u:C a:") + "\n", "")
    (tmp_path / "turns.json").write_text("[")
    for failing, message in ((arguments, "not JSON"), (arguments[:2], "expected a prompt")):
        status, _, notes = command(*failing)
        assert status == 1 and message in notes


def test_a_template_that_takes_only_parts_gets_the_prompt():
    model, tokenizer = tiny.make("llama"), tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% for p in m.content if p.text %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    texts = ["".join(models.generate(model, "Hello", chat=chat, tokenizer=tokenizer)) for chat in (True, False)]
    assert texts[0] == texts[1]
