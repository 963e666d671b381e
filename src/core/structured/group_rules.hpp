// Which elements of a group are kept, and the metadata that says so. Every back end and format uses these rules.
//
// A mask has bit i set when element i is kept. A nibble holds the positions of a group's two kept values, two bits each
// and the first in the low bits. A 1:2 group counts its two fp32 elements as four 16-bit halves, so it is 0x4 or 0xE.
#pragma once

#include "core/view.hpp"

namespace spmul {

/// The metadata of eight groups of padding, which keep positions 0 and 1.
inline constexpr std::uint32_t padding_word = 0x44444444;

/// GPU loads fill what lies outside a weight with zeros, which the sparse instructions do not accept as metadata.
SPMUL_HOST_DEVICE constexpr std::uint32_t legal_word(std::uint32_t loaded) {
  return loaded != 0 ? loaded : padding_word;
}

SPMUL_HOST_DEVICE constexpr int group_size_of(Pattern pattern) { return pattern == Pattern::one_of_two ? 2 : 4; }

/// The position in its group of kept value `slot`, which is 0 or, for 2:4, 1.
SPMUL_HOST_DEVICE constexpr int kept_position(Pattern pattern, std::uint32_t nibble, int slot) {
  return static_cast<int>(pattern == Pattern::one_of_two ? nibble >> 1 & 1 : nibble >> (2 * slot) & 3);
}

/// What every format stores of a group of `Size` elements.
template <class T, int Size>
struct KeptGroup {
  T values[Size / 2];
  std::uint32_t nibble;
};

/// Orders magnitudes as unsigned integers do. Both zeros give 0, and every NaN the same largest key.
template <class T>
SPMUL_HOST_DEVICE std::uint32_t magnitude_key(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value < 0 ? -value : value;
  } else {
    std::uint32_t first_nan = 0x7F800001;  // One above fp32's infinity.
    if constexpr (is_narrow_float<T>) first_nan = T::largest_finite + (T::has_infinity ? 2 : 1);
    const std::uint32_t magnitude = bit_cast<BitsOf<T>>(value) & (~0U >> (33 - 8 * sizeof(T)));
    return magnitude < first_nan ? magnitude : first_nan;
  }
}

template <class T, int Size>
SPMUL_HOST_DEVICE std::uint32_t nonzero_mask(const T (&group)[Size]) {
  std::uint32_t mask = 0;
  for (int i = 0; i < Size; ++i) mask |= (magnitude_key(group[i]) != 0 ? 1U : 0U) << i;
  return mask;
}

template <int Size>
SPMUL_HOST_DEVICE constexpr bool has_too_many(std::uint32_t mask) {
  return Size == 2 ? mask == 3 : (0xE880 >> mask & 1) != 0;  // Bit m is set when m has three or four bits.
}

/// The nibble that keeps a mask's first nonzeros, and fills up with the lowest other positions.
template <int Size>
SPMUL_HOST_DEVICE constexpr std::uint32_t nibble_of(std::uint32_t mask) {
  if constexpr (Size == 2)
    return mask == 2 ? 0xE : 0x4;
  else
    return 0x498E4DCC49884444 >> (4 * mask) & 0xF;  // A table of 16 nibbles, indexed by the mask.
}

/// Strip pruning keeps the larger half by magnitude. A tie keeps the lower index.
template <class T, int Size>
SPMUL_HOST_DEVICE std::uint32_t strip_mask(const T (&group)[Size]) {
  std::uint32_t mask = 0;
  for (int i = 0; i < Size; ++i) {
    int ahead = 0;
    for (int j = 0; j < Size; ++j) {
      const std::uint32_t mine = magnitude_key(group[i]), other = magnitude_key(group[j]);
      ahead += (j < i ? other >= mine : other > mine) ? 1 : 0;
    }
    mask |= (ahead < Size / 2 ? 1U : 0U) << i;
  }
  return mask;
}

