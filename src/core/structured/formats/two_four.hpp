// The packed weight: one relocatable buffer, the same on every device.
//
//   values     row-major [rows, kept a row], each row padded with zeros to 16 bytes
//   metadata   a nibble for each group, in blocks of 128 rows x 16 groups; blocks run down the rows first
//
// A nibble holds the positions of a group's two kept values, two bits each and the first in the low bits. A 1:2 group
// counts its two fp32 elements as four 16-bit halves, so it is 0x4 or 0xE. Padding groups are 0x4.
//
// Each 32-bit word of a block is one thread's metadata register. For 16- and 32-bit types the order is the one that
// PyTorch's own 2:4 kernel writes. Where that kernel keeps fewer than two values, a group's positions may be equal or
// out of order, with a zero value at the spare one; our readers accept that. PTX leaves it undefined, and an H100 reads
// it rightly.
#pragma once

#include <cstddef>

#include "core/element.hpp"
#include "core/structured/formats/quantized.hpp"
#include "spmul/structured.hpp"

namespace spmul {

namespace metadata {

inline constexpr int block_rows = 128;
inline constexpr int block_groups = 16;
inline constexpr int block_words = 256;
inline constexpr int block_bytes = 4 * block_words;
inline constexpr std::uint32_t padding_word = 0x44444444;

/// Loads fill what lies outside a weight with zeros, which the sparse instructions do not accept.
SPMUL_HOST_DEVICE constexpr std::uint32_t legal_word(std::uint32_t loaded) {
  return loaded != 0 ? loaded : padding_word;
}

// A block is two halves of 128 words, and a band of 64 rows owns the same 64 words of each. So one TMA box fetches a
// band, whatever the type.
inline constexpr int half_words = 128;
inline constexpr int band_rows = 64;
inline constexpr int band_words = 64;

/// The word of a block that holds a group of a row; both count from the block's start.
SPMUL_HOST_DEVICE constexpr int word_of(bool eight_bit, int row, int group) {
  if (eight_bit) {
    return half_words * (row / 32 % 2) + band_words * (row / 64) + 32 * (row / 16 % 2) + 4 * (row % 8) +
           2 * (group / 8) + row / 8 % 2;
  }
  return half_words * (group / 8) + 32 * (row / 32) + 4 * (row % 8) + 2 * (row / 16 % 2) + group / 4 % 2;
}

/// The first bit of that group's nibble in its word. An 8-bit type's word is 8 groups of one row; any other's is 4
/// groups of a row and then of the row 8 below.
SPMUL_HOST_DEVICE constexpr int shift_of(bool eight_bit, int row, int group) {
  return eight_bit ? 4 * (group % 8) : 16 * (row / 8 % 2) + 4 * (group % 4);
}

/// The word that a lane gives to a sparse instruction on the 16 rows from `first_row`.
SPMUL_HOST_DEVICE constexpr int word_of_lane(bool eight_bit, int first_row, int lane) {
  const int row = first_row + lane / 4, quad_lane = lane % 4;
  return eight_bit ? word_of(true, row + 8 * (quad_lane % 2), 8 * (quad_lane / 2)) : word_of(false, row, 4 * quad_lane);
}

}  // namespace metadata

SPMUL_HOST_DEVICE constexpr int group_size_of(Pattern pattern) { return pattern == Pattern::one_of_two ? 2 : 4; }

/// The position in its group of kept value `slot`, which is 0 or, for 2:4, 1.
SPMUL_HOST_DEVICE constexpr int kept_position(Pattern pattern, std::uint32_t nibble, int slot) {
  return static_cast<int>(pattern == Pattern::one_of_two ? nibble >> 1 & 1 : nibble >> (2 * slot) & 3);
}

struct PackedLayout {
  Type type{};
  Pattern pattern{};
  std::int64_t rows = 0, cols = 0;
  /// Not 0 for a quantized weight, which is laid out as records instead. Its type is that of its scales.
  int bits = 0;
  int scale_cols = 0;  ///< The columns that share a scale: 32, 64 or a multiple of 128.

  [[nodiscard]] constexpr bool is_quantized() const { return bits != 0; }
  [[nodiscard]] constexpr RecordLayout record() const {
    return {bits, scale_cols == 32 ? 4 : (scale_cols == 64 ? 2 : 1)};
  }
  [[nodiscard]] constexpr std::int64_t bands() const { return ceil_div(rows, RecordLayout::rows); }
  [[nodiscard]] constexpr std::int64_t band_records() const { return ceil_div(cols, RecordLayout::cols); }

  [[nodiscard]] constexpr bool is_eight_bit() const { return size_of(type) == 1; }
  [[nodiscard]] constexpr int group_size() const { return group_size_of(pattern); }
  [[nodiscard]] constexpr std::int64_t groups() const {
    return pattern == Pattern::one_of_two ? ceil_div(cols, 2) : ceil_div(cols, 4);
  }
  [[nodiscard]] constexpr std::int64_t kept() const { return groups() * group_size() / 2; }
  [[nodiscard]] constexpr std::int64_t row_bytes() const { return round_up(kept() * size_of(type), 16); }
  [[nodiscard]] constexpr std::int64_t value_bytes() const { return rows * row_bytes(); }

  [[nodiscard]] constexpr std::int64_t row_blocks() const { return ceil_div(rows, metadata::block_rows); }
  [[nodiscard]] constexpr std::int64_t col_blocks() const { return ceil_div(groups(), metadata::block_groups); }
  [[nodiscard]] constexpr std::int64_t bytes() const {
    if (is_quantized()) return bands() * band_records() * record().bytes();
    return value_bytes() + row_blocks() * col_blocks() * metadata::block_bytes;
  }

  /// Counted in words from the metadata's start.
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
};

/// A packed weight after the front door has checked it. A single weight has batch_bytes 0.
struct PackedView : PackedLayout {
  std::byte* data = nullptr;
  std::int64_t batches = 1, batch_bytes = 0;

  template <class T = std::byte>
  [[nodiscard]] SPMUL_HOST_DEVICE T* values(std::int64_t batch, std::int64_t row) const {
    return reinterpret_cast<T*>(data + batch * batch_bytes + row * row_bytes());
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t* words(std::int64_t batch) const {
    return values<std::uint32_t>(batch, rows);
  }
  /// The record of a quantized weight that holds an element.
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t* record_at(std::int64_t batch, std::int64_t row,
                                                           std::int64_t col) const {
    const std::int64_t index = row / RecordLayout::rows * band_records() + col / RecordLayout::cols;
    return reinterpret_cast<std::uint32_t*>(data + batch * batch_bytes) + index * record().words();
  }
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t nibble(std::int64_t batch, std::int64_t row, std::int64_t group) const {
    return words(batch)[word_of(row, group)] >> shift_of(row, group) & 0xF;
  }
};

}  // namespace spmul
