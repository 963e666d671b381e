// The quantized format: a 2:4 weight of 4- or 8-bit levels, with scales in the weight's type, fp16 or bf16.
//
// The buffer is a row-major array of superblocks, each of 64 rows and 128 columns. The GPU unpacks levels in registers,
// so a superblock is 32-bit words in which each of a warpgroup's 128 threads finds what four sparse instructions need:
//
//   levels     two's complement, in 16-byte vectors; a group's two are 16 bits apart, as they are in an operand
//   metadata   two registers for each thread
//   scales     a word for a row and the row 8 below it; a scale that spans superblocks is repeated in each
//
// Padding has level 0, scale 0 and nibble 0x4. A value is its level times its scale, rounded to the weight's type.
// Every back end uses the arithmetic here, so all give the same bits.
#pragma once

#include "core/structured/group_rules.hpp"

namespace spmul {

SPMUL_HOST_DEVICE constexpr int highest_level(int bits) { return (1 << (bits - 1)) - 1; }

/// The scale of values whose largest magnitude_key is given. It is NaN if one of them is not finite.
template <class T>
SPMUL_HOST_DEVICE T scale_for(std::uint32_t largest_key, int bits) {
  if (largest_key > T::largest_finite) return T(NAN);
  const auto largest = static_cast<float>(bit_cast<T>(static_cast<std::uint16_t>(largest_key)));
  const auto highest = static_cast<float>(highest_level(bits));
  T scale(largest / highest);
  // A subnormal scale may be rounded down so far, even to 0, that the largest value would be clipped.
  if (largest > (highest + 0.5F) * static_cast<float>(scale)) ++scale.bits;
  // And at the type's other end, one that was rounded up may make the largest value infinite.
  if (T(highest * static_cast<float>(scale)).bits > T::largest_finite) --scale.bits;
  return scale;
}

/// Under a NaN scale every nonzero has level 1, so that it reads back as NaN.
SPMUL_HOST_DEVICE std::int8_t level_of(float value, float scale, int bits) {
  const auto highest = static_cast<float>(highest_level(bits));
  const float ratio = value / scale;
  if (std::isnan(ratio)) return value != 0 ? 1 : 0;
  return static_cast<std::int8_t>(std::rint(std::fmin(std::fmax(ratio, -highest), highest)));
}

/// The product is exact in fp32, so there is one rounding.
template <class T>
SPMUL_HOST_DEVICE T value_of(int level, T scale) {
  return level == 0 ? T{} : T(static_cast<float>(level) * static_cast<float>(scale));
}

/// Where a field lies in a superblock.
struct Field {
  int word, shift;
};

/// The layout of a superblock.
struct Superblock {
  static constexpr int rows = 64, cols = 128, threads = 128;

  int bits;
  int scales;  ///< How many each row has: 1, 2 or 4.

  [[nodiscard]] constexpr int metadata_start() const { return threads * bits; }
  [[nodiscard]] constexpr int scales_start() const { return metadata_start() + 2 * threads; }
  [[nodiscard]] constexpr int words() const { return scales_start() + scales * rows / 2; }
  [[nodiscard]] constexpr int bytes() const { return 4 * words(); }

  /// Kept value `slot` of a group. Here and below, rows and groups count from the superblock's corner.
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
  /// A warp holds 16 rows. Four neighbouring lanes share a row, and the row 8 below it.
  [[nodiscard]] static constexpr int thread_of(int row, int quad_lane) {
    return 32 * (row / 16) + 4 * (row % 8) + quad_lane;
  }
};

/// Reads and writes one group of a superblock. Writing needs its fields to be 0 beforehand.
struct LevelGroup {
  std::uint32_t* words;
  Superblock layout;
  int row, group;

  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t nibble() const { return from(layout.nibble(row, group)) & 0xF; }

  [[nodiscard]] SPMUL_HOST_DEVICE std::int8_t level(int slot) const {
    const int spare = 32 - layout.bits;
    return static_cast<std::int8_t>(static_cast<std::int32_t>(from(layout.level(row, group, slot)) << spare) >> spare);
  }

  template <class T>
  [[nodiscard]] SPMUL_HOST_DEVICE T scale() const {
    return bit_cast<T>(static_cast<std::uint16_t>(from(layout.scale(row, group))));
  }

  /// Keeps the first two levels that are not 0. No scale has fewer than 8 groups, so only every eighth writes it.
  SPMUL_HOST_DEVICE void write(const std::int8_t (&levels)[4], std::uint16_t scale) const {
    const std::uint32_t nibble = nibble_of<4>(nonzero_mask(levels));
    add(layout.nibble(row, group), nibble);
    if (group % 8 == 0) add(layout.scale(row, group), scale);
    for (int slot = 0; slot < 2; ++slot) {
      const auto level = static_cast<std::uint8_t>(levels[kept_position(Pattern::two_of_four, nibble, slot)]);
      add(layout.level(row, group, slot), level & ((1U << layout.bits) - 1));
    }
  }

 private:
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t from(Field field) const { return words[field.word] >> field.shift; }

  SPMUL_HOST_DEVICE void add(Field field, std::uint32_t value) const {
#ifdef __CUDA_ARCH__
    atomicOr(words + field.word, value << field.shift);
#else
    words[field.word] |= value << field.shift;
#endif
  }
};

struct Quantized : PackedView {
  [[nodiscard]] constexpr Superblock layout() const {
    return {bits, scale_cols == 32 ? 4 : (scale_cols == 64 ? 2 : 1)};
  }
  [[nodiscard]] constexpr std::int64_t superblocks_down() const { return ceil_div(rows, Superblock::rows); }
  [[nodiscard]] constexpr std::int64_t superblocks_across() const { return ceil_div(cols, Superblock::cols); }
  [[nodiscard]] constexpr std::int64_t bytes() const {
    return superblocks_down() * superblocks_across() * layout().bytes();
  }

  /// These two find the superblock, and the group, that hold an element.
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t* superblock_at(std::int64_t batch, std::int64_t row,
                                                               std::int64_t col) const {
    const std::int64_t index = row / Superblock::rows * superblocks_across() + col / Superblock::cols;
    return reinterpret_cast<std::uint32_t*>(data + batch * batch_bytes) + index * layout().words();
  }
  [[nodiscard]] SPMUL_HOST_DEVICE LevelGroup levels_at(std::int64_t batch, std::int64_t row, std::int64_t col) const {
    return {superblock_at(batch, row, col), layout(), static_cast<int>(row % Superblock::rows),
            static_cast<int>(col % Superblock::cols / 4)};
  }

  template <class T, int Size>
  [[nodiscard]] SPMUL_HOST_DEVICE KeptGroup<T, Size> group(std::int64_t batch, std::int64_t row,
                                                           std::int64_t index) const {
    const LevelGroup stored = levels_at(batch, row, Size * index);
    return {{value_of(stored.level(0), stored.scale<T>()), value_of(stored.level(1), stored.scale<T>())},
            stored.nibble()};
  }

  template <class Function>
  decltype(auto) visit_elements(Function function) const {
    return type == Type::fp16 ? function.template operator()<Fp16, 4>() : function.template operator()<Bf16, 4>();
  }
};

}  // namespace spmul
