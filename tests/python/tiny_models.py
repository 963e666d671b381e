"""Small random models with a byte tokenizer, saved as a hub would hold them."""

import random

import tokenizers
import torch
import transformers

CONTEXT = 64
VOCABULARY = 257
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "initializer_range": 0.15}
_DECODER = _TEXT | {"bos_token_id": 256, "eos_token_id": 256}
_LLAMA = _SIZES | _DECODER | {"num_key_value_heads": 2, "head_dim": 8}
_MIXTURE = _LLAMA | {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_SHARED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}

FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 4} | _DECODER),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", _LLAMA),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA),
    "mixtral": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 4}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _MIXTURE | {"num_experts": 6}),
    "gpt_oss": ("GptOssForCausalLM", _MIXTURE | {"num_local_experts": 4, "rope_parameters": {"rope_type": "default"}}),
    "granite_moe": ("GraniteMoeForCausalLM", _MIXTURE | {"num_local_experts": 4}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _MIXTURE | _LATENT | _SHARED),
    "bert": ("BertForSequenceClassification", _SIZES | _TEXT),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 32, "patch_size": 4, "initializer_range": 0.15}),
}


def make(family, **changes):
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings | changes)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        # Uneven norms give inputs of uneven size, as trained models have.
        if parameter.ndim == 1 or name.endswith("_bias"):
            parameter.normal_(0, 0.1) if "bias" in name else parameter.log_normal_(0, 0.5)
    return model


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")


def save(model, folder):
    model.save_pretrained(folder)
    if model.main_input_name == "input_ids":
        tokenizer().save_pretrained(folder)
    else:
        (folder / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    return folder


def text(seed, lines=40):
    draw = random.Random(seed)
    return "".join("".join(chr(draw.randrange(33, 127)) for _ in range(50)) + "\n" for _ in range(lines))


def inputs(model):
    if model.main_input_name == "pixel_values":
        return torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(1)).mul(2).sub(1).to(model.device)
    return torch.tensor(tokenizer()(text(1))["input_ids"][: 4 * CONTEXT], device=model.device).view(4, CONTEXT)


@torch.no_grad()
def logits(model):
    return model(inputs(model)).logits.float().cpu()


@torch.no_grad()
def error(model, original):
    """How far apart the last hidden states are, relative to their size."""
    ours, theirs = (m.base_model(inputs(m)).last_hidden_state.float().cpu() for m in (model, original))
    return float((ours - theirs).norm() / theirs.norm())
