"""Runs transformers' `generate` at batch 1. On a GPU, a long text gets the static cache and a compiled step."""

import collections
import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers.generation.utils import DeferredStopCheck

REPAYING_TOKENS = 2048
"""Compiling a block takes about as long as the host spends on it in this many uncompiled steps."""

# A longer cache compiles the step again, so lengths are rounded up to this.
_CACHE_STEP = 256
# Left to the model's config, these would sample, or give more than one sequence of tokens.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "return_dict_in_generate": False,
    "penalty_alpha": None,
}
_IS_COMPILED = contextvars.ContextVar("is_compiled", default=False)


def write_tokens(model: Any, prompt: Sequence[int], count: int, *, compile: bool | None, **options: Any) -> None:
    """Writes up to `count` tokens after the prompt, to the `streamer` among the options of `generate`."""
    ids = torch.tensor([prompt], device=model.device)
    options |= _GREEDY | {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "max_length": None}
    options["pad_token_id"] = 0  # One sequence is never padded, but transformers warns if there is no such token.
    if not will_compile(model, count, compile):
        model.generate(ids, disable_compile=True, **options)
        return
    length = -(-(len(prompt) + count) // _CACHE_STEP) * _CACHE_STEP
    with _host_running_ahead():
        _allow_graphs_on_this_thread()
        model.generate(ids, cache_implementation="static", max_cache_len=length, compile_config=_CONFIG, **options)


def will_compile(model: Any, count: int, compile: bool | None) -> bool:
    """Uncompiled, the host cannot launch kernels as fast as a GPU runs them, and packed layers gain nothing."""
    # These rotary embeddings change with the length, and some models then start a new cache.
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    is_static = getattr(model, "_can_compile_fullgraph", False) and "dynamic" not in rope and "longrope" not in rope
    if model.device.type != "cuda" or not is_static or hasattr(model, "hf_device_map"):
        return False
    return count >= REPAYING_TOKENS if compile is None else compile


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, with one token's written as sums that the compiler spreads over the whole GPU.

    With a mask, PyTorch's fused kernel gives each head one block of threads, and needs a copy of the cache for each
    query head. At a few thousand tokens that takes as long as the packed layers do.
    """
    if query.shape[-2] != 1 or attn_mask is None or dropout_p or is_causal or enable_gqa:
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    scores = (query.float() * key).sum(-1).unsqueeze(-2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return (scores.softmax(-1).mT * value).sum(-2, keepdim=True).to(query.dtype)


def compile_step(graph: torch.fx.GraphModule, inputs: list[Any], **_: object) -> Callable[..., Any]:
    """A back end for `torch.compile`: Inductor with CUDA graphs, as transformers has by default, and `attend`."""
    from torch._inductor.compile_fx import compile_fx

    for node in graph.graph.nodes:
        if node.target is functional.scaled_dot_product_attention:
            node.target = attend
    graph.recompile()
    step: Any = compile_fx(graph, inputs, config_patches={"triton.cudagraphs": True})
    return step  # type: ignore[no-any-return]


_CONFIG = transformers.CompileConfig(backend=compile_step, dynamic=False)


@contextlib.contextmanager
def _host_running_ahead() -> Iterator[None]:
    """Lets the host prepare a step while the GPU runs the one before, which transformers 5.17 does only on Apple's."""
    if "is_compiled" in inspect.signature(DeferredStopCheck.is_supported).parameters:
        yield
        return
    _widen_deferred_check()
    token = _IS_COMPILED.set(True)
    try:
        yield
    finally:
        _IS_COMPILED.reset(token)


@functools.cache
def _widen_deferred_check() -> None:
    is_supported = DeferredStopCheck.is_supported
    DeferredStopCheck.is_supported = lambda *args, **kwargs: _IS_COMPILED.get() or is_supported(*args, **kwargs)


def _allow_graphs_on_this_thread() -> None:
    """PyTorch 2.11 sets up its record of CUDA graphs only on the thread that first imports it."""
    from torch._inductor import cudagraph_trees

    state = vars(cudagraph_trees.local)
    state.setdefault("tree_manager_containers", {})
    state.setdefault("tree_manager_locks", collections.defaultdict(threading.Lock))
