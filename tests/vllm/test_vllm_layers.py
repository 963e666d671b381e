"""vLLM's linear layers, split over two ranks, against the layers that the tensors came from."""

import pytest
import torch
from vllm_layers import FORMS, assert_near, build, source, tokens

SPARSE = list(FORMS)[1:]


def check_qkv(forms, kv_heads):
    sizes = {"q": 4 * 8, "k": kv_heads * 8, "v": kv_heads * 8}
    parts = {part: source(form, 200, sizes[part], ord(part)) for part, form in zip("qkv", forms, strict=True)}
    sources = {f"attn.{part}_proj": (part, parts[part]) for part in "vqk"}
    layer = build("QKVParallelLinear", (200, 8, 4, kv_heads), sources, "attn.qkv_proj")
    x = tokens(200)
    q, k, v = (each(x) for each in parts.values())
    own = [y if y.shape[1] == 8 else y.chunk(2, 1)[layer.tp_rank] for y in (q, k, v)]  # A lone head is on both ranks.
    assert_near(layer(x), torch.cat(own, 1))
    return len(layer.quant_method.spans)


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("form", SPARSE)
def test_qkv_of_one_form_is_one_product(ranks, form, kv_heads):
    assert ranks(check_qkv, [form] * 3, kv_heads) == [1, 1]


@pytest.mark.parametrize(
    ("forms", "products"),
    [
        (["16-bit", "dense", "16-bit"], 3),
        (["dense", "4-bit", "4-bit"], 2),
        (["fp8", "int8", "dense"], 3),
        (["4-bit in 32s", "4-bit", "fp8"], 3),
        (["8-bit levels", "int8", "16-bit"], 3),
    ],
)
def test_the_parts_of_qkv_may_differ(ranks, forms, products):
    assert ranks(check_qkv, forms, 1) == [products] * 2


def check_gate_up(forms):
    x = tokens(136)
    if len(forms) == 1:  # As in Phi-3's files.
        both = source(forms[0], 136, 44)
        sources, halves = {"gate_up_proj": (None, both)}, both(x).chunk(2, 1)
    else:
        gate, up = (source(form, 136, 22, seed) for seed, form in enumerate(forms))
        sources, halves = {"gate_proj": (0, gate), "up_proj": (1, up)}, (gate(x), up(x))
    layer = build("MergedColumnParallelLinear", (136, [22, 22]), sources, "gate_up_proj")
    assert_near(layer(x), torch.cat([half.chunk(2, 1)[layer.tp_rank] for half in halves], 1))


@pytest.mark.parametrize("forms", [["fp8"], ["4-bit"], ["16-bit", "16-bit"], ["dense", "int8"], ["4-bit", "dense"]])
def test_gate_and_up(ranks, forms):
    ranks(check_gate_up, forms)


def check_row_parallel(form, inputs):
    whole, x = source(form, inputs, 24), tokens(inputs)
    layer = build("RowParallelLinear", (inputs, 24), {"proj": (None, whole)}, input_is_parallel=False)
    halves = [x * (torch.arange(inputs) // (inputs // 2) == rank) for rank in range(2)]  # 8-bit tokens round apart.
    want = (whole(halves[0]).float() + whole(halves[1]) - whole.bias).to(x.dtype)
    assert_near(layer(x), want)
    return layer.quant_method.window.width


@pytest.mark.parametrize("inputs", [512, 384, 136, 300, 262], ids=["whole", "scale", "byte", "four", "odd"])
@pytest.mark.parametrize("form", SPARSE)
def test_ranks_may_split_any_group_of_inputs(ranks, form, inputs):
    widths = ranks(check_row_parallel, form, inputs)
    assert sum(widths) == inputs if inputs == 512 else inputs <= sum(widths) <= inputs + 128


def check_unsplit(kind, form, dtype, **options):
    whole = source(form, 70, 9)
    layer = build(kind, (70, 9), {"proj": (None, whole)}, params_dtype=dtype, **options)
    x = tokens(70, dtype).expand(2, 5, 70)
    assert_near(layer(x), whole.to(dtype)(x))


@pytest.mark.parametrize("form", ["16-bit", "int8", "4-bit"])
def test_layers_that_are_not_split_and_another_type(ranks, form):
    ranks(check_unsplit, "ReplicatedLinear", form, torch.float16)
    ranks(check_unsplit, "RowParallelLinear", form, torch.bfloat16, disable_tp=True)


def check_compiled(form):
    layer = build("ColumnParallelLinear", (256, 64), {"proj": (None, source(form, 256, 64))})
    x = tokens(256)
    x[1], x[2] = 0, x[2] * 1e-30
    torch.compiler.reset()
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)(x), layer(x))


@pytest.mark.parametrize("form", ["16-bit", "int8", "fp8", "4-bit"])
def test_a_traced_layer_gives_the_same_bits(ranks, form):
    ranks(check_compiled, form)


DAMAGE = {
    "lack the tensor 'proj.weight'": lambda tensors: {k: v for k, v in tensors.items() if k != "weight"},
    "lack the tensor 'proj.weight_scale'": lambda tensors: {k: v for k, v in tensors.items() if k != "weight_scale"},
    "'proj.weight' has type int8": lambda tensors: tensors | {"weight": tensors["weight"].view(torch.int8)},
    "'proj.weight' has shape": lambda tensors: tensors | {"weight": tensors["weight"].repeat(1, 2)},
    "expected two bits in each group": lambda tensors: tensors | {"bitmask": tensors["bitmask"] | 0xF},
}


def load_damaged(message):
    build("ColumnParallelLinear", (64, 8), {"proj": (None, source("fp8", 64, 8))}, change=DAMAGE[message])


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_tensors_are_refused(ranks, message):
    with pytest.raises(RuntimeError, match=f"FormatError.*{message}"):
        ranks(load_damaged, message)


def load_wrong_width():
    build("ColumnParallelLinear", (68, 8), {"proj": (None, source("16-bit", 66, 8))})


def test_a_config_that_gives_another_width_is_refused(ranks):
    with pytest.raises(RuntimeError, match="gives 'proj' 66 inputs, but it has 68"):
        ranks(load_wrong_width)
