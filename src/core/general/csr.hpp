// The one form in which back ends see a sparse matrix. A matrix by columns is its transpose by rows.
#pragma once

#include "core/general/buffer.hpp"
#include "core/general/scaling.hpp"

namespace spmul::general {

/// Zero-based, with each row's columns sorted and unique. Each array is aligned to its elements' size.
struct Csr {
  Type type{};
  std::int64_t rows = 0, cols = 0, entries = 0;
  const std::int64_t* offsets = nullptr;
  const std::int32_t* columns = nullptr;
  const void* values = nullptr;

  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t length(std::int64_t row) const {
    return offsets[row + 1] - offsets[row];
  }

  template <class T>
  [[nodiscard]] SPMUL_HOST_DEVICE const T* values_as() const {
    return static_cast<const T*>(values);
  }

  [[nodiscard]] View value_view() const { return row_major_view(values, type, 1, entries); }

  [[nodiscard]] Csr with_values(Type new_type, const void* new_values) const {
    return {new_type, rows, cols, entries, offsets, columns, new_values};
  }
};

/// A Csr that owns its arrays.
struct OwnedCsr {
  Type type{};
  std::int64_t rows = 0, cols = 0, entries = 0;
  Buffer offsets, columns, values;

  /// Allocates the offsets alone, since the number of entries is often found by filling them.
  OwnedCsr(const Context& context, Type element_type, std::int64_t row_count, std::int64_t col_count);

  /// Allocates the columns and the values, or throws Status::memory with the matrix's size.
  void allocate_entries(const Context& context, std::int64_t count);

  [[nodiscard]] Csr view() const {
    return {type, rows, cols, entries, offsets.data<std::int64_t>(), columns.data<std::int32_t>(), values.data()};
  }

  [[nodiscard]] std::size_t bytes() const { return offsets.bytes() + columns.bytes() + values.bytes(); }

  /// As Buffer's.
  void forget_stream() {
    for (Buffer* buffer : {&offsets, &columns, &values}) buffer->forget_stream();
  }
};

/// One of the caller's index arrays, read and written as zero-based.
struct Indices {
  void* data = nullptr;
  bool is_wide = false;
  int base = 0;
  const char* name = "";

  /// As the caller wrote it.
  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t raw(std::int64_t position) const {
    return is_wide ? static_cast<const std::int64_t*>(data)[position]
                   : static_cast<const std::int32_t*>(data)[position];
  }

  /// Unsigned, so that an index below the base is out of range by being too large.
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint64_t operator[](std::int64_t position) const {
    return static_cast<std::uint64_t>(raw(position)) - base;
  }

  SPMUL_HOST_DEVICE void set(std::int64_t position, std::int64_t index) const {
    if (is_wide)
      static_cast<std::int64_t*>(data)[position] = index + base;
    else
      static_cast<std::int32_t*>(data)[position] = static_cast<std::int32_t>(index + base);
  }
};

/// The narrowest type of index that can number that many entries.
constexpr Type position_type(std::int64_t entries) { return entries > INT32_MAX ? Type::int64 : Type::int32; }

/// Element i comes from element sources[i]; in the inverse, it goes there.
struct Permutation {
  Indices sources;
  std::int64_t count = 0;
  bool is_inverse = false;

  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t from(std::int64_t i) const { return is_inverse ? i : sources.raw(i); }
  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t to(std::int64_t i) const { return is_inverse ? sources.raw(i) : i; }
};

/// The caller's CSR or COO arrays, whose sizes have been checked but not their contents.
struct ForeignArrays {
  Type type{};
  std::int64_t rows = 0, cols = 0, entries = 0;
  bool is_compressed = false;  ///< Whether `major` holds pointers, or else each entry's row.
  Indices major, minor;
  void* values = nullptr;

  [[nodiscard]] SPMUL_HOST_DEVICE std::int64_t major_count() const { return is_compressed ? rows + 1 : entries; }

  [[nodiscard]] SPMUL_HOST_DEVICE bool is_bad_major(std::int64_t position) const {
    const std::uint64_t index = major[position];
    if (!is_compressed) return index >= static_cast<std::uint64_t>(rows);
    const auto end = static_cast<std::uint64_t>(entries);
    if (position == rows && index != end) return true;
    return position == 0 ? index != 0 : index > end || index < major[position - 1];
  }

  [[nodiscard]] SPMUL_HOST_DEVICE bool is_bad_minor(std::int64_t position) const {
    return minor[position] >= static_cast<std::uint64_t>(cols);
  }

  /// These report the first bad position. `index` is the raw value there, and `previous` the one before it, if any.
  [[noreturn]] void fail_major(std::int64_t position, std::int64_t index, std::int64_t previous) const;
  [[noreturn]] void fail_minor(std::int64_t position, std::int64_t index) const;
};

}  // namespace spmul::general
