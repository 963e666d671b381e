// A 2:4 weight of 4- or 8-bit levels with 16-bit scales. It is unpacked in registers, so it lies in their order.
//
// The buffer is a record for each band of 64 rows and each 128 columns, with the columns' records back to back.
// A record is 32-bit words, in which each of a warpgroup's 128 threads finds what four sparse instructions need:
//
//   levels     two's complement, in 16-byte vectors; a group's two are 16 bits apart, as they are in an operand
//   metadata   two registers a thread, with nibbles as in packed_layout.hpp
//   scales     a word for each row and the row 8 below, for each scale's columns; one that spans records is repeated
//
// Padding has level 0, scale 0 and nibble 0x4. A value is its level times its scale, rounded to the weight's type.
#pragma once

#include "core/arithmetic.hpp"

namespace spmul {

/// Where a field lies in a record.
struct Field {
  int word, shift;
};

struct RecordLayout {
  static constexpr int rows = 64, cols = 128, threads = 128;

  int bits;
  int scales;  ///< For each row: 1, 2 or 4.

  [[nodiscard]] constexpr int metadata_start() const { return threads * bits; }
  [[nodiscard]] constexpr int scales_start() const { return metadata_start() + 2 * threads; }
  [[nodiscard]] constexpr int words() const { return scales_start() + scales * rows / 2; }
  [[nodiscard]] constexpr int bytes() const { return 4 * words(); }

  /// Kept value `slot` of a group. Here and below, rows and groups count from the record's corner.
  [[nodiscard]] constexpr Field level(int row, int group, int slot) const {
    const int pair = group / 4 * 2 + row / 8 % 2, word = pair * bits / 16;
    return {4 * (word / 4 * threads + thread_of(row, group % 4)) + word % 4, pair * bits % 16 + 16 * slot};
  }

  [[nodiscard]] constexpr Field nibble(int row, int group) const {
    return {metadata_start() + 2 * thread_of(row, group / 4 % 4) + group / 16, 16 * (row / 8 % 2) + 4 * (group % 4)};
  }

  [[nodiscard]] constexpr Field scale(int row, int group) const {
    return {scales_start() + group * scales / (cols / 4) * (rows / 2) + thread_of(row, 0) / 4, 16 * (row / 8 % 2)};
  }

 private:
  [[nodiscard]] static constexpr int thread_of(int row, int quad_lane) {
    return 32 * (row / 16) + 4 * (row % 8) + quad_lane;
  }
};

}  // namespace spmul
