"""The layers under torch.compile, torch.export and CUDA graphs."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import spmul
from spmul.torch import SparseLinear, sparsify
from torch_support import assert_same, pruned_linear, pruned_mlp, whole_numbers

KINDS = {"frozen": {}, "trainable": {"trainable": True}, "fp8": {"quantize": torch.float8_e4m3fn}, "4-bit": {"bits": 4}}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def sparse_mlp(kind, **options):
    model = pruned_mlp(**options)
    sparsify(model, **kind)
    return model


def output_and_gradients(run, model, x):
    y = run(x)
    return y, *torch.autograd.grad(y.sum(), (x, *model.parameters()))


@each_kind
def test_one_compiled_graph_serves_every_token_count(device, kind):
    torch.compiler.reset()
    model = sparse_mlp(kind, method="tile", device=device)
    # Inductor's CPU back end would spend longer in the C++ compiler than all these tests take.
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (3, 5, 40):
        x = whole_numbers(2, tokens, 16, device=device).requires_grad_()
        torch.testing.assert_close(output_and_gradients(compiled, model, x), output_and_gradients(model, model, x))
    assert counter.frame_count == 1


def test_compiled_code_may_autocast_and_read_the_weight():
    layer, x = SparseLinear.from_dense(pruned_linear(8, 4)), whole_numbers(3, 8)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x.to(layer.weight.dtype)), layer.weight.sum()

    assert_same(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


@each_kind
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_runs(device, kind, strict):
    model, x = sparse_mlp(kind, device=device), whole_numbers(9, 16, device=device)
    program = torch.export.export(model, (x[:4].clone(),), dynamic_shapes=({0: torch.export.Dim("n")},), strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


@pytest.mark.parametrize("case", ["pack", "expand", "linear", "linear in 8 bits", "pruned_linear"])
def test_opcheck(device, case):
    dense = pruned_linear(12, 8, method="tile", device=device)
    weight, x = dense.weight.detach(), whole_numbers(2, 3, 12, device=device).requires_grad_()
    pack, scale = torch.ops.spmul.pack, torch.ones(8, 1, device=device)
    arguments = {
        "pack": (weight,),
        "expand": (pack(weight), 8, 12, torch.float32),
        "linear": (x, pack(weight), 8, 12, torch.float32, dense.bias),
        "linear in 8 bits": (x, pack(weight.to(torch.int8)), 8, 12, torch.int8, dense.bias, scale),
        "pruned_linear": (x, dense.weight, dense.bias),
    }
    outcomes = torch.library.opcheck(getattr(torch.ops.spmul, case.split()[0]), arguments[case])
    assert set(outcomes.values()) == {"SUCCESS"}


def test_an_operator_refuses_a_buffer_of_the_wrong_size():
    with pytest.raises(spmul.ArgumentError, match="buffer"):
        torch.ops.spmul.expand(torch.zeros(16, dtype=torch.uint8), 64, 64, torch.float16)


@each_kind
def test_the_meta_device_gives_shapes(kind):
    y = SparseLinear(8, 5, device="meta", **kind)(torch.empty(2, 3, 8, device="meta"))
    assert (y.shape, y.is_meta) == ((2, 3, 5), True)


@pytest.mark.gpu
@each_kind
def test_a_cuda_graph_sees_new_inputs_and_loaded_weights(kind):
    place = {"dtype": torch.bfloat16, "device": "cuda"}
    model, other, x = sparse_mlp(kind, **place), sparse_mlp(kind, seed=7, **place), whole_numbers(5, 16, **place)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            y = model(x)
        x.copy_(whole_numbers(5, 16, seed=3, **place))
        model.load_state_dict(other.state_dict())
        graph.replay()
        assert_same(y, other(x))
