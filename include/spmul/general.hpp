// General sparse matrices in C++. general.h gives the meaning of each call; here a failure throws spmul::Error.
#pragma once

#include <array>
#include <complex>
#include <concepts>
#include <memory>
#include <string>

#include "spmul/base.hpp"
#include "spmul/general.h"

namespace spmul {

enum class Layout : spmul_layout { csr = SPMUL_CSR, csc = SPMUL_CSC, coo = SPMUL_COO };

enum class Operation : spmul_operation {
  as_is = SPMUL_AS_IS,
  transpose = SPMUL_TRANSPOSE,
  conjugate = SPMUL_CONJUGATE,
  adjoint = SPMUL_ADJOINT,
};

enum class Semiring : spmul_semiring {
  plus_times = SPMUL_PLUS_TIMES,
  min_plus = SPMUL_MIN_PLUS,
  max_plus = SPMUL_MAX_PLUS,
  min_times = SPMUL_MIN_TIMES,
  max_times = SPMUL_MAX_TIMES,
};

using Allocator = spmul_allocator;

struct Array {
  detail::Pointer data{};  ///< Written through by export_to.
  std::size_t bytes = 0;
};

/// A view of the caller's memory; spmul_sparse_arrays describes the fields. A type that is left out is that of the
/// pointers, and one that contradicts them is refused.
struct SparseArrays {
  Layout layout = Layout::csr;
  Type type{};
  Type index_type{};
  int index_base = 0;
  Device device = host;
  std::int64_t rows = 0, cols = 0, entries = 0;
  Array row_indices{}, col_indices{}, values{};
};

struct SparseOptions {
  Stream stream = nullptr;
  Allocator allocator{};
};

namespace detail {

/// Unsigned indices pass for signed ones, since one that looks negative is out of range either way.
inline Type index_type_of(const SparseArrays& m) {
  Type type = m.index_type;
  for (const Pointer& indices : {m.row_indices.data, m.col_indices.data}) {
    Type own = indices.type();
    if (own == Type::uint32 || own == Type::uint64) own = own == Type::uint32 ? Type::int32 : Type::int64;
    if (type == Type{}) type = own;
    if (own != Type{} && own != type) {
      throw Error(Status::type, "row_indices, col_indices and index_type disagree on the type of the indices");
    }
  }
  if (type != Type{}) return type;
  // Untyped memory leaves no doubt only if it is too small for 64-bit indices.
  const auto rows = static_cast<std::size_t>(m.layout == Layout::csr ? m.rows + 1 : m.entries);
  const auto cols = static_cast<std::size_t>(m.layout == Layout::csc ? m.cols + 1 : m.entries);
  if (m.row_indices.bytes / 8 < rows || m.col_indices.bytes / 8 < cols || rows + cols == 0) return Type::int32;
  throw Error(Status::type, "index_type is left out, and the pointers to the indices have no type; give it");
}

inline Argument<spmul_sparse_arrays> to_c(const SparseArrays& m) {
  const Type type = m.type == Type{} ? m.values.data.type() : m.type;
  m.values.data.expect(type, "values");
  const auto array = [](const Array& a) {
    return spmul_array{const_cast<void*>(static_cast<const void*>(a.data)), a.bytes};
  };
  return {spmul_sparse_arrays{static_cast<spmul_layout>(m.layout), static_cast<spmul_type>(type),
                              static_cast<spmul_type>(index_type_of(m)), m.index_base, m.device, m.rows, m.cols,
                              m.entries, array(m.row_indices), array(m.col_indices), array(m.values)}};
}

inline Argument<spmul_sparse_options> to_c(const SparseOptions& options) noexcept {
  return {spmul_sparse_options{sizeof(spmul_sparse_options), options.stream, options.allocator}};
}

}  // namespace detail

/// An spmul_sparse. Copies share it.
class SparseMatrix {
 public:
  explicit SparseMatrix(const SparseArrays& arrays, const SparseOptions& options = {})
      : SparseMatrix(made_by(spmul_sparse_create, detail::to_c(arrays), detail::to_c(options))) {}

