"""New values on a known pattern: with_values, sddmm, repeated products, and a matrix in a module."""

import copy
import io

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import spmul
from places import CUDA
from sparse_support import LAYOUTS, TYPES, assert_equal, on, product_of, random_dense, sparse_on, to_numpy

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")

DENSE = np.float32([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 4, 5]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_are_in_the_order_of_sorted_csr(where, layout):
    a = sparse_on(where, DENSE, layout)
    assert_equal(a.values, DENSE[DENSE != 0])
    b = a.T.with_values(on(where, np.arange(1, 6) * 1j))
    expected = np.zeros((4, 3), complex)
    expected[DENSE.T != 0] = np.arange(1, 6) * 1j
    assert_equal(b, expected)
    assert_equal(b.H.values, expected.conj().T[DENSE != 0])
    assert_equal(b.T @ on(where, np.ones(4)), expected.sum(0))


def test_writing_to_the_values_does_not_change_a_matrix(where):
    given = on(where, np.float32([1, 2, 3, 4, 5]))
    a = sparse_on(where, DENSE)
    b = a.with_values(given)
    a.values[:] = b.values[:] = given[:] = 0
    assert_equal(a, DENSE)
    assert_equal(b.values, np.float32([1, 2, 3, 4, 5]))


def test_the_analysis_is_shared(where):
    a, x = sparse_on(where, DENSE), on(where, np.ones(3, np.float32))
    before = a.nbytes
    a.with_values(a.values).T @ x
    assert (grown := a.nbytes) > before
    a.with_values(-a.values).T @ x
    assert a.nbytes == grown


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_sddmm_of_every_type_with_one_very_long_row(where, dtype):
    rng = np.random.default_rng(0)
    keep = rng.random((40, 9000)) < np.where(np.arange(40) == 7, 0.95, np.arange(40) % 3 / 900)[:, None]
    pattern = sparse_on(where, keep)
    for depth in (3, 32):
        a, b = random_dense(rng, (40, depth), dtype), random_dense(rng, (9000, depth), dtype)
        rows, columns = keep.nonzero()
        expected = product_of(a[rows, None], b[columns, :, None]).ravel()
        assert_equal(spmul.sddmm(pattern, on(where, a), on(where, b).T).values, expected)


@pytest.mark.parametrize("scratch_bytes", [None, 1])
def test_a_repeated_product_gives_the_bits_of_a_first(where, scratch_bytes):
    rng, n = np.random.default_rng(0), 12000
    rows = np.r_[np.zeros(n, int), rng.integers(1, 40, 2000), rng.integers(n, size=2 * n)]
    a = on(where, sp.csr_array((rng.random(len(rows), np.float32), (rows, rng.integers(n, size=len(rows)))), (n, n)))
    before = a.nbytes
    spmul.matmul(a, a, scratch_bytes=scratch_bytes, one_off=True)
    assert a.nbytes == before
    spmul.matmul(a, a, scratch_bytes=scratch_bytes)
    assert a.nbytes > before
    b = a.with_values(a.values / 3)
    again, first = (spmul.matmul(b, a, scratch_bytes=scratch_bytes, one_off=each).to_scipy() for each in (False, True))
    for name in ("indptr", "indices", "data"):
        assert_equal(getattr(again, name), getattr(first, name))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: a.with_values(np.ones(4)), r"values is \[4\]; expected a dense \[5\]"),
        (lambda a: a.with_values([1] * 5), "values is a list"),
        (lambda a: spmul.sddmm(a, np.ones((3, 2)), np.ones((3, 4))), r"expected \[m, n\], \[m, k\] and \[k, n\]"),
        (lambda a: spmul.sddmm(DENSE, np.ones((3, 2)), np.ones((2, 4))), "expected a sparse matrix"),
        (lambda a: spmul.sddmm(a, a, np.ones((4, 4))), "both or neither"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(spmul.Error, match=message):
        call(spmul.as_sparse(DENSE))


def test_tensors_promote_as_in_pytorch(device):
    d = torch.from_numpy(DENSE).long().to(device)
    a = spmul.as_sparse(d)
    for dtype in (torch.bfloat16, torch.float32, torch.complex64):
        x = torch.ones(4, 2, dtype=dtype, device=device)
        for y in (a @ x, spmul.matmul(a, x, alpha=1.0), a @ x.clone().requires_grad_(), a @ spmul.as_sparse(x)):
            torch.testing.assert_close(y.to_dense(), d.to(dtype) @ x)
    assert (a * 0.5).dtype == (a / 2).dtype == spmul.matmul(a, a.T, alpha=0.5).dtype == torch.float32


def test_pytorchs_functions_take_it(device):
    d, x = torch.from_numpy(DENSE).to(device), torch.ones(4, 2, device=device)
    a = spmul.as_sparse(d)
    for y in (torch.mm(a, x), torch.sparse.mm(a, x), torch.matmul(a, x), torch.mm(x.T, a.T).T):
        assert torch.equal(y, d @ x)


class Graph(torch.nn.Module):
    def __init__(self, dense):
        super().__init__()
        a = spmul.as_sparse(sp.csc_array(dense))
        self.weights = torch.nn.Parameter(torch.from_numpy(a.values))
        self.register_buffer("fixed", a)
        self.register_buffer("learnt", a.with_values(self.weights).T)

    def forward(self, x):
        return torch.mm(self.learnt, self.fixed @ x[:, None])[:, 0]


def test_a_buffer_follows_its_module(device):
    module, x = Graph(DENSE).to(device).double(), torch.ones(4, dtype=torch.float64, device=device)
    assert (
        (module.fixed.dtype, module.fixed.device) == (module.learnt.dtype, module.learnt.device) == (x.dtype, x.device)
    )
    torch.compiler.reset()
    compiled, twin = torch.compile(module, fullgraph=True, backend="aot_eager"), copy.deepcopy(module)
    compiled(x).sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    stepped = DENSE.astype(float) - DENSE.sum(1)[:, None] * (DENSE != 0)
    assert_equal(twin(x).detach(), DENSE.T @ DENSE @ np.ones(4))

    torch.save(module.state_dict(), file := io.BytesIO())
    other = Graph(DENSE[::-1]).to(device, torch.float64)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for each in (module, compiled, other):
        assert_equal(each(x).detach(), stepped.T @ DENSE @ np.ones(4))
    other.weights.data *= 0
    assert not to_numpy(other(x).detach()).any()


def holding(matrix):
    module = torch.nn.Module()
    module.register_buffer("matrix", matrix)
    return module


@pytest.mark.parametrize("loaded", [2 * DENSE, DENSE + 1], ids=["same pattern", "more entries"])
def test_loading_into_a_copy_leaves_a_matrix_from_a_weight_alone(where, loaded):
    weight = torch.nn.Parameter(torch.tensor(DENSE, device=where.device))
    module = holding(spmul.as_sparse(weight))
    twin = copy.deepcopy(module)
    twin.load_state_dict(holding(sparse_on(where, loaded)).state_dict())
    assert_equal(twin.matrix.to_dense().detach(), loaded)
    assert_equal(module.matrix.to_dense().detach(), DENSE)


@pytest.mark.parametrize("kind", [torch.float64, torch.DoubleTensor, "torch.DoubleTensor"], ids=repr)
def test_a_module_takes_a_type_as_its_tensors_do(device, kind):
    module = Graph(DENSE).to(device).type(kind)
    for matrix in (module.fixed, module.learnt):
        assert (matrix.dtype, matrix.device) == (torch.float64, module.weights.device)
    module.weights.data *= 2
    assert_equal(module(module.weights.new_ones(4)).detach(), 2 * DENSE.T @ DENSE @ np.ones(4))


def test_a_memory_format_is_for_the_modules_tensors():
    module = torch.nn.Sequential(Graph(DENSE), torch.nn.Conv2d(2, 2, 2))
    module.to(torch.float64, memory_format=torch.channels_last)
    assert module[1].weight.is_contiguous(memory_format=torch.channels_last)
    assert_equal(module[0].fixed, DENSE.astype(float))


@pytest.mark.parametrize(
    ("call", "message"),
    [(torch.nn.Module.share_memory, "cannot be in shared memory"), (lambda m: m.to("meta"), "cannot go to the meta")],
)
def test_a_module_says_where_its_matrix_cannot_go(call, message):
    with pytest.raises(spmul.DeviceError, match=message):
        call(holding(spmul.as_sparse(DENSE)))


def test_a_failed_load_gives_its_cause():
    state = Graph(DENSE).state_dict() | {"learnt": spmul.as_sparse(np.ones((4, 3)))}
    with pytest.raises(RuntimeError, match=r'"learnt".*source has 12 entries; expected 5'):
        Graph(DENSE).load_state_dict(state)


@pytest.mark.parametrize(
    "convert", [torch.nn.Module.double, lambda module: module.to(torch.float64), lambda module: module.type(torch.half)]
)
def test_a_module_never_parts_a_matrix_from_its_parameter(convert):
    a, parent = spmul.as_sparse(torch.tensor(DENSE)), torch.nn.Module()
    parent.weights = torch.nn.Parameter(a.values)
    parent.child = holding(a.with_values(parent.weights))
    assert parent.child.matrix.double().requires_grad
    with pytest.raises(spmul.GradientError, match="no longer follow"):
        convert(parent)


@pytest.mark.parametrize("step", ["moved", "converted", "loaded"])
def test_a_matrix_from_a_weight_keeps_its_forms_for_inference(where, step):
    """A matrix that reads its values from an array keeps none, and so would reorder or pack them for each product."""
    a = spmul.as_sparse(torch.nn.Parameter(torch.tensor(DENSE)))
    with torch.no_grad():
        module = holding(sparse_on(where, DENSE))
        module.load_state_dict(holding(a).state_dict())
        matrix = {"moved": a.to(where.device), "converted": a.to(where.device).half(), "loaded": module.matrix}[step]
        matrix @ torch.ones(4, dtype=torch.float32, device=where.device)
        before = matrix.nbytes
        matrix @ torch.ones(4, dtype=torch.float64, device=where.device)
    assert matrix.nbytes > before


@pytest.mark.gpu
def test_a_training_step_never_waits_and_so_can_be_captured():
    a, x = sparse_on(CUDA, DENSE), torch.ones(4, 8, device="cuda")
    values, dy = a.values, torch.ones(3, 8, device="cuda")

    def step():
        b = a.with_values(values) * 2
        return b.T @ (b @ x), spmul.sddmm(a, dy, x.T).values

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    values *= 2
    graph.replay()
    torch.testing.assert_close(captured, step())
