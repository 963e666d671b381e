"""Runs vLLM's own layers, models and loaders on the CPU, as ranks of a gloo group.

vLLM's wheel has kernels for GPUs alone. On a platform that it does not know, its layers fall back on plain PyTorch.
Attention has no such fallback, so it is replaced by that of a single sequence with no cache. Nor has the
activation between experts' products.
"""

import os

import torch
from safetensors.torch import load_file


def start(rank, rendezvous):
    os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1", VLLM_LOGGING_LEVEL="ERROR", VLLM_MLA_DISABLE="1")
    torch.set_num_threads(1)
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    class PlainPlatform(CpuPlatform):
        _enum = platforms.PlatformEnum.OOT

    platforms._current_platform = PlainPlatform()

    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe import activation

    from spmul._vllm import register

    register()
    Attention.forward = attend
    activation.apply_moe_activation = activate
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(2, rank, f"file://{rendezvous}", rank, "gloo")
        distributed.initialize_model_parallel(2)


def attend(self, query, key, value):
    heads = (each.unflatten(-1, (-1, self.head_size)).transpose(0, 1) for each in (query, key, value))
    options = {"is_causal": self.attn_type == "decoder", "scale": self.impl.scale, "enable_gqa": True}
    return torch.nn.functional.scaled_dot_product_attention(*heads, **options).transpose(0, 1).flatten(1)


def activate(kind, output, sums, **_):
    from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul

    output.copy_({"silu": SiluAndMul, "swigluoai": SwigluOAIAndMul}[kind.value]().forward_native(sums))


def run(function, *arguments, **options):
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        try:
            return function(*arguments, **options)
        except Exception as error:  # Not all of vLLM's errors can be pickled.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error


def engine_config(folder, **options):
    from vllm.engine.arg_utils import EngineArgs

    usual = {"enforce_eager": True, "skip_tokenizer_init": True, "tensor_parallel_size": 2, "max_model_len": 64}
    return EngineArgs(str(folder), **usual | options).create_engine_config()


def load(folder, **options):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = engine_config(folder, **options)
    with set_current_vllm_config(config):
        return get_model(vllm_config=config)


def reload(first, second):
    """The first folder's model, given the second's weights at the same addresses."""
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    model = load(first)
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    initialize_layerwise_reload(model)
    model.load_weights(load_file(second / "model.safetensors").items())
    finalize_layerwise_reload(model, engine_config(first).model_config)
    assert addresses == {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    return model


def forward(model, ids):
    """A language model's logits, or an encoder's hidden states."""
    hidden = model(ids, torch.arange(len(ids)))
    return model.compute_logits(hidden) if hasattr(model, "lm_head") else hidden