  explicit SparseMatrix(const Dense& dense, const SparseOptions& options = {})
      : SparseMatrix(made_by(spmul_sparse_from_dense, detail::to_c(dense), detail::to_c(options))) {}

  /// Takes over a handle from the C interface.
  explicit SparseMatrix(spmul_sparse* handle) : handle_(handle, spmul_sparse_destroy) {}

  [[nodiscard]] const spmul_sparse* handle() const noexcept { return handle_.get(); }

  [[nodiscard]] std::int64_t rows() const { return info().rows; }
  [[nodiscard]] std::int64_t cols() const { return info().cols; }
  [[nodiscard]] std::int64_t entries() const { return info().entries; }
  [[nodiscard]] std::size_t bytes() const { return info().bytes; }
  [[nodiscard]] Type type() const { return static_cast<Type>(info().type); }
  [[nodiscard]] Layout layout() const { return static_cast<Layout>(info().layout); }
  [[nodiscard]] Device device() const { return info().device; }

  [[nodiscard]] SparseMatrix view(Operation operation) const {
    return SparseMatrix(made_by(spmul_sparse_view, handle(), static_cast<spmul_operation>(operation)));
  }
  [[nodiscard]] SparseMatrix transposed() const { return view(Operation::transpose); }
  [[nodiscard]] SparseMatrix adjoint() const { return view(Operation::adjoint); }

  /// Reads `values` in place, in every later call.
  [[nodiscard]] SparseMatrix with_values(const Dense& values, Stream stream = nullptr) const {
    return SparseMatrix(made_by(spmul_sparse_with_values, handle(), detail::to_c(values), stream));
  }

  void export_to(const SparseArrays& arrays, Stream stream = nullptr) const {
    detail::check(spmul_sparse_export(handle(), detail::to_c(arrays), stream));
  }

  void get_values(const Dense& values, Stream stream = nullptr) const {
    detail::check(spmul_sparse_get_values(handle(), detail::to_c(values), stream));
  }

  void to_dense(const Dense& dense, Stream stream = nullptr) const {
    detail::check(spmul_sparse_to_dense(handle(), detail::to_c(dense), stream));
  }

 private:
  template <class Function, class... Arguments>
  static spmul_sparse* made_by(Function function, const Arguments&... arguments) {
    spmul_sparse* made = nullptr;
    detail::check(function(arguments..., &made));
    return made;
  }

  [[nodiscard]] spmul_sparse_info info() const {
    spmul_sparse_info found{};
    found.struct_size = sizeof(found);
    detail::check(spmul_sparse_get_info(handle(), &found));
    return found;
  }

  std::shared_ptr<spmul_sparse> handle_;
};

/// Either kind of matrix, as an argument of a product.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(SparseMatrix sparse, Operation operation = Operation::as_is)
      : sparse_(std::move(sparse)), operation_(operation) {}
  Operand(const Dense& dense, Operation operation = Operation::as_is)
      : dense_(detail::to_c(dense)), operation_(operation) {}
  // NOLINTEND(google-explicit-constructor)

  /// Points into this object.
  [[nodiscard]] spmul_operand to_c() const noexcept {
    return {sparse_ ? sparse_->handle() : nullptr, dense_, static_cast<spmul_operation>(operation_)};
  }

 private:
  std::optional<SparseMatrix> sparse_;
  detail::Argument<spmul_dense> dense_;
  Operation operation_;
};

/// Any number, held exactly.
class Scalar {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::integral T>
  Scalar(T value) : integer_(value), type_(std::signed_integral<T> ? SPMUL_INT64 : SPMUL_UINT64) {}
  Scalar(double value) : parts_(value), type_(SPMUL_FP64) {}
  template <class T>
  Scalar(std::complex<T> value) : parts_(value), type_(SPMUL_COMPLEX128) {}
  // NOLINTEND(google-explicit-constructor)

  /// Points into this object.
  [[nodiscard]] spmul_scalar to_c() const noexcept {
    if (type_ == SPMUL_INT64 || type_ == SPMUL_UINT64) return {&integer_, type_};
    return {&parts_, type_};
  }

