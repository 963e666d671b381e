// Loops over groups, written for the compiler to vectorise with a group in each lane. They follow
// core/structured/group_rules.hpp, but keep every value as narrow as an element, so that a vector holds as many groups
// as it can.
#pragma once

#include "cpu/simd/elements.hpp"

namespace spmul::cpu::SPMUL_TARGET {

template <class T, int Size>
struct Groups {
  using Bits = BitsOf<T>;
  static constexpr int kept_count = Size / 2;

  static bool is_nonzero(Bits bits) { return std::is_integral_v<T> ? bits != 0 : static_cast<Bits>(bits << 1) != 0; }

  [[gnu::flatten]] static void prune_strip(void* dense, int count) {
    auto* group = static_cast<Bits*>(dense);
    for (int g = 0; g < count; ++g, group += Size) {
      Bits keys[Size];
      for (int i = 0; i < Size; ++i) keys[i] = static_cast<Bits>(magnitude_key(bit_cast<T>(group[i])));
      for (int i = 0; i < Size; ++i) {
        const auto loses_to = [&](int j) -> Bits { return j < i ? keys[j] >= keys[i] : keys[j] > keys[i]; };
        if constexpr (Size == 2) {
          group[i] = choose(loses_to(i ^ 1), 0, group[i]);
        } else {
          group[i] = choose(any_two(loses_to(i ^ 1), loses_to(i ^ 2), loses_to(i ^ 3)), 0, group[i]);
        }
      }
    }
  }

  static Bits is_bad(const Bits* group) {
    const Bits a = is_nonzero(group[0]), b = is_nonzero(group[1]);
    if constexpr (Size == 2) {
      return a & b;
    } else {
      const Bits c = is_nonzero(group[2]), d = is_nonzero(group[3]);
      return (a & b & (c | d)) | (c & d & (a | b));
    }
  }

  [[gnu::flatten]] static int first_bad(const void* dense, int count) {
    const auto* elements = static_cast<const Bits*>(dense);
    Bits any = 0;
    for (std::ptrdiff_t g = 0; g < count; ++g) any |= is_bad(elements + Size * g);
    if (any == 0) return count;
    int first = 0;
    while (is_bad(elements + Size * first) == 0) ++first;
    return first;
  }

  static void compress(const void* __restrict dense, void* __restrict values, std::uint8_t* __restrict nibbles,
                       int count) {
    const auto* group = static_cast<const Bits*>(dense);
    auto* kept = static_cast<Bits*>(values);
    for (int g = 0; g < count; ++g, group += Size, kept += kept_count) {
      const Bits a = group[0], b = group[1];
      if constexpr (Size == 2) {
        const Bits has_a = is_nonzero(a), has_b = is_nonzero(b), keeps_b = has_b & ~has_a;
        kept[0] = choose(keeps_b, b, a);
        nibbles[g] = static_cast<std::uint8_t>(choose(keeps_b, nibble_of<2>(0b10), nibble_of<2>(0b01)));
      } else {
        // The first two nonzeros, filled up with the lowest other positions.
        const Bits c = group[2], d = group[3];
        const Bits has_a = is_nonzero(a), has_b = is_nonzero(b), has_c = is_nonzero(c), has_d = is_nonzero(d);
        const Bits keeps_c = has_c & ~(has_a & has_b);
        const Bits keeps_d = has_d & ~any_two(has_a, has_b, has_c);
        const Bits starts_at_c = keeps_c & keeps_d, starts_at_b = has_b & (keeps_c | keeps_d);
        kept[0] = choose(starts_at_c, c, choose(starts_at_b, b, a));
        kept[1] = choose(keeps_d, d, choose(keeps_c, c, b));
        nibbles[g] = static_cast<std::uint8_t>(starts_at_b + 2 * starts_at_c + 4 * (1 + (keeps_c | keeps_d) + keeps_d));
      }
    }
  }

  static void expand(const void* __restrict values, const std::uint8_t* __restrict nibbles, void* __restrict dense,
                     int count) {
    const auto* kept = static_cast<const Bits*>(values);
    auto* group = static_cast<Bits*>(dense);
    for (int g = 0; g < count; ++g, group += Size, kept += kept_count) {
      const Bits first = kept[0], second = kept[kept_count - 1], nibble = nibbles[g];
      for (unsigned i = 0; i < Size; ++i) {
        if constexpr (Size == 2) {
          group[i] = choose((nibble >> 1 & 1) == i, first, 0);
        } else {
          const Bits own = choose((nibble & 3) == i, first, 0);
          group[i] = choose(((nibble & 12) == 4 * i) & !is_nonzero(own), second, own);
        }
      }
    }
  }

