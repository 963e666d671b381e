#include "api/general/checks.hpp"

#include "api/boundary.hpp"

namespace spmul::api {

using namespace general;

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
  if (!is_same_kind_cast(from, to)) {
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
  const Indices rows{m.row_indices.data, is_wide, m.index_base, "row_indices"};
  const Indices cols{m.col_indices.data, is_wide, m.index_base, "col_indices"};
  const std::array footprints{
      check_array(m.row_indices, rows.name, device, index_type, m.layout == SPMUL_CSR ? m.rows + 1 : m.entries),
      check_array(m.col_indices, cols.name, device, index_type, m.layout == SPMUL_CSC ? m.cols + 1 : m.entries),
      check_array(m.values, "values", device, type, m.entries)};
  if (m.layout == SPMUL_CSC)
    return {{type, m.cols, m.rows, m.entries, true, cols, rows, m.values.data}, true, footprints};
  return {{type, m.rows, m.cols, m.entries, m.layout == SPMUL_CSR, rows, cols, m.values.data}, false, footprints};
}

Engine check_sparse_options(Device device, const spmul_sparse_options* given) {
  const auto options = read_options(given, spmul_sparse_options{});
  require((options.allocator.allocate == nullptr) == (options.allocator.deallocate == nullptr),
          "options.allocator has one function; expected both or neither");
  const Engine engine = Engine::on({device, options.stream}, options.allocator);
  engine.backend.require_can_wait(engine.context.queue, "making a sparse matrix");
  return engine;
}

View check_values(const DenseOperand& values, const spmul_sparse& pattern) {
  const View view = require_general(values).view;
  const std::int64_t entries = pattern.storage->stored().entries;
  require_same_device(footprint_of(pattern, "the pattern"), values);
  require(std::min(view.rows, view.cols) <= 1 && view.rows * view.cols == entries, "values is ", shape_of(view),
          "; expected a vector of ", entries, ", one for each entry");
  require(entries == 0 || (view.has_contiguous_rows() && view.has_contiguous_cols()),
          "values has gaps between its elements; expected a contiguous vector");
  return row_major_view(view.data, view.type, 1, entries);
}

CheckedInput check_matrix(const spmul_operand* given, const char* name) {
  const auto [sparse, dense, operation] = required(given, name);
  require((sparse == nullptr) != (dense == nullptr), name, " must set exactly one of sparse and dense");
  check_operation(operation, name);
  if (sparse != nullptr) return {{sparse->with(operation)}, {footprint_of(*sparse, name)}};
  DenseOperand memory = require_general(check_input(dense, name));
  if ((operation & SPMUL_TRANSPOSE) != 0) memory.view = memory.view.transposed();
  return {{{}, memory.view, (operation & SPMUL_CONJUGATE) != 0 && is_complex(memory.view.type)}, memory};
}

void require_disjoint(const DenseOperand& output, const CheckedInput& input) {
  if (input.input.is_sparse()) return require_disjoint(output, static_cast<const Footprint&>(input.memory));
  require_disjoint(output, input.memory);
}

Shape check_factors(const CheckedInput& a, const CheckedInput& b) {
  require_same_device(a.memory, b.memory);
  require(a.input.cols() == b.input.rows(), "a is ", a.shape(), " and b is ", b.shape(), "; expected b to have ",
          a.input.cols(), " rows");
  return {1, a.input.rows(), b.input.cols()};
}

CheckedScalar check_scalar(const spmul_scalar& scalar, const char* name, Factor otherwise) {
  if (scalar.value == nullptr) return {otherwise};
  const Type type = check_general_type(scalar.type, name);
  alignas(double) std::array<std::byte, sizeof(Complex<double>)> aligned{};
  std::memcpy(aligned.data(), scalar.value, size_of(type));
  const auto [real, imag] = load_wide<Complex<double>>(aligned.data(), type, 0);
  Factor factor{0, real, imag};
  if (factor.is_zero()) return {};
  if (factor.is_one()) return {Factor::one()};
  if (kind_of(type) == Kind::integer) factor.integer = load_wide<std::uint64_t>(aligned.data(), type, 0);
  return {factor, kind_of(type)};
}

Footprint footprint_of(const spmul_sparse& matrix, const char* name) {
  const Storage& storage = *matrix.storage;
  if (storage.owns_values()) return {name, storage.device()};
  const auto begin = reinterpret_cast<std::uintptr_t>(storage.stored().values);
  return {name, storage.device(), begin, begin + storage.stored().entries * size_of(matrix.type())};
}

}  // namespace spmul::api
