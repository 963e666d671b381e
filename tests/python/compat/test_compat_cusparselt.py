"""The handle, descriptor and plan classes."""

import subprocess
import sys

import pytest
import torch

import spmul
from spmul.compat import cusparselt as lt


class Script:
    """The set-up of a script that is in circulation."""

    def __init__(self, device="cpu", dtype=torch.float16, result=None, compute=torch.float32, order="row"):
        torch.manual_seed(0)
        self.handle = lt.cusparseLtHandle()
        self.handle.init()
        self.a, self.matA = self._matrix(16, 32, device, dtype, order)
        self.b, self.matB = self._matrix(32, 16, device, dtype, order)
        self.c, self.matC = self._matrix(16, 16, device, result or dtype, order)
        size = lt.cusparseLtSpMMCompressedSize(self.handle, self.matA)
        self.packed = torch.empty(size, dtype=torch.uint8, device=device)
        self.matmul, self.plan = lt.cusparseLtMatmulDescriptor(), lt.cusparseLtMatmulPlan()
        self.matmul.init(self.handle, self.matA, self.matB, self.matC, self.matC, compute)
        alg_sel = lt.cusparseLtMatmulAlgSelection().init(self.handle, self.matmul, lt.CUSPARSELT_SPARSE_FORMAT_STOC_2_4)
        self.plan.init(self.handle, self.matmul, alg_sel)

    @staticmethod
    def _matrix(rows, cols, device, dtype, order):
        values = torch.randint(-3, 4, (rows, cols)).to(device, dtype)
        descriptor = lt.cusparseLtMatDescriptor()
        descriptor.init(rows, cols, cols if order == "row" else rows, 16, dtype, order)
        return values if order == "row" else values.T.contiguous().T, descriptor

    def prune(self, method=lt.CUSPARSELT_PRUNE_SPMMA_TILE, stream=0):
        lt.cusparseLtSpMMPrune(self.handle, self.matA, self.a.data_ptr(), self.a.data_ptr(), method, stream)

    def compress(self, stream=0):
        lt.cusparseLtSpMMCompress(self.handle, self.matA, self.a.data_ptr(), self.packed.data_ptr(), stream)

    def multiply(self, stream=0, **scales):
        addresses = (tensor.data_ptr() for tensor in (self.packed, self.b, self.c, self.c))
        lt.cusparseLtMatmul(self.handle, self.plan, *addresses, None, stream, **scales)


@pytest.mark.parametrize("order", ["row", "col"])
@pytest.mark.parametrize(
    "types", [(), (torch.bfloat16,), (torch.float32,), (torch.int8, torch.int32, torch.int32)], ids=str
)
def test_the_script_gives_pruned_a_times_b(device, types, order):
    script = Script(device, *types, order=order)
    expected = spmul.prune(script.a, method="tile")
    script.prune()
    script.compress()
    script.multiply()
    script.handle.destroy()
    assert torch.equal(script.a, expected)
    assert torch.equal(script.c.float(), script.a.float() @ script.b.float())


def test_strips_scales_and_a_stream(device):
    script = Script(device)
    expected = 2 * spmul.prune(script.a) @ script.b - script.c
    stream = None
    if device == "cuda":
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
    script.prune(lt.CUSPARSELT_PRUNE_SPMMA_STRIP, stream)
    script.compress(stream)
    script.multiply(stream, alpha=2, beta=-1)
    if stream is not None:
        stream.synchronize()
    assert torch.equal(script.c, expected)


def test_an_unpruned_matrix_is_refused_with_its_position(device):
    script = Script(device)
    script.prune()
    script.a[5, 8:12] = 1
    with pytest.raises(spmul.PatternError) as caught:
        script.compress()
    assert (caught.value.row, caught.value.column) == (5, 8)


def describe(*arguments):
    return lt.cusparseLtMatDescriptor().init(*arguments)


MISTAKES = {
    r"call cusparseLtSpMMPrune\(handle, matA, a_in, a_out, ": lambda s: lt.cusparseLtSpMMPrune(
        s.handle, s.a.data_ptr(), s.a.data_ptr(), lt.CUSPARSELT_PRUNE_SPMMA_TILE, 0
    ),
    r"expected its address, a.data_ptr\(\)": lambda s: lt.cusparseLtSpMMCompress(s.handle, s.matA, s.a, 16),
    "packed is 0": lambda s: lt.cusparseLtSpMMCompress(s.handle, s.matA, s.a.data_ptr(), 0),
    "aligned to 16": lambda s: lt.cusparseLtSpMMCompress(s.handle, s.matA, s.a.data_ptr(), s.packed.data_ptr() + 2),
    "prune_alg is 2": lambda s: s.prune(2),
    "stream is a str": lambda s: s.prune(stream="main"),
    "handle was never initialised, or has been destroyed": lambda s: (s.handle.destroy(), s.multiply()),
    "plan was never initialised": lambda s: (s.plan.destroy(), s.multiply()),
    "alg_sel is a cusparseLtMatmulDescriptor": lambda s: s.plan.init(s.handle, s.matmul, s.matmul),
    "sparse_format is 5": lambda s: lt.cusparseLtMatmulAlgSelection().init(s.handle, s.matmul, 5),
    "ld is 16; expected at least 32": lambda s: describe(16, 32, 16, 16, torch.float16, "row"),
    "order is 'C'": lambda s: describe(16, 32, 32, 16, torch.float16, "C"),
    "A has 32 columns, but B has 16 rows": lambda s: s.matmul.init(s.handle, s.matA, s.matC, s.matC, s.matC, "fp32"),
    "D is 32 x 16": lambda s: s.matmul.init(s.handle, s.matA, s.matB, s.matC, s.matB, "fp32"),
    "compute_type is": lambda s: s.matmul.init(s.handle, s.matA, s.matB, s.matC, s.matC, torch.int32),
    "matB has type": lambda s: s.matmul.init(
        s.handle, s.matA, describe(32, 16, 16, 16, "bf16", "row"), s.matC, s.matC, "fp32"
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(spmul.Error, match=message):
        MISTAKES[message](Script())


def test_importing_the_interfaces_loads_neither_pytorch_nor_a_cusparselt():
    script = "from spmul.compat import cusparselt, spmm; print(open('/proc/self/maps').read())"
    mapped = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "libspmul" in mapped
    assert "libcusparseLt" not in mapped
    assert "libtorch" not in mapped
