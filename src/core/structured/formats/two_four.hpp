// The plain format: kept values in the weight's own type. It is one relocatable buffer, the same on every device.
//
//   values     row-major [rows, kept a row], each row padded with zeros to 16 bytes
//   metadata   a nibble for each group, in blocks of 128 rows x 16 groups; blocks run down the rows first
//
// Each 32-bit word of a block is one thread's metadata register. For 16- and 32-bit types the order is the one that
// PyTorch's own 2:4 kernel writes. Where that kernel keeps fewer than two values, a group's positions may be equal or
// out of order, with a zero value at the spare one. Our readers accept that. PTX leaves it undefined, and an H100 reads
// it rightly.
#pragma once

#include "core/structured/group_rules.hpp"

namespace spmul {

namespace metadata {

inline constexpr int block_rows = 128, block_groups = 16, block_words = 256, block_bytes = 4 * block_words;

/// A block is two halves. Its first 64 rows own the first 64 words of each half, and its other rows the
/// rest. So one TMA box fetches the 64 rows of a wgmma, whatever the type.
inline constexpr int half_words = 128, quarter_words = 64;

/// The word of a block that holds a group of a row. Both count from the block's start. The four lanes that describe a
/// row are neighbours, as in the PTX manual's figures of sparse metadata.
SPMUL_HOST_DEVICE constexpr int word_of(bool eight_bit, int row, int group) {
  if (eight_bit) {
    return half_words * (row / 32 % 2) + quarter_words * (row / 64) + 32 * (row / 16 % 2) + 4 * (row % 8) +
           2 * (group / 8) + row / 8 % 2;
  }
  return half_words * (group / 8) + 32 * (row / 32) + 4 * (row % 8) + 2 * (row / 16 % 2) + group / 4 % 2;
}

/// The first bit of that group's nibble in its word. An 8-bit type's word is 8 groups of one row; any other's is 4
/// groups of a row and then of the row 8 below.
SPMUL_HOST_DEVICE constexpr int shift_of(bool eight_bit, int row, int group) {
  return eight_bit ? 4 * (group % 8) : 16 * (row / 8 % 2) + 4 * (group % 4);
}

}  // namespace metadata

struct TwoFour : PackedView {
  [[nodiscard]] constexpr bool is_eight_bit() const { return size_of(type) == 1; }
  [[nodiscard]] constexpr int group_size() const { return group_size_of(pattern); }
  /// The shift divides by 2 or 4. A GPU has no divider.
  [[nodiscard]] constexpr std::int64_t groups() const { return (cols + group_size() - 1) >> group_size() / 2; }
  [[nodiscard]] constexpr std::int64_t kept() const { return groups() * group_size() / 2; }
  [[nodiscard]] constexpr std::int64_t row_bytes() const { return round_up(kept() * size_of(type), 16); }
  [[nodiscard]] constexpr std::int64_t value_bytes() const { return rows * row_bytes(); }

  [[nodiscard]] constexpr std::int64_t row_blocks() const { return ceil_div(rows, metadata::block_rows); }
  [[nodiscard]] constexpr std::int64_t col_blocks() const { return ceil_div(groups(), metadata::block_groups); }
  [[nodiscard]] constexpr std::int64_t bytes() const {
    return value_bytes() + row_blocks() * col_blocks() * metadata::block_bytes;
  }

  /// These two count words from the metadata's start.
  [[nodiscard]] constexpr std::int64_t block_start(std::int64_t row_block, std::int64_t col_block) const {
    return (col_block * row_blocks() + row_block) * metadata::block_words;
  }
  [[nodiscard]] constexpr std::int64_t word_of(std::int64_t row, std::int64_t group) const {
    return block_start(row / metadata::block_rows, group / metadata::block_groups) +
           metadata::word_of(is_eight_bit(), static_cast<int>(row % metadata::block_rows),
                             static_cast<int>(group % metadata::block_groups));
  }
  [[nodiscard]] constexpr int shift_of(std::int64_t row, std::int64_t group) const {
    return metadata::shift_of(is_eight_bit(), static_cast<int>(row % 16), static_cast<int>(group % 8));
  }

  template <class T = std::byte>
  [[nodiscard]] SPMUL_HOST_DEVICE T* values(std::int64_t batch, std::int64_t row) const {
    return reinterpret_cast<T*>(data + batch * batch_bytes + row * row_bytes());
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t* words(std::int64_t batch) const {
    return values<std::uint32_t>(batch, rows);
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t nibble(std::int64_t batch, std::int64_t row, std::int64_t group) const {
    return words(batch)[word_of(row, group)] >> shift_of(row, group) & 0xF;
  }

  template <class T, int Size>
  [[nodiscard]] KeptGroup<T, Size> group(std::int64_t batch, std::int64_t row, std::int64_t index) const {
    KeptGroup<T, Size> stored{{}, nibble(batch, row, index)};
    memcpy(stored.values, values<T>(batch, row) + index * Size / 2, sizeof(stored.values));
    return stored;
  }

  /// Calls `function.template operator()<T, GroupSize>()` with the C++ type of the weight's elements.
  template <class Function>
  decltype(auto) visit_elements(Function function) const {
    return visit_group(type, pattern, function);
  }
};

}  // namespace spmul
