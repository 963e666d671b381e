// Matrix and matmul descriptors. They refuse what NVIDIA's library refuses, although spmul could compute much of it,
// because programs choose their fallbacks by those statuses.
#include <tuple>
#include <utility>

#include "operands.hpp"
#include "types.hpp"

using namespace spmul::dropin;

namespace {

constexpr std::int64_t largest_size = std::numeric_limits<std::int32_t>::max();

const ElementType& check_type(cudaDataType type) {
  require_supported(type != CUDA_R_4F_E2M1, "type is CUDA_R_4F_E2M1, whose block scales spmul does not have");
  const auto* found = std::ranges::find(element_types, type, &ElementType::cuda);
  require(found != element_types.end(), "type is ", type,
          "; expected CUDA_R_32F, _32I, _16F, _16BF, _8I, _8F_E4M3 or _8F_E5M2");
  return *found;
}

Matrix describe(std::int64_t rows, std::int64_t cols, std::int64_t ld, std::uint32_t alignment, cudaDataType type,
                cusparseOrder_t order, bool is_structured) {
  const ElementType& element_type = check_type(type);
  require(order == CUSPARSE_ORDER_ROW || order == CUSPARSE_ORDER_COL, "order is ", order,
          "; expected CUSPARSE_ORDER_ROW or CUSPARSE_ORDER_COL");
  const bool is_row_major = order == CUSPARSE_ORDER_ROW;
  const std::array<std::pair<const char*, std::int64_t>, 3> sizes{{{"rows", rows}, {"cols", cols}, {"ld", ld}}};
  for (const auto& [name, size] : sizes) require(size > 0, name, " is ", size, "; expected a positive size");
  require(ld >= (is_row_major ? cols : rows), "ld is ", ld, "; expected at least ", is_row_major ? cols : rows);
  require_supported(alignment > 0 && alignment % 16 == 0, "alignment is ", alignment, "; expected a multiple of 16");

  const int multiple = (is_structured ? 32 : 16) / element_type.bytes;
  for (const auto& [name, size] : sizes) {
    require_supported(size <= largest_size, name, " is ", size, "; expected at most ", largest_size);
    require_supported(size % multiple == 0, name, " is ", size, "; expected a multiple of ", multiple, " in a ",
                      is_structured ? "structured" : "dense", " matrix of ", element_type.name);
  }
  return {.rows = rows,
          .cols = cols,
          .ld = ld,
          .batch_stride = ld * (is_row_major ? rows : cols),
          .type = static_cast<std::int16_t>(element_type.native),
          .is_row_major = is_row_major,
          .is_structured = is_structured};
}

void check_shapes(const Matmul& matmul) {
  const auto& [a, b, c, d] = std::tie(matmul.a, matmul.b, matmul.c, matmul.d);
  require(a.is_structured != b.is_structured, a.is_structured ? "both a and b are" : "neither a nor b is",
          " structured; expected exactly one");
  require(a.cols == b.rows, "op(a) has ", a.cols, " columns, but op(b) has ", b.rows, " rows");
  require(a.batches == b.batches, "a has ", a.batches, " batches, but b has ", b.batches);
  for (const auto& [name, result] : {std::pair{"c", c}, std::pair{"d", d}}) {
    require(!result.is_structured, name, " is structured; expected a dense matrix");
    require(result.rows == a.rows && result.cols == b.cols, name, " is ", result.rows, " x ", result.cols,
            "; expected ", a.rows, " x ", b.cols);
    require(result.batches == a.batches, name, " has ", result.batches, " batches, but a has ", a.batches);
  }
  require_supported(c.is_row_major == d.is_row_major && c.ld == d.ld,
                    "c and d differ in order or ld; expected the same");
}

bool is_supported(spmul_type input, spmul_type c, spmul_type d, cusparseComputeType compute) {
  const bool is_half = c == SPMUL_FP16 || c == SPMUL_BF16;
  if (input == SPMUL_INT8) {
    return compute == CUSPARSE_COMPUTE_32I && c == d && (is_half || c == SPMUL_INT8 || c == SPMUL_INT32);
  }
  if (is_fp8(input)) {
    return compute == CUSPARSE_COMPUTE_32F && (d == c ? is_half || c == SPMUL_FP32 : is_half && d == input);
  }
  const bool is_summed = compute == CUSPARSE_COMPUTE_32F || (compute == CUSPARSE_COMPUTE_16F && input == SPMUL_FP16);
  return is_summed && input != SPMUL_INT32 && c == input && d == input;
}

void check_types(const Matmul& matmul, cusparseComputeType compute) {
  constexpr std::array compute_names{"32I", "16F", "32F"};
  const auto& [a, b, c, d] = std::tie(matmul.a, matmul.b, matmul.c, matmul.d);
  const ElementType& input = element(a.type);
  require_supported(a.type == b.type, "a is ", input.name, ", but b is ", element(b.type).name);
  require_supported(is_supported(a.type, c.type, d.type, compute), "there is no product of ", input.name, " with c of ",
                    element(c.type).name, ", d of ", element(d.type).name, " and CUSPARSE_COMPUTE_",
                    compute_names[compute]);
  require_supported(input.bytes > 1 || (a.is_row_major && !b.is_row_major), "K is not the contiguous direction of ",
                    a.is_row_major ? "b" : "a", ", as it must be with ", input.name);
}

}  // namespace

