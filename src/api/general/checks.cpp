#include "api/general/checks.hpp"

#include "api/boundary.hpp"

namespace spmul::api {
namespace {

constexpr std::int64_t most_entries = std::int64_t{1} << 48;

Footprint check_array(const spmul_array& array, const char* name, Device device, Type type, std::int64_t count) {
  if (count == 0) return {name, device};
  const std::int64_t bytes = count * size_of(type);
  check_buffer(array.data, array.bytes, bytes, is_complex(type) ? size_of(type) / 2 : size_of(type), name);
  const auto begin = reinterpret_cast<std::uintptr_t>(array.data);
  return {name, device, begin, begin + bytes};
}

}  // namespace

Type check_general_type(spmul_type type, const char* name) {
  const auto checked = static_cast<Type>(type);
  if (size_of(checked) == 0 || is_fp8(checked)) {
    fail(Status::type, name, " has type ", checked,
         "; expected bool, an integer, a float of 16 to 64 bits, complex64 or complex128");
  }
  return checked;
}

void check_operation(spmul_operation operation, const char* name) {
  require(operation >= SPMUL_AS_IS && operation <= SPMUL_ADJOINT, "the operation on ", name, " is ", operation,
          "; expected one of spmul_operation's values");
}

void require_same_kind_cast(Type from, Type to, const char* name) {
  if (!general::is_same_kind_cast(from, to)) {
    fail(Status::type, name, " has type ", to, ", which cannot hold ", from, " values; expected a same-kind cast");
  }
}

DenseOperand require_general(const DenseOperand& operand) {
  check_general_type(static_cast<spmul_type>(operand.view.type), operand.name);
  require(operand.view.batches == 1, operand.name, " is ", shape_of(operand.view), "; expected a single matrix");
  return operand;
}

ArraysOperand check_arrays(const spmul_sparse_arrays* arrays) {
  const spmul_sparse_arrays& m = required(arrays, "arrays");
  require(m.layout >= SPMUL_CSR && m.layout <= SPMUL_COO, "layout is ", m.layout,
          "; expected SPMUL_CSR, SPMUL_CSC or SPMUL_COO");
  const Type type = check_general_type(m.type, "values");
  const auto index_type = static_cast<Type>(m.index_type);
  if (index_type != Type::int32 && index_type != Type::int64) {
    fail(Status::type, "index_type is ", index_type, "; expected int32 or int64");
  }
  require(m.index_base == 0 || m.index_base == 1, "index_base is ", m.index_base, "; expected 0 or 1");
  require(std::min(m.rows, m.cols) >= 0 && std::max(m.rows, m.cols) <= largest_dimension, "the sparse matrix is ",
          Shape{1, m.rows, m.cols}, "; expected sizes from 0 to ", largest_dimension);
  require(m.entries >= 0 && m.entries <= most_entries, "entries is ", m.entries, "; expected 0 to 2^48");
  const bool is_wide = index_type == Type::int64;
  require(is_wide || m.layout == SPMUL_COO || m.entries + m.index_base <= INT32_MAX, "the matrix has ", m.entries,
          " entries, which int32 pointers cannot count; use int64 indices");

  const Device device = check_device(m.device, "arrays");
  const general::Indices rows{m.row_indices.data, is_wide, m.index_base, "row_indices"};
  const general::Indices cols{m.col_indices.data, is_wide, m.index_base, "col_indices"};
  const std::array footprints{
      check_array(m.row_indices, rows.name, device, index_type, m.layout == SPMUL_CSR ? m.rows + 1 : m.entries),
      check_array(m.col_indices, cols.name, device, index_type, m.layout == SPMUL_CSC ? m.cols + 1 : m.entries),
      check_array(m.values, "values", device, type, m.entries)};
  if (m.layout == SPMUL_CSC)
    return {{type, m.cols, m.rows, m.entries, true, cols, rows, m.values.data}, true, footprints};
  return {{type, m.rows, m.cols, m.entries, m.layout == SPMUL_CSR, rows, cols, m.values.data}, false, footprints};
}

}  // namespace spmul::api
