#pragma once

#include <bit>

#include "cuda/general/memory.hpp"

namespace spmul::general::device {

/// A place in a matrix as one number, with no unused bits for a radix sort to pass over.
struct KeyFormat {
  int col_bits, bits;

  KeyFormat(std::int64_t rows, std::int64_t cols) : col_bits(bits_for(cols)), bits(col_bits + bits_for(rows)) {}

  [[nodiscard]] SPMUL_HOST_DEVICE std::uint64_t key(std::uint64_t row, std::uint64_t col) const {
    return row << col_bits | col;
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::int32_t col(std::uint64_t key) const {
    return static_cast<std::int32_t>(key & ((std::uint64_t{1} << col_bits) - 1));
  }

 private:
  static int bits_for(std::int64_t size) { return size > 1 ? static_cast<int>(std::bit_width(size - 1ULL)) : 0; }
};

/// Entries in any order, perhaps with repeats. The caller fills in the keys.
struct LooseEntries {
  /// The sort numbers its entries in 32 bits.
  static constexpr std::int64_t most = (std::int64_t{1} << 31) - 1024;

  std::int64_t rows, cols, count;
  KeyFormat format;
  Scratch<std::uint64_t> keys;

  LooseEntries(const Context& context, std::int64_t row_count, std::int64_t col_count, std::int64_t entry_count);
};

/// Sorts the entries and adds repeats.
OwnedCsr assemble(const Context& context, LooseEntries entries, Type type, const void* values, const Algebra& algebra);

}  // namespace spmul::general::device