 private:
  std::uint64_t integer_ = 0;
  std::complex<double> parts_;
  spmul_type type_;
};

/// spmul_general_options describes the fields.
struct GeneralOptions {
  Scalar alpha = 1, beta = 0;
  std::optional<Operand> c{};
  Type compute_type{}, result_type{};
  std::size_t scratch_bytes = 0;
  Stream stream = nullptr;
  Semiring semiring = Semiring::plus_times;
  bool one_off = false;
  std::optional<SparseMatrix> mask{};
};

/// spmul_add_options describes the fields.
struct AddOptions {
  Scalar alpha = 1, beta = 1;
  Type result_type{};
  Stream stream = nullptr;
};

namespace detail {

inline Argument<spmul_operand> to_c(const Operand& operand) noexcept { return {operand.to_c()}; }

inline Argument<spmul_general_options> to_c(const GeneralOptions& o) noexcept {
  return {spmul_general_options{
      sizeof(spmul_general_options), o.alpha.to_c(), o.beta.to_c(), o.c ? o.c->to_c() : spmul_operand{},
      static_cast<spmul_type>(o.compute_type), static_cast<spmul_type>(o.result_type), o.scratch_bytes, o.stream,
      static_cast<spmul_semiring>(o.semiring), o.one_off ? 1 : 0, o.mask ? o.mask->handle() : nullptr}};
}

inline SparseMatrix add(const SparseMatrix& a, const spmul_sparse* b, const AddOptions& o) {
  const spmul_add_options options{sizeof(options), o.alpha.to_c(), o.beta.to_c(),
                                  static_cast<spmul_type>(o.result_type), o.stream};
  spmul_sparse* d = nullptr;
  check(spmul_sparse_add(a.handle(), b, &options, &d));
  return SparseMatrix(d);
}

}  // namespace detail

inline Type promote_types(Type a, Type b) {
  spmul_type promoted = 0;
  detail::check(spmul_promote_types(static_cast<spmul_type>(a), static_cast<spmul_type>(b), &promoted));
  return static_cast<Type>(promoted);
}

inline void multiply(const Operand& a, const Operand& b, const Dense& d, const GeneralOptions& options = {}) {
  detail::check(spmul_general_multiply(detail::to_c(a), detail::to_c(b), detail::to_c(d), detail::to_c(options)));
}

inline std::string explain(const Operand& a, const Operand& b, const Dense& d, const GeneralOptions& options = {}) {
  std::array<char, 1024> text{};
  detail::check(spmul_general_explain(detail::to_c(a), detail::to_c(b), detail::to_c(d), detail::to_c(options),
                                      text.data(), text.size()));
  return text.data();
}

[[nodiscard]] inline SparseMatrix multiply_to_sparse(const Operand& a, const Operand& b,
                                                     const GeneralOptions& options = {}) {
  spmul_sparse* d = nullptr;
  detail::check(spmul_general_multiply_to_sparse(detail::to_c(a), detail::to_c(b), detail::to_c(options), &d));
  return SparseMatrix(d);
}

inline void multiply_arrays(const SparseArrays& a, const Dense& b, const Dense& d, const SparseOptions& options = {}) {
  detail::check(
      spmul_general_multiply_arrays(detail::to_c(a), detail::to_c(b), detail::to_c(d), detail::to_c(options)));
}

inline void sddmm(const SparseMatrix& pattern, const Operand& a, const Operand& b, const Dense& values,
                  Stream stream = nullptr) {
  detail::check(spmul_general_sddmm(pattern.handle(), detail::to_c(a), detail::to_c(b), detail::to_c(values), stream));
}

/// alpha * a + beta * b.
[[nodiscard]] inline SparseMatrix add(const SparseMatrix& a, const SparseMatrix& b, const AddOptions& options = {}) {
  return detail::add(a, b.handle(), options);
}

/// alpha * a.
[[nodiscard]] inline SparseMatrix scale(const SparseMatrix& a, const AddOptions& options) {
  return detail::add(a, nullptr, options);
}

}  // namespace spmul
