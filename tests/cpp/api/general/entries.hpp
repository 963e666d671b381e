// Matrices as plain lists of entries, and arithmetic on them that shares nothing with the back ends. With small whole
// numbers it is exact, so every type and device must match it exactly.
#pragma once

#include <array>
#include <complex>
#include <functional>

#include "spmul/general.hpp"
#include "support/matrix.hpp"

namespace spmul::test {

inline constexpr std::array general_types{Type::boolean, Type::int8,   Type::int16,  Type::int32,     Type::int64,
                                          Type::uint8,   Type::uint16, Type::uint32, Type::uint64,    Type::fp16,
                                          Type::bf16,    Type::fp32,   Type::fp64,   Type::complex64, Type::complex128};

using Number = std::complex<double>;

struct Entry {
  std::int64_t row, col;
  Number value;
  bool operator==(const Entry&) const = default;
};

struct Entries {
  std::int64_t rows, cols;
  std::vector<Entry> list{};

  /// Sorted, with repeats added, and then wrapped or rounded to `type`.
  [[nodiscard]] Entries as(Type type) const;
  [[nodiscard]] Entries with(Operation operation) const;
  [[nodiscard]] Entries nonzeros() const;
};

Entries operator*(const Entries& a, const Entries& b);
Entries operator*(Number factor, Entries matrix);
Entries operator+(Entries a, const Entries& b);

/// A small whole number that `type` holds, and never zero.
Number small_number(Random& random, Type type);

/// Row r gets length(r) entries in random columns, so some repeat. The list is shuffled.
Entries random_entries(Random& random, Type type, Shape shape, const std::function<int(std::int64_t)>& length);
Entries full(Shape shape, const std::function<Number()>& value);
Entries identity(std::int64_t order);

struct Format {
  spmul::Layout layout = spmul::Layout::csr;
  Type index_type = Type::int32;
  int base = 0;

  static Format pick(Random& random);
};

/// The caller's arrays. Within a row or column, entries keep the order of the list.
class Arrays {
 public:
  Arrays(Device device, Type type, const Entries& entries, Format format = {});

  [[nodiscard]] const SparseArrays& view() const { return view_; }
  [[nodiscard]] const Buffer& row_indices() const { return buffers_[0]; }
  [[nodiscard]] const Buffer& col_indices() const { return buffers_[1]; }
  [[nodiscard]] Entries read() const;

 private:
  std::vector<Buffer> buffers_;
  SparseArrays view_;
};

SparseMatrix make_sparse(Device device, Type type, const Entries& entries, Format format = {},
                         const SparseOptions& options = {});
Matrix make_dense(Device device, Type type, const Entries& entries, Layout layout = Layout::rows);

/// Exports `matrix`, and compares the order of its entries too.
testing::AssertionResult holds(const SparseMatrix& matrix, const Entries& expected, Format format = {});
/// Also checks that the gaps between the elements were left alone.
testing::AssertionResult holds(const Matrix& matrix, const Entries& expected);

/// Whether `call` throws that status, with `text` in its message.
testing::AssertionResult is_refused(Status status, std::string_view text, const std::function<void()>& call);

/// An allocator that keeps count, and can be made to fail.
struct Ledger {
  std::size_t live = 0, peak = 0;
  int grants_left = INT32_MAX;

  [[nodiscard]] SparseOptions options();
};

}  // namespace spmul::test
