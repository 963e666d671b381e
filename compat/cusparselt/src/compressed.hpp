// The compressed buffer as the drop-in sees it: its two orders of metadata, and the mark on its own buffers.
//
// NVIDIA's library and spmul store the same values, and then a nibble for each group in different orders. Neither has
// room for a header, since PyTorch slices the buffer by its size. But a nibble has spare codes: NVIDIA's library
// always names a group's lower position first, and the product is the same with the two positions and their values
// exchanged. So the drop-in exchanges them in the first groups of each weight, and knows its own buffers by that.
//
// A 1:2 group of fp32 counts as a 2:4 group of 16-bit halves. Every function here also runs on the GPU.
#pragma once

#include <cstdint>

namespace spmul::dropin {

/// Who compressed the buffers that have no mark. PyTorch's own kernel writes spmul's order.
enum class Writer { unknown, pytorch, nvidia };

/// The smallest weight that a descriptor accepts has just these groups.
inline constexpr int marked_rows = 8, marked_groups = 4;

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

constexpr bool is_exchanged(unsigned nibble) { return (nibble & 3) > nibble >> 2; }
constexpr unsigned exchanged(unsigned nibble) { return nibble >> 2 | (nibble & 3) << 2; }

/// Weights of one shape, back to back. Rows count outputs, and groups run along the inputs.
struct Compressed {
  /// Both orders hold the nibbles in blocks of 16 groups.
  static constexpr int block_groups = 16, block_rows = 128, nvidia_block_rows = 64;
  static constexpr unsigned padding_nibble = 0x4;

  std::uint8_t* data = nullptr;
  std::int64_t rows = 0, groups = 0, batches = 1;
  int value_bytes = 2;  ///< Of one of a group's two values.

  [[nodiscard]] constexpr std::int64_t row_bytes() const { return 16 * ceil_div(2 * groups * value_bytes, 16); }
  [[nodiscard]] constexpr std::int64_t padded_rows() const { return block_rows * ceil_div(rows, block_rows); }
  [[nodiscard]] constexpr std::int64_t padded_groups() const { return block_groups * ceil_div(groups, block_groups); }
  [[nodiscard]] constexpr std::int64_t metadata_bytes() const { return padded_rows() * padded_groups() / 2; }
  [[nodiscard]] constexpr std::int64_t batch_bytes() const { return rows * row_bytes() + metadata_bytes(); }

  [[nodiscard]] constexpr Compressed batch(std::int64_t index) const {
    return {data + index * batch_bytes(), rows, groups, 1, value_bytes};
  }
  [[nodiscard]] constexpr std::uint8_t* metadata() const { return data + rows * row_bytes(); }

  [[nodiscard]] constexpr unsigned nibble(std::int64_t index) const {
    return metadata()[index / 2] >> 4 * (index % 2) & 0xF;
  }

  /// Where spmul has a group's nibble. Blocks run down the rows first.
  [[nodiscard]] constexpr std::int64_t index_of(std::int64_t row, std::int64_t group) const {
    const std::int64_t block = group / block_groups * (padded_rows() / block_rows) + row / block_rows;
    const std::int64_t start = block * block_rows * block_groups, r = row % block_rows, g = group % block_groups;
    if (value_bytes == 1) {
      return start + g % 8 + 16 * (g / 8) + 32 * (r % 8) + 8 * (r / 8 % 2) + 256 * (r / 16 % 2) + 1024 * (r / 32 % 2) +
             512 * (r / 64);
    }
    return start + g % 4 + 8 * (g / 4 % 2) + 1024 * (g / 8) + 32 * (r % 8) + 4 * (r / 8 % 2) + 16 * (r / 16 % 2) +
           256 * (r / 32);
  }

  /// Where NVIDIA's library has it on Hopper, as its public calls show. Blocks run along the groups first.
  [[nodiscard]] constexpr std::int64_t nvidia_index_of(std::int64_t row, std::int64_t group) const {
    const std::int64_t block = row / nvidia_block_rows * (padded_groups() / block_groups) + group / block_groups;
    const std::int64_t start = block * nvidia_block_rows * block_groups;
    const std::int64_t r = row % nvidia_block_rows, g = group % block_groups;
    if (value_bytes == 1) {
      return start + g % 2 + 8 * (g / 2 % 4) + 4 * (g / 8) + 32 * (r % 8) + 2 * (r / 8 % 2) + 256 * (r / 16);
    }
    return start + 4 * (g % 4) + 2 * (g / 4 % 2) + 512 * (g / 8) + 16 * (r % 8) + r / 8 % 2 + 128 * (r / 16);
  }

  constexpr void exchange_values(std::int64_t row, std::int64_t group) const {
    std::uint8_t* first = data + row * row_bytes() + 2 * group * value_bytes;
    for (int i = 0; i < value_bytes; ++i) {
      const std::uint8_t held = first[i];
      first[i] = first[value_bytes + i];
      first[value_bytes + i] = held;
    }
  }

  /// Marks one of the first rows of a weight that was just compressed.
  constexpr void mark_row(int row) const {
    for (int group = 0; group < marked_groups; group += 2) {
      const std::int64_t index = index_of(row, group);
      metadata()[index / 2] = static_cast<std::uint8_t>(exchanged(nibble(index)) | exchanged(nibble(index + 1)) << 4);
      exchange_values(row, group);
      exchange_values(row, group + 1);
    }
  }

  /// `part` counts the marked groups, row by row.
  [[nodiscard]] constexpr bool has_part_of_mark(int part) const {
    return is_exchanged(nibble(index_of(part / marked_groups, part % marked_groups)));
  }

  [[nodiscard]] constexpr bool is_marked() const {
    for (int part = 0; part < marked_rows * marked_groups; ++part) {
      if (!has_part_of_mark(part)) return false;
    }
    return true;
  }

  /// Writes one byte of this weight's metadata from `source`, whose values it already holds, with no mark.
  constexpr void copy_metadata(const Compressed& source, bool is_nvidias, std::int64_t byte) const {
    const std::int64_t row = 2 * byte / padded_groups(), first = 2 * byte % padded_groups();
    unsigned pair = 0;
    for (std::int64_t group = first; group < first + 2; ++group) {
      unsigned found = padding_nibble;
      if (row < rows && group < groups) {
        found = source.nibble(is_nvidias ? nvidia_index_of(row, group) : index_of(row, group));
      }
      if (is_exchanged(found)) {
        found = exchanged(found);
        exchange_values(row, group);
      }
      pair |= found << 4 * (group - first);
    }
    metadata()[index_of(row, first) / 2] = static_cast<std::uint8_t>(pair);
  }
};

}  // namespace spmul::dropin
