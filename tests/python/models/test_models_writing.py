"""A model writes its own prose and conversations."""

import re
import time

import pytest
import torch
import transformers

import tiny_models
from spmul.models import _writing
from spmul.models._writing import write

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    tokenizer = tiny_models.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def mamba():
    config = transformers.MambaConfig(vocab_size=257, hidden_size=16, num_hidden_layers=1, state_size=4)
    return transformers.MambaForCausalLM(config).eval()


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_models.make("gpt2"),
        lambda: tiny_models.make("llama"),
        lambda: tiny_models.make("mistral", sliding_window=4),
        lambda: tiny_models.make("mistral", sliding_window=100),
        mamba,
    ],
    ids=["gpt2", "llama", "sliding", "never-sliding", "mamba"],
)
@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_whole_pass(make, device):
    model = make().to(device)
    text = torch.randint(256, (3, 12), generator=torch.Generator().manual_seed(0)).to(device)
    forward = _writing.CachedForward(model, 12)
    steps = torch.stack([forward(text[:, :end]) for end in range(1, 13)], dim=1)
    torch.testing.assert_close(steps, model(text).logits, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("temperature", [1, 0.5])
@torch.no_grad()
def test_tokens_follow_the_models_distribution(device, temperature):
    model = tiny_models.make("llama", initializer_range=0.4).to(device)
    text = write(
        model, tiny_models.tokenizer(), tokens=4096, length=2, seeds=torch.tensor([7]), temperature=temperature
    )
    expected = model(torch.tensor([[7]], device=device)).logits[0, 0].div(temperature).softmax(-1).cpu()
    torch.testing.assert_close(text[:, 1].bincount(minlength=257) / len(text), expected, atol=0.03, rtol=0)


def test_conversations_keep_to_the_template_and_prose_continues_the_seeds(device):
    model, tokenizer = tiny_models.make("llama").to(device), chat_tokenizer()
    seeds = torch.arange(100)
    text = write(model, tokenizer, tokens=250, length=64, seeds=seeds)
    assert text.shape == (4, 64)
    for row in text[0::2]:
        assert re.match(r"(?s)\[u\].{0,16}<end>\[a\].{0,32}<end>\[u\]", tokenizer.decode(row))
    assert (text[1::2, :8].diff() == 1).all()
    assert torch.equal(text, write(model, tokenizer, tokens=250, length=64, seeds=seeds))
    assert not torch.equal(text, write(model, tokenizer, tokens=250, length=64, seeds=seeds, seed=1))


def test_a_deadline_that_has_passed_gives_short_rows():
    text = write(tiny_models.make("llama"), chat_tokenizer(), tokens=1 << 20, length=64, deadline=time.monotonic())
    assert text.shape == (64, 2)


def test_a_batch_that_does_not_fit_is_halved():
    model = tiny_models.make("llama")

    def refuse_many(_, args):
        if len(args[0]) > 3:
            raise torch.OutOfMemoryError

    model.register_forward_pre_hook(refuse_many)
    assert write(model, tiny_models.tokenizer(), tokens=80, length=8).shape == (10, 8)


def test_a_template_that_drops_the_turns_is_named_and_prose_is_written():
    with pytest.warns(UserWarning, match="no conversations.*chat template"):
        assert write(tiny_models.make("llama"), chat_tokenizer("hello"), tokens=8, length=8).shape == (1, 8)
