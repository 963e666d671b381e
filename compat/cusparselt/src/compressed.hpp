// The compressed buffer as the drop-in sees it: its two layouts, and the mark on its own buffers.
//
// NVIDIA's library and spmul store the kept values, and then a nibble for each group, in different orders. Neither has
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

constexpr unsigned nibble_at(const std::uint8_t* bytes, std::int64_t index) {
  return bytes[index / 2] >> 4 * (index % 2) & 0xF;
}
constexpr bool is_exchanged(unsigned nibble) { return (nibble & 3) > nibble >> 2; }
constexpr unsigned exchanged(unsigned nibble) { return nibble >> 2 | (nibble & 3) << 2; }

/// Weights of one shape, back to back. Rows count outputs, and groups run along the inputs.
struct Compressed {
  static constexpr int block_groups = 16, block_rows = 128;
  static constexpr unsigned padding_nibble = 0x4;

  std::uint8_t* data = nullptr;
  std::int64_t rows = 0, groups = 0, batches = 1;
  int value_bytes = 2;  ///< Of one of a group's two values.
  bool is_fp32 = false;
  bool was_column_major = false;  ///< Of the dense weight. NVIDIA's library keeps the values in that order.

  [[nodiscard]] constexpr std::int64_t row_bytes() const { return 16 * ceil_div(2 * groups * value_bytes, 16); }
  [[nodiscard]] constexpr std::int64_t padded_rows() const { return block_rows * ceil_div(rows, block_rows); }
  [[nodiscard]] constexpr std::int64_t padded_groups() const { return block_groups * ceil_div(groups, block_groups); }
  [[nodiscard]] constexpr std::int64_t metadata_bytes() const { return padded_rows() * padded_groups() / 2; }
  [[nodiscard]] constexpr std::int64_t batch_bytes() const { return rows * row_bytes() + metadata_bytes(); }

  [[nodiscard]] constexpr Compressed batch(std::int64_t index) const {
    return {data + index * batch_bytes(), rows, groups, 1, value_bytes, is_fp32, was_column_major};
  }
  [[nodiscard]] constexpr std::uint8_t* metadata() const { return data + rows * row_bytes(); }

  [[nodiscard]] constexpr unsigned nibble(std::int64_t index) const { return nibble_at(metadata(), index); }
  [[nodiscard]] constexpr std::uint8_t* values(std::int64_t row, std::int64_t group) const {
    return data + row * row_bytes() + 2 * group * value_bytes;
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

  /// The same bytes as NVIDIA's library lays them out on Hopper, as its public calls show. All the weights' values come
  /// first, and then all their metadata, in blocks of 64 rows that run along the groups first. fp32 has a second copy
  /// of the metadata after that, which is not read.
  [[nodiscard]] constexpr unsigned nvidias_nibble(std::int64_t weight, std::int64_t row, std::int64_t group) const {
    const std::int64_t across = value_bytes == 1 ? 16 : 8, r = row % 64, g = group % across;
    const std::int64_t block = (weight * ceil_div(rows, 64) + row / 64) * ceil_div(groups, across) + group / across;
    const std::int64_t within =
        value_bytes == 1 ? g % 2 + 8 * (g / 2 % 4) + 4 * (g / 8) + 32 * (r % 8) + 2 * (r / 8 % 2) + 256 * (r / 16)
                         : 4 * (g % 4) + 2 * (g / 4) + 16 * (r % 8) + r / 8 % 2 + 128 * (r / 16);
    return nibble_at(values(batches * rows, 0), 64 * across * block + within);
  }

  [[nodiscard]] constexpr std::uint8_t nvidias_byte(std::int64_t weight, std::int64_t row, std::int64_t group,
                                                    int byte) const {
    if (!was_column_major) return values(weight * rows + row, group)[byte];
    const int size = is_fp32 ? 4 : value_bytes;
    const std::int64_t col = (2 * group * value_bytes + byte) / size;
    return values(weight * rows, 0)[(col * rows + row) * size + byte % size];
  }

  constexpr void exchange_values(std::int64_t row, std::int64_t group) const {
    std::uint8_t* first = values(row, group);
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

  /// Writes the two groups that share a byte of metadata, from `source` and with no mark. `byte` counts over all
  /// weights.
  constexpr void copy_groups(const Compressed& source, bool is_nvidias, std::int64_t byte) const {
    const std::int64_t weight = byte / metadata_bytes(), nibbles = 2 * (byte % metadata_bytes());
    const std::int64_t row = nibbles / padded_groups(), first = nibbles % padded_groups();
    const Compressed from = source.batch(weight), to = batch(weight);
    unsigned pair = 0;
    for (std::int64_t group = first; group < first + 2; ++group) {
      unsigned found = padding_nibble;
      if (row < rows && group < groups) {
        found = is_nvidias ? source.nvidias_nibble(weight, row, group) : from.nibble(index_of(row, group));
        std::uint8_t* copied = to.values(row, group);
        for (int i = 0; i < 2 * value_bytes; ++i) {
          copied[i] = is_nvidias ? source.nvidias_byte(weight, row, group, i) : from.values(row, group)[i];
        }
        if (is_nvidias && is_fp32) {  // It adds half of TF32's last place, and leaves the instruction to drop 13 bits.
          copied[0] = 0;
          copied[1] &= 0xE0;
        }
      }
      if (is_exchanged(found)) {
        found = exchanged(found);
        to.exchange_values(row, group);
      }
      pair |= found << 4 * (group - first);
    }
    to.metadata()[index_of(row, first) / 2] = static_cast<std::uint8_t>(pair);
  }
};

}  // namespace spmul::dropin
