"""Calibration sees what the model would see: `prune` against a slow pruner that reruns the model for each block."""

import copy

import pytest
import torch
import transformers

import spmul
import tiny_models as tiny
from packed_models import configure, packed_layers
from spmul import models
from spmul.models._pruning import blocks, pipeline

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT = {"vocab_size": 260, "pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 256}
BASE = SIZES | TEXT | {"max_position_embeddings": 64, "initializer_range": 0.15}
GROUPED = BASE | {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
FAMILIES = {
    "LlamaForCausalLM": GROUPED,
    "OPTForCausalLM": BASE | {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "GPTJForCausalLM": BASE | {"rotary_dim": 4},
    "GPTNeoXForCausalLM": BASE,
    "FalconForCausalLM": BASE,  # Its layers are a subclass of nn.Linear.
    "BloomForCausalLM": BASE,
    "Gemma2ForCausalLM": WINDOWED,  # Its blocks take different masks.
    "Gemma3ForConditionalGeneration": {"text_config": WINDOWED, "vision_config": VISION, "mm_tokens_per_image": 4},
    "LlavaForConditionalGeneration": {  # Its vision tower has more weights than its language model.
        "text_config": GROUPED | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model", "num_hidden_layers": 6},
    },
    "Lfm2ForCausalLM": GROUPED | {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16},
    "T5EncoderModel": TEXT
    | {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 3, "num_heads": 4},  # Hands on a bias.
    "MPNetModel": BASE | {"pad_token_id": 1},
    "DebertaV2Model": BASE | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "conv_kernel_size": 3},
    "AlbertModel": BASE | {"embedding_size": 16},  # It calls one block three times.
    "ModernBertModel": BASE | {"local_attention": 8, "cls_token_id": 256, "sep_token_id": 256},
}
LINES = [line[: 20 + 10 * (index % 3)] for index, line in enumerate(tiny.text(0, lines=12).splitlines())]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def make(family, **changes):
    model_class = getattr(transformers, family)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**FAMILIES.get(family, {}) | changes)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Uneven inputs make the masks depend on them.
            parameter.add_(torch.randn_like(parameter) / 2)
    return model


def slow_wanda(model, batches, names):
    for prefix in blocks.find_blocks(model):
        layers = {name: model.get_submodule(name) for name in names if name.startswith(f"{prefix}.")}
        squares = dict.fromkeys(layers.values(), 0)

        def note(layer, arguments, squares=squares):
            squares[layer] += arguments[0].flatten(0, -2).square().sum(0)

        hooks = [layer.register_forward_pre_hook(note) for layer in layers.values()]
        for batch in batches:
            model(**batch)
        for hook, layer in zip(hooks, layers.values(), strict=True):
            hook.remove()
            layer.weight *= spmul.prune(layer.weight * squares[layer].sqrt()) != 0


@pytest.fixture
def batches(monkeypatch):
    """What `prune` calibrates on, which it runs in fp32."""
    seen, make_feed = [], pipeline.make_feed
    monkeypatch.setattr(blocks, "fast_product_type", lambda _: torch.float32)
    monkeypatch.setattr(pipeline, "make_feed", lambda *given: seen.extend(given[1]) or make_feed(*given))
    return seen


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_masks_are_those_of_the_slow_pruner(family, batches, device):
    model, slow = make(family), make(family)
    report = models.prune(model, tokenizer=tiny.tokenizer(), method="wanda", text=LINES, context=48, device=device)
    assert len({batch["input_ids"].shape for batch in batches}) > 1
    assert report.pruned and not report.kept_dense and not any("vision" in name for name in report.pruned)
    slow_wanda(slow, batches, report.pruned)
    assert tuple(packed_layers(model)) == report.pruned
    for name, layer in packed_layers(model).items():
        assert (layer.to_dense() != slow.get_submodule(name).weight).float().mean() < 0.005, name  # Near ties.


@pytest.mark.parametrize("family", ["Gemma3ForConditionalGeneration", "T5EncoderModel", "AlbertModel"])
@torch.no_grad()
def test_the_default_method_beats_magnitude_and_its_folder_opens(family, tmp_path, device):
    original, errors = make(family), []
    ids = torch.tensor(tiny.tokenizer()(LINES[::3])["input_ids"])
    for method in ("refine", "magnitude"):
        options = {"tokenizer": tiny.tokenizer(), "text": LINES, "context": 48, "device": device}
        models.prune(original, tmp_path / method, method=method, **options)
        errors.append((models.load(tmp_path / method)(input_ids=ids)[0] - original(input_ids=ids)[0]).norm())
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: make("T5ForConditionalGeneration", **FAMILIES["T5EncoderModel"]), "encoder and a decoder"),
        (lambda: make("CLIPModel", text_config=BASE, vision_config=VISION), "cannot run on input_ids alone"),
        (lambda: torch.nn.Linear(4, 4), "expected a transformers model"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_work(model, message, tmp_path):
    with pytest.raises(spmul.ArgumentError, match=message):
        models.prune(model(), tmp_path / "out", tokenizer=tiny.tokenizer(), text=LINES, progress=pytest.fail)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("text", "share"), [(None, 0.5), (LINES * 9, 0.25)], ids=["alone", "beside text"])
def test_a_chat_model_calibrates_on_conversations_that_it_writes(batches, text, share, device):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    report = models.prune(
        tiny.make("llama"), tokenizer=tokenizer, method="wanda", text=text, tokens=1024, device=device
    )
    rows = [tokenizer.decode(row) for batch in batches for row in batch["input_ids"]]
    chats = [row for row in rows if row.startswith("<user>") and "<end><assistant>" in row]
    assert report.tokens == 1024 and len(chats) == share * len(rows) and len(set(chats)) == len(chats)


def test_a_block_that_takes_a_size():
    model = make("BeitModel", **VISION, use_relative_position_bias=True)
    batch = {"pixel_values": torch.randn(2, 3, 16, 16)}
    (call,) = pipeline.make_feed(model, [batch], torch.device("cpu")).calls(next(iter(blocks.find_blocks(model))))
    assert torch.equal(call.hidden, model(**batch, output_hidden_states=True).hidden_states[0])


def test_an_embedding_model_is_pruned_without_the_head_that_its_config_names(tmp_path):
    configure(tiny.save(make("MPNetModel"), tmp_path / "a"), architectures=["MPNetForMaskedLM"])
    (tmp_path / "a/1_Pooling").mkdir()
    (tmp_path / "a/1_Pooling/config.json").write_text("{}")
    models.prune(tmp_path / "a", tmp_path / "b", method="magnitude")
    assert type(models.load(tmp_path / "b")) is transformers.MPNetModel


def test_a_model_in_memory_changes_only_without_out_and_only_at_the_end(tmp_path):
    model, options = tiny.make("llama"), {"tokenizer": tiny.tokenizer(), "text": LINES, "device": "cpu"}
    before = copy.deepcopy(model.state_dict())
    models.prune(model, tmp_path, **options)
    with pytest.raises(ZeroDivisionError):
        models.prune(model, progress=lambda done, total: 1 / (total - done), **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    models.prune(model, **options)
    assert torch.equal(tiny.logits(model), tiny.logits(models.load(tmp_path)))
    assert packed_layers(model) and transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token == "<end>"


@pytest.mark.gpu
def test_a_gpu_takes_more_tokens_by_default():
    from spmul.models._pruning.calibration import default_tokens

    assert default_tokens([576, 576, 1536], torch.device("cuda", 0)) >= 4 * default_tokens([1536], torch.device("cpu"))
