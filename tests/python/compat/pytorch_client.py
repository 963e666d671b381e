"""A PyTorch program that knows nothing of spmul. It checks its results, and prints the library that served it."""

import ctypes
import os

import torch
from torch.nn.functional import linear
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT, to_sparse_semi_structured


def integers(*shape, dtype):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


def pruned(rows, cols, dtype):
    keeps = torch.rand(rows, cols // 4, 4, device="cuda").argsort(-1).view(rows, cols) < 2
    return (integers(rows, cols, dtype=torch.float32) * keeps).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=0)


def layers(dtype):
    w, bias = pruned(272, 528, dtype), integers(272, dtype=dtype)
    sparse = to_sparse_semi_structured(w)
    assert_equal(sparse.to_dense(), w)
    for tokens in 1, 7, 64, 520:
        x = integers(tokens, 528, dtype=dtype)
        assert_equal(linear(x, sparse, bias), linear(x.float(), w.float(), bias.float()))


def eight_bits(dtype):
    w, x, alpha = pruned(288, 544, dtype), integers(48, 544, dtype=dtype), integers(288, dtype=torch.float32)
    result = torch._cslt_sparse_mm(torch._cslt_compress(w), x.T, alpha=alpha, out_dtype=torch.bfloat16)
    assert_equal(result, alpha[:, None] * (w.float() @ x.float().T))


def searched():
    w, x = pruned(1024, 2048, torch.float16), integers(16, 2048, dtype=torch.float16)
    packed = torch._cslt_compress(w)
    config, split, mode, count = torch._C._cusparselt.mm_search(packed, x.T, None, None, None, True)
    assert 0 <= config < count
    result = torch._cslt_sparse_mm(packed, x.T, transpose_result=True, alg_id=config, split_k=split, split_k_mode=mode)
    assert_equal(result, x.float() @ w.float().T)


def captured():
    """Every descriptor and plan is made inside the capture, and the weight is compressed there."""
    w, x = pruned(256, 512, torch.bfloat16), integers(16, 512, dtype=torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = torch._cslt_sparse_mm(torch._cslt_compress(w), x.T)
    for _ in range(2):
        w.copy_(pruned(256, 512, torch.bfloat16))
        graph.replay()
        assert_equal(result, w.float() @ x.float().T)


def packed_by_pytorch(dtype):
    """Its greedy kernel leaves some groups with one survivor, and writes the transpose too."""
    w = torch.randn(256, 384, device="cuda").to(dtype)
    sparse = SparseSemiStructuredTensorCUSPARSELT.prune_dense_static_sort(w)
    kept, kept_in_transpose = sparse.to_dense(), sparse.t().to_dense()
    if "SPMUL_DROPIN_WRITER" not in os.environ:
        assert kept.isnan().all() and kept_in_transpose.isnan().all()
        return
    survivors = (kept != 0).view(-1, 4).sum(1)
    assert survivors.max() == 2 and (survivors == 1).any() and survivors.float().mean() > 1.8
    assert_equal(kept, w * (kept != 0))
    assert_equal(kept_in_transpose, kept.T)


if __name__ == "__main__":
    torch.manual_seed(0)
    found = (ctypes.c_char_p * 4)()
    ctypes.CDLL("libdl.so.2").dladdr(ctypes.CDLL("libcusparseLt.so.0").cusparseLtInit, found)
    print(found[0].decode())
    torch._cslt_compress(pruned(32, 32, torch.float16))  # The first multiply is left for the capture.
    captured()
    for half in torch.float16, torch.bfloat16:
        layers(half)
    for byte in torch.int8, torch.float8_e4m3fn:
        eight_bits(byte)
    searched()
    for half in torch.float16, torch.bfloat16:
        packed_by_pytorch(half)