  /// Flags are never counted by adding: GCC 12 vectorises such a sum with -1 for true.
  static Bits any_two(Bits a, Bits b, Bits c) { return (a & b) | (c & (a | b)); }

  /// A selection that the compiler cannot turn into a branch. `flag` is 0 or 1.
  static Bits choose(Bits flag, Bits yes, Bits no) { return no ^ ((yes ^ no) & static_cast<Bits>(-flag)); }
};

inline constexpr int double_lanes = lanes / 2;
using Doubles = double __attribute__((vector_size(sizeof(Floats))));
using Longs = std::int64_t __attribute__((vector_size(sizeof(Floats))));

/// tile_mask for a block in each lane: the same sums, compared in the same order.
[[gnu::noinline]] inline Longs heaviest_tiles(const Doubles (&magnitudes)[4][4]) {
  Doubles sums[4][6];
  for (int r = 0; r < 4; ++r) {
    int pair = 0;
    for (int first = 0; first < 4; ++first) {
      for (int second = first + 1; second < 4; ++second) sums[r][pair++] = magnitudes[r][first] + magnitudes[r][second];
    }
  }
  Doubles best_sum = Doubles{} - 1;
  Longs best_mask{};
#pragma GCC unroll 90
  for (const auto& [a, b, c, d] : detail::tile_masks.pairs) {
    using detail::pair_mask;
    const Doubles sum = (sums[0][a] + sums[1][b]) + (sums[2][c] + sums[3][d]);
    best_mask = sum > best_sum ? pair_mask(a) | pair_mask(b) << 4 | pair_mask(c) << 8 | pair_mask(d) << 12 : best_mask;
    best_sum = sum > best_sum ? sum : best_sum;
  }
  return best_mask;
}

/// The masks of `lanes` blocks side by side.
template <int Size>
[[gnu::noinline]] void tile_masks(const float (&rows)[Size][Size * lanes], std::uint32_t (&masks)[lanes]) {
  for (int first = 0; first < lanes; first += double_lanes) {
    Doubles total{};
    if constexpr (Size == 4) {
      Doubles magnitudes[4][4];
      for (int r = 0; r < 4; ++r) {
        for (int c = 0; c < 4; ++c) {
          Doubles column;
          for (int i = 0; i < double_lanes; ++i) column[i] = std::fabs(rows[r][4 * (first + i) + c]);
          total += magnitudes[r][c] = column;
        }
      }
      const Longs found = heaviest_tiles(magnitudes);
      for (int i = 0; i < double_lanes; ++i) masks[first + i] = static_cast<std::uint32_t>(found[i]);
    }
    // Infinities and NaNs are rare, and 2 x 2 blocks have only two masks: both go by the rule itself.
    for (int i = 0; i < double_lanes; ++i) {
      if (Size == 4 && total[i] < INFINITY) continue;
      float block[Size][Size];
      for (int r = 0; r < Size; ++r) std::memcpy(block[r], &rows[r][Size * (first + i)], sizeof(block[r]));
      masks[first + i] = tile_mask(block);
    }
  }
}

template <class T, int Size>
void prune_tile(void* dense, int stride, int count) {
  auto* corner = static_cast<BitsOf<T>*>(dense);
  for (int first = 0; first < count; first += lanes, corner += Size * lanes) {
    float rows[Size][Size * lanes];
    for (int r = 0; r < Size; ++r) {
      for (int k = 0; k < Size * lanes; k += lanes) {
        store(rows[r] + k, load_floats(reinterpret_cast<const T*>(corner + r * stride + k)));
      }
    }
    std::uint32_t masks[lanes];
    tile_masks<Size>(rows, masks);
    for (int r = 0; r < Size; ++r) {
      BitsOf<T>* group = corner + r * stride;
      for (int g = 0; g < lanes; ++g, group += Size) {
        for (int i = 0; i < Size; ++i) group[i] = Groups<T, Size>::choose(masks[g] >> (Size * r + i) & 1, group[i], 0);
      }
    }
  }
}

inline GroupKernels group_kernels(Type type, Pattern pattern) {
  return visit_group(type, pattern, []<class T, int Size>() {
    // Telling zeros apart needs only the width, so floats of one width share those loops.
    using ByWidth =
        std::conditional_t<std::is_same_v<T, Fp16>, Bf16, std::conditional_t<std::is_same_v<T, Fp8E5M2>, Fp8E4M3, T>>;
    using Shared = Groups<ByWidth, Size>;
    return GroupKernels{Groups<T, Size>::prune_strip, prune_tile<T, Size>, Shared::first_bad, Shared::compress,
                        Shared::expand};
  });
}

}  // namespace spmul::cpu::SPMUL_TARGET
