// The arithmetic of 4- and 8-bit weights. Every back end uses it, so all give the same bits. T is Fp16 or Bf16.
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

/// Reads and writes one group of a record. Writing needs its fields to be 0 beforehand.
struct RecordGroup {
  std::uint32_t* record;
  RecordLayout layout;
  int row, group;

  /// The group that holds an element of a weight.
  SPMUL_HOST_DEVICE static RecordGroup at(const PackedView& packed, std::int64_t batch, std::int64_t weight_row,
                                          std::int64_t col) {
    return {packed.record_at(batch, weight_row, col), packed.record(),
            static_cast<int>(weight_row % RecordLayout::rows), static_cast<int>(col % RecordLayout::cols / 4)};
  }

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
  [[nodiscard]] SPMUL_HOST_DEVICE std::uint32_t from(Field field) const { return record[field.word] >> field.shift; }

  SPMUL_HOST_DEVICE void add(Field field, std::uint32_t value) const {
#ifdef __CUDA_ARCH__
    atomicOr(record + field.word, value << field.shift);
#else
    record[field.word] |= value << field.shift;
#endif
  }
};

/// Calls `function.template operator()<T>()` with the C++ type of a quantized weight's scales.
template <class Function>
decltype(auto) visit_scale_type(Type type, Function&& function) {
  return type == Type::fp16 ? function.template operator()<Fp16>() : function.template operator()<Bf16>();
}

}  // namespace spmul
