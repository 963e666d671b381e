// Between 16-bit values and the levels of a quantized weight, with the arithmetic of
// core/structured/formats/quantized.hpp.
#pragma once

#include "cpu/simd/elements.hpp"

namespace spmul::cpu::SPMUL_TARGET {

template <class T>
struct Levels {
  static std::uint32_t largest_key(const void* values, int count) {
    const auto* bits = static_cast<const std::uint16_t*>(values);
    std::int16_t largest = 0;  // SSE2 has a maximum for signed numbers alone.
    for (int i = 0; i < count; ++i) largest = std::max(largest, static_cast<std::int16_t>(bits[i] & T::magnitude_mask));
    return largest;
  }

  static void from_values(const void* values, float scale, int bits, std::int8_t* levels, int count) {
    const auto highest = static_cast<float>(highest_level(bits));
    for (int i = 0; i < count; i += lanes) {
      const Floats given = load_floats(static_cast<const T*>(values) + i), ratio = given / scale;
      const Floats of_nan = given != 0 ? splat(1) : Floats{};
      // NOLINTNEXTLINE(misc-redundant-expression)
      store_floats(levels + i, ratio == ratio ? at_most(at_least(ratio, -highest), highest) : of_nan);
    }
  }

  static void to_values(const std::int8_t* levels, float scale, void* values, int count) {
    for (int i = 0; i < count; i += lanes) {
      const Floats level = load_floats(levels + i);
      store_floats(static_cast<T*>(values) + i, level == 0 ? Floats{} : level * scale);
    }
  }

  template <int Bits>
  static void unpack_block(const std::uint32_t* superblock, int scales, int first_row, int first_group, T* values,
                           std::ptrdiff_t stride) {
    using Quad [[gnu::vector_size(16)]] = std::uint32_t;
    constexpr Superblock fixed{Bits, 1};
    constexpr int pairs = Window::rows / 2, groups = Window::col_multiple / 4;
    const auto row_of = [](int pair) { return pair + pair / Window::pair_distance * Window::pair_distance; };

    // Four neighbouring groups lie in four threads' words. Side by side, each 16 bits start with the next kept level of
    // a row, and then that of the row 8 below. All are stored first, since a load waits for narrower stores to finish.
    std::uint16_t ordered[pairs][2 * groups];
    for (int pair = 0; pair < pairs; ++pair) {
      const std::uint32_t* words = superblock + fixed.level(first_row + row_of(pair), first_group, 0).word;
#pragma GCC unroll 4
      for (int group = 0; group < groups; group += 4) {
        const auto word = [&](int next) { return words[fixed.level(0, group + next, 0).word]; };
        store(ordered[pair] + 2 * group, Quad{word(0), word(1), word(2), word(3)} >> fixed.level(0, group, 0).shift);
      }
    }
    for (int pair = 0; pair < pairs; ++pair) {
#pragma GCC unroll 2
      for (int group = 0; group < groups; group += 8) {
        const Field field = Superblock{Bits, scales}.scale(first_row + row_of(pair), first_group + group);
#pragma GCC unroll 2
        for (int below = 0; below < 2; ++below) {
          const auto scale =
              widen<float>(bit_cast<T>(static_cast<std::uint16_t>(superblock[field.word] >> 16 * below)));
          T* row = values + (row_of(pair) + below * Window::pair_distance) * stride;
          for (int i = 2 * group; i < 2 * group + 16; i += lanes) {
            const auto on_top = reinterpret_cast<Ints>(load_extended(ordered[pair] + i) << (32 - Bits - below * Bits));
            const Floats level = __builtin_convertvector(on_top >> (32 - Bits), Floats);
            store_floats(row + i, level == 0 ? Floats{} : level * scale);
          }
        }
      }
    }
  }

  static void unpack(const std::uint32_t* superblock, Superblock layout, int first_row, int first_group, void* values,
                     std::ptrdiff_t stride) {
    (layout.bits == 4 ? unpack_block<4> : unpack_block<8>)(superblock, layout.scales, first_row, first_group,
                                                           static_cast<T*>(values), stride);
  }
};

inline LevelKernels level_kernels(Type type) {
  return Quantized{{type}}.visit_elements([]<class T, int>() {
    return LevelKernels{Levels<T>::largest_key, Levels<T>::from_values, Levels<T>::to_values, Levels<T>::unpack};
  });
}

}  // namespace spmul::cpu::SPMUL_TARGET
