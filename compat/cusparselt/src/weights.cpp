// Pruning, checking and compressing the structured operand.
#include <algorithm>

#include "mark.hpp"
#include "native.hpp"
#include "operands.hpp"

using namespace spmul::dropin;

namespace {

/// The structured operand as [out, in], and the device that its data is on.
class Weight {
 public:
  Weight(const cusparseLtHandle_t* handle, const cusparseLtMatmulDescriptor_t* matmul)
      : device_(load<Handle>(handle, "handle").device), matrix_(load<Matmul>(matmul, "matmul").weight()) {}

  Weight(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan)
      : device_(load<Handle>(handle, "handle").device), matrix_(load<Plan>(plan, "plan").matmul.weight()) {}

  Weight(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix, int is_a, cusparseOperation_t op)
      : device_(load<Handle>(handle, "handle").device), matrix_(apply_op(op, load<Matrix>(matrix, "matrix"), "op")) {
    if (is_a == 0) matrix_ = matrix_.transposed();
  }

  void prune(const void* dense, void* pruned, cusparseLtPruneAlg_t method, cudaStream_t stream) const {
    require(method == CUSPARSELT_PRUNE_SPMMA_TILE || method == CUSPARSELT_PRUNE_SPMMA_STRIP, "method is ", method,
            "; expected CUSPARSELT_PRUNE_SPMMA_TILE or CUSPARSELT_PRUNE_SPMMA_STRIP");
    const spmul_dense input = at(dense, "dense"), output = at(pruned, "pruned");
    spmul_prune_options options = options_on(stream);
    options.method = method == CUSPARSELT_PRUNE_SPMMA_TILE ? SPMUL_PRUNE_TILE : SPMUL_PRUNE_STRIP;
    check(native().prune(&input, &output, &options));
  }

  void check_pattern(const void* dense, int* flag, cudaStream_t stream) const {
    const spmul_dense input = at(dense, "dense");
    const spmul_prune_options options = options_on(stream);
    check(native().check_async(&input, {.is_bad = required(flag, "flag")}, &options));
  }

  void compress(const void* dense, void* compressed, cudaStream_t stream) const {
    const spmul_dense input = at(dense, "dense");
    const spmul_packed output = packed_at(required(compressed, "compressed"));
    check(native().compress_async(&input, &output, {}, stream));
    mark(output, stream);
  }

  [[nodiscard]] std::size_t compressed_bytes() const {
    const spmul_packed packed = packed_at(nullptr);
    std::size_t bytes = 0;
    check(native().packed_bytes(&packed, &bytes));
    return bytes;
  }

 private:
  [[nodiscard]] spmul_dense at(const void* data, const char* name) const {
    return dense_operand(matrix_, required(data, name), device_);
  }

  [[nodiscard]] spmul_packed packed_at(const void* data) const { return packed_operand(matrix_, data, device_); }

  [[nodiscard]] spmul_prune_options options_on(cudaStream_t stream) const {
    return {.struct_size = sizeof(spmul_prune_options), .stream = stream, .pattern = packed_at(nullptr).pattern};
  }

  spmul_device device_;
  Matrix matrix_;
};

void report_size(std::size_t needed, std::size_t* bytes, std::size_t* scratch_bytes) {
  required(bytes, "bytes");
  *required(scratch_bytes, "scratch_bytes") = 0;
  *bytes = needed;
}

}  // namespace

cusparseStatus_t cusparseLtSpMMAPrune(const cusparseLtHandle_t* handle, const cusparseLtMatmulDescriptor_t* matmul,
                                      const void* dense, void* pruned, cusparseLtPruneAlg_t method,
                                      cudaStream_t stream) {
  return guarded(__func__, [&] { Weight(handle, matmul).prune(dense, pruned, method, stream); });
}

cusparseStatus_t cusparseLtSpMMAPrune2(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix,
                                       int is_a, cusparseOperation_t op, const void* dense, void* pruned,
                                       cusparseLtPruneAlg_t method, cudaStream_t stream) {
  return guarded(__func__, [&] { Weight(handle, matrix, is_a, op).prune(dense, pruned, method, stream); });
}

cusparseStatus_t cusparseLtSpMMAPruneCheck(const cusparseLtHandle_t* handle, const cusparseLtMatmulDescriptor_t* matmul,
                                           const void* dense, int* flag, cudaStream_t stream) {
  return guarded(__func__, [&] { Weight(handle, matmul).check_pattern(dense, flag, stream); });
}

cusparseStatus_t cusparseLtSpMMAPruneCheck2(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix,
                                            int is_a, cusparseOperation_t op, const void* dense, int* flag,
                                            cudaStream_t stream) {
  return guarded(__func__, [&] { Weight(handle, matrix, is_a, op).check_pattern(dense, flag, stream); });
}

cusparseStatus_t cusparseLtSpMMACompressedSize(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                               size_t* bytes, size_t* scratch_bytes) {
  return guarded(__func__, [&] { report_size(Weight(handle, plan).compressed_bytes(), bytes, scratch_bytes); });
}

cusparseStatus_t cusparseLtSpMMACompressedSize2(const cusparseLtHandle_t* handle,
                                                const cusparseLtMatDescriptor_t* matrix, size_t* bytes,
                                                size_t* scratch_bytes) {
  return guarded(__func__, [&] {
    // The caller has not said which way K runs, and the padding differs.
    const auto as = [&](cusparseOperation_t op) { return Weight(handle, matrix, 1, op).compressed_bytes(); };
    report_size(std::max(as(CUSPARSE_OPERATION_NON_TRANSPOSE), as(CUSPARSE_OPERATION_TRANSPOSE)), bytes, scratch_bytes);
  });
}

cusparseStatus_t cusparseLtSpMMACompress(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                         const void* dense, void* compressed, void* /*scratch*/, cudaStream_t stream) {
  return guarded(__func__, [&] { Weight(handle, plan).compress(dense, compressed, stream); });
}

cusparseStatus_t cusparseLtSpMMACompress2(const cusparseLtHandle_t* handle, const cusparseLtMatDescriptor_t* matrix,
                                          int is_a, cusparseOperation_t op, const void* dense, void* compressed,
                                          void* /*scratch*/, cudaStream_t stream) {
  return guarded(__func__, [&] { Weight(handle, matrix, is_a, op).compress(dense, compressed, stream); });
}