namespace detail {

/// Gives magnitudes that can be summed. A mask keeps 8 elements, so a factor of 16 lets an infinity outweigh all the
/// finite ones together, and a NaN all the infinities.
template <class T, int Size>
SPMUL_HOST_DEVICE void finite_magnitudes(const T (&block)[Size][Size], double (&magnitudes)[Size][Size]) {
  double largest = 0;
  for (int r = 0; r < Size; ++r) {
    for (int c = 0; c < Size; ++c) {
      const double magnitude = magnitudes[r][c] = std::fabs(widen<double>(block[r][c]));
      if (magnitude > largest && magnitude < INFINITY) largest = magnitude;
    }
  }
  const double unit = largest > 0 ? largest : 1;
  for (auto& row : magnitudes) {
    for (double& magnitude : row) {
      if (!(magnitude < INFINITY)) magnitude = unit * (magnitude == INFINITY ? 16 : 256);
    }
  }
}

/// Looks up one of the six masks that have two of four bits set.
SPMUL_HOST_DEVICE constexpr std::uint32_t pair_mask(int pair) { return 0xCA6953U >> (4 * pair) & 0xF; }

/// Whether four rows with these masks keep two in every column. Each column is counted in an octal digit.
SPMUL_HOST_DEVICE constexpr bool fills_columns(int a, int b, int c, int d) {
  const auto spread = [](int pair) {
    const std::uint32_t mask = pair_mask(pair);
    return (mask & 1) | (mask & 2) << 2 | (mask & 4) << 4 | (mask & 8) << 6;
  };
  return spread(a) + spread(b) + spread(c) + spread(d) == 02222;
}

/// The 90 ways to keep two of each row and column of a 4 x 4 tile, as a pair_mask for each row.
struct TileMasks {
  static constexpr int count = 90;
  std::uint8_t pairs[count][4]{};

  constexpr TileMasks() {
    int found = 0;
    for (int i = 0; i < 6 * 6 * 6 * 6; ++i) {
      const int rows[4] = {i / 216, i / 36 % 6, i / 6 % 6, i % 6};
      if (!fills_columns(rows[0], rows[1], rows[2], rows[3])) continue;
      for (int r = 0; r < 4; ++r) pairs[found][r] = static_cast<std::uint8_t>(rows[r]);
      ++found;
    }
  }
};

inline constexpr TileMasks tile_masks;

/// Unrolled over the 90 masks, so that `sums` is indexed by constants and stays in registers.
template <int... Candidate>
SPMUL_HOST_DEVICE std::uint32_t heaviest_tile(const double (&sums)[4][6], std::integer_sequence<int, Candidate...>) {
  double best_sum = -1;
  std::uint32_t best_mask = 0;
  const auto consider = [&]<int I>(std::integral_constant<int, I>) {
    constexpr int a = tile_masks.pairs[I][0], b = tile_masks.pairs[I][1];
    constexpr int c = tile_masks.pairs[I][2], d = tile_masks.pairs[I][3];
    const double sum = (sums[0][a] + sums[1][b]) + (sums[2][c] + sums[3][d]);
    if (sum > best_sum) {
      best_sum = sum;
      best_mask = pair_mask(a) | pair_mask(b) << 4 | pair_mask(c) << 8 | pair_mask(d) << 12;
    }
  };
  (consider(std::integral_constant<int, Candidate>{}), ...);
  return best_mask;
}

}  // namespace detail

/// Tile pruning takes the heaviest mask that keeps half of every row and column. Row r is at bit Size * r. A tie keeps
/// the mask whose first rows have the lower indices.
template <class T, int Size>
SPMUL_HOST_DEVICE std::uint32_t tile_mask(const T (&block)[Size][Size]) {
  double m[Size][Size];
  detail::finite_magnitudes(block, m);
  if constexpr (Size == 2) {
    return m[0][0] + m[1][1] >= m[0][1] + m[1][0] ? 0b1001 : 0b0110;
  } else {
    double sums[4][6];
    for (int r = 0; r < 4; ++r) {
      int pair = 0;
      for (int first = 0; first < 4; ++first) {
        for (int second = first + 1; second < 4; ++second) sums[r][pair++] = m[r][first] + m[r][second];
      }
    }
    return detail::heaviest_tile(sums, std::make_integer_sequence<int, detail::TileMasks::count>{});
  }
}

/// Undoes compression. A zero never replaces the other value, whose position it may share.
template <class T, int Size>
SPMUL_HOST_DEVICE void expand_group(const T* kept, std::uint32_t nibble, T (&group)[Size]) {
  constexpr Pattern pattern = Size == 2 ? Pattern::one_of_two : Pattern::two_of_four;
  for (int i = 0; i < Size; ++i) {
    group[i] = kept_position(pattern, nibble, 0) == i ? kept[0] : T{};
    if constexpr (Size == 4) {
      if (kept_position(pattern, nibble, 1) == i && magnitude_key(group[i]) == 0) group[i] = kept[1];
    }
  }
}

/// Calls `function.template operator()<T, GroupSize>()` for a weight's type and pattern.
template <class Function>
decltype(auto) visit_group(Type type, Pattern pattern, Function&& function) {
  if (pattern == Pattern::one_of_two) return function.template operator()<float, 2>();
  return visit_weight_type(type, [&]<class T>() { return function.template operator()<T, 4>(); });
}

}  // namespace spmul
