// Sets of columns as bits, which give a row of a sparse product in sorted order without sorting.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "core/general/buffer.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace spmul::cpu {

inline general::Buffer zeros(const general::Context& context, std::int64_t count, std::size_t element_bytes) {
  general::Buffer buffer(context, count, element_bytes);
  std::memset(buffer.data(), 0, buffer.bytes());
  return buffer;
}

/// A view of one bit for each column, and one flag for each word of 64 bits. The flags are bytes, so that setting one
/// is a plain store that waits for no earlier one.
struct ColumnSet {
  static constexpr std::int64_t word_columns = 64;
  static constexpr std::int64_t group_words = 64;  ///< Their flags are tested at once.
  static constexpr std::int64_t group_columns = word_columns * group_words;

  /// Not a character type, whose stores the compiler must assume to change anything.
  enum class Flag : std::uint8_t { clear = 0, set = 0x80 };

  std::uint64_t* words;
  Flag* flags;

  void insert(std::uint32_t word, std::uint64_t bits) const {
    words[word] |= bits;
    flags[word] = Flag::set;
  }

  /// Calls visit(first column, bits) for each word that is not empty, in order, and empties the set. It must have no
  /// columns outside `lowest` to `highest`.
  template <class Visit>
  void drain(std::int64_t lowest, std::int64_t highest, Visit visit) const {
    // The used words are listed first. In a wide row most groups have just a few, which no predictor could
    // learn, so three are always written and the count says how many were real.
    constexpr int batch = 256;
    std::array<std::uint32_t, batch + group_words + 2> listed;
    for (std::int64_t group = lowest / group_columns, last = highest / group_columns; group <= last;) {
      int count = 0;
      for (; group <= last && count < batch; ++group) {
        std::uint64_t used = flags_as_bits(flags + group * group_words);
        std::uint32_t* to = listed.data() + count;
        count += std::popcount(used);
        do {
          // The top bit spares countr_zero its branch for zero.
          for (int i = 0; i < 3; ++i, used &= used - 1)
            *to++ = group * group_words + std::countr_zero(used | 1ULL << 63);
        } while (used != 0);
      }
      for (int i = 0; i < count; ++i) {
        flags[listed[i]] = Flag::clear;
        visit(listed[i] * word_columns, std::exchange(words[listed[i]], 0));
      }
    }
  }

 private:
  static std::uint64_t flags_as_bits(const Flag* group) {
    std::uint64_t bits = 0;
#ifdef __SSE2__
    for (int i = 0; i < group_words; i += 16) {
      bits |= static_cast<std::uint64_t>(_mm_movemask_epi8(*reinterpret_cast<const __m128i*>(group + i))) << i;
    }
#else
    for (int i = 0; i < group_words; i += 8) {
      std::uint64_t eight = 0;
      std::memcpy(&eight, group + i, 8);
      bits |= (eight >> 7) * 0x0102040810204080 >> 56 << i;  // The product gathers each byte's bit in its top byte.
    }
#endif
    return bits;
  }
};

}  // namespace spmul::cpu