cusparseStatus_t cusparseLtDenseDescriptorInit(const cusparseLtHandle_t* handle, cusparseLtMatDescriptor_t* matrix,
                                               int64_t rows, int64_t cols, int64_t ld, uint32_t alignment,
                                               cudaDataType type, cusparseOrder_t order) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    required(matrix, "matrix");
    store(describe(rows, cols, ld, alignment, type, order, false), matrix);
  });
}

cusparseStatus_t cusparseLtStructuredDescriptorInit(const cusparseLtHandle_t* handle, cusparseLtMatDescriptor_t* matrix,
                                                    int64_t rows, int64_t cols, int64_t ld, uint32_t alignment,
                                                    cudaDataType type, cusparseOrder_t order,
                                                    cusparseLtSparsity_t sparsity) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    required(matrix, "matrix");
    require(sparsity == CUSPARSELT_SPARSITY_50_PERCENT, "sparsity is ", sparsity,
            "; expected CUSPARSELT_SPARSITY_50_PERCENT");
    store(describe(rows, cols, ld, alignment, type, order, true), matrix);
  });
}

cusparseStatus_t cusparseLtMatDescriptorDestroy(const cusparseLtMatDescriptor_t* matrix) {
  return guarded(__func__, [&] { store(Tag::destroyed, required(matrix, "matrix")); });
}

cusparseStatus_t cusparseLtMatmulDescriptorInit(const cusparseLtHandle_t* handle, cusparseLtMatmulDescriptor_t* matmul,
                                                cusparseOperation_t op_a, cusparseOperation_t op_b,
                                                const cusparseLtMatDescriptor_t* a, const cusparseLtMatDescriptor_t* b,
                                                const cusparseLtMatDescriptor_t* c, const cusparseLtMatDescriptor_t* d,
                                                cusparseComputeType compute) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    required(matmul, "matmul");
    const Matmul described{.a = apply_op(op_a, load<Matrix>(a, "a"), "op_a"),
                           .b = apply_op(op_b, load<Matrix>(b, "b"), "op_b"),
                           .c = load<Matrix>(c, "c"),
                           .d = load<Matrix>(d, "d"),
                           .serial = new_serial()};
    require(compute >= CUSPARSE_COMPUTE_32I && compute <= CUSPARSE_COMPUTE_32F, "compute is ", compute,
            "; expected CUSPARSE_COMPUTE_32I, _16F or _32F");
    check_shapes(described);
    check_types(described, compute);
    store(described, matmul);
  });
}
