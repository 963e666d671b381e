// The two ways to multiply a panel. A method turns each step of 16 rows into two vectors, and multiplies those:
//   prepare(values, positions, step)
//   multiply(panel, block, ahead)
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/panel_readers.hpp"

namespace spmul::cpu::avx512::panels {

using Step = Words[2];
using Panel = Step[2][panel_steps];  ///< By `below`, and then by step.

/// 64 bytes of x from each of 16 tokens.
using Line = Words[amx::rows];

/// What a panel is multiplied by, and added to.
struct Block {
  const Line* x;
  int lines, tokens;
  int x_stride;  ///< In lines, from 16 tokens to the next 16.
  std::uint32_t* sums;
  int sums_stride;
};

/// Puts the sums of a panel's pairs of rows in the order of the rows.
inline void store_in_order(Words above, Words below, std::uint32_t* sums) {
  store(sums, _mm512_shuffle_i32x4(raw(above), raw(below), 0x44));
  store(sums + lanes, _mm512_shuffle_i32x4(raw(above), raw(below), 0xEE));
}

/// For AVX-512. A step is the kept values and the shuffle that picks their x, which takes half of dense's dot products.
template <class Dot>
struct Picked {
  static constexpr int register_tokens = 8;  // 16 sums keep two units busy, at six cycles for each dot product.

  static void prepare(Words values, Words positions, Step& step) {
    step[0] = values;
    step[1] = Dot::pick_from_8_bytes(positions);
  }

  [[gnu::noinline]] static void multiply(const Panel& panel, const Block& block, Ahead& ahead) {
    using Sum = typename Dot::Sum;
    const int turns = ceil_div(block.tokens, register_tokens) * block.lines;
    for (int token = 0; token < block.tokens; token += register_tokens) {
      Sum sums[register_tokens][2]{};
      for (int line = 0; line < block.lines; ++line) {
        ahead.fetch_share(turns);
        const Words* x = block.x[token / amx::rows * block.x_stride + line] + token % amx::rows;
#pragma GCC unroll 1
        for (std::ptrdiff_t i = 0; i < line_steps; ++i) {
          prefetch<Cache::first>(x + i, sizeof(Line));
#pragma GCC unroll 8
          for (int t = 0; t < register_tokens; ++t) {
            const Words columns = words(
                _mm512_set1_epi64(load<std::int64_t>(reinterpret_cast<const std::byte*>(x + t) + step_bytes * i)));
#pragma GCC unroll 2
            for (int below = 0; below < 2; ++below) {
              const Step& step = panel[below][line * line_steps + i];
              sums[t][below] = Dot::dot(sums[t][below], shuffle_bytes(columns, step[1]), step[0]);
            }
          }
        }
      }
#pragma GCC unroll 16
      for (int i = 0; i < 2 * register_tokens; ++i) {
        std::uint32_t* totals = block.sums + (token + i / 2) * block.sums_stride + i % 2 * lanes;
        store(totals, load<Sum>(totals) + sums[i / 2][i % 2]);
      }
    }
  }
};

/// Up to 32 tokens of x, in two groups of 16, and their sums.
struct TokenGroups {
  const std::byte *first, *second;  ///< The second is null if there is only one.
  std::int64_t row_bytes, line_bytes;
  std::uint32_t* sums;
  std::int64_t sums_stride;
};

/// Registers 0 to 3 hold sums, 4 and 5 hold x, and 6 and 7 the panels, which follow one another along k. The arguments
/// are copies because a load from memory would wait for AMX's stores.
template <class T>
void multiply_in_amx(const Panel* panels, int lines, const TokenGroups groups, Ahead& ahead, int turns) {
  const auto [first, second, row_bytes, line_bytes, sums, sums_stride] = groups;
  std::uint32_t* const later_sums = sums + amx::rows * sums_stride;
  amx::load<0>(sums, 4 * sums_stride);
  amx::load<1>(sums + lanes, 4 * sums_stride);
  if (second != nullptr) {
    amx::load<2>(later_sums, 4 * sums_stride);
    amx::load<3>(later_sums + lanes, 4 * sums_stride);
  }
  for (int line = 0; line < lines; ++line) {
    const Panel& panel = panels[line / panel_lines];
    amx::stream<4>(first + line * line_bytes, row_bytes);
    amx::load<6>(panel[0] + line % panel_lines * line_steps);
    amx::multiply<T, 0, 4, 6>();
    amx::load<7>(panel[1] + line % panel_lines * line_steps);
    amx::multiply<T, 1, 4, 7>();
    if (second != nullptr) {
      amx::stream<5>(second + line * line_bytes, row_bytes);
      amx::multiply<T, 2, 5, 6>();
      amx::multiply<T, 3, 5, 7>();
    }
    ahead.fetch_share(turns);
  }
  amx::store<0>(sums, 4 * sums_stride);
  amx::store<1>(sums + lanes, 4 * sums_stride);
  if (second != nullptr) {
    amx::store<2>(later_sums, 4 * sums_stride);
    amx::store<3>(later_sums + lanes, 4 * sums_stride);
  }
}

/// For AMX, which has no sparse form. A step is its dense columns, zeros and all: two rows of the instruction's B.
template <class Dot>
struct Expanded {
  static void prepare(Words values, Words positions, Step& step) {
    static constexpr auto tables = spreading_tables();
    const Words own_word = lane_numbers() % 4 * 0x04040404;
    for (int half = 0; half < 2; ++half) {
      const Words nibbles = size == 1 ? positions >> 4 * half : positions;
      step[half] = shuffle_bytes(values, look_up(nibbles, load<Words>(tables[half].data())) | own_word);
    }
  }

  [[gnu::noinline]] static void multiply(const Panel& panel, const Block block, Ahead& ahead) {
    const auto group = [&](int token) {
      const bool exists = token < block.tokens;
      return exists ? reinterpret_cast<const std::byte*>(block.x + token / amx::rows * block.x_stride) : nullptr;
    };
    for (int token = 0; token < block.tokens; token += 2 * amx::rows) {
      multiply_in_amx<T>(&panel, block.lines,
                         {group(token), group(token + amx::rows), amx::row_bytes, sizeof(Line),
                          block.sums + token * block.sums_stride, block.sums_stride},
                         ahead, ceil_div(block.tokens, 2 * amx::rows) * block.lines);
    }
  }

 private:
  using T = typename Dot::Staged;
  static constexpr int size = sizeof(T);

  /// For each half of a step and each nibble, which byte of the kept values each dense byte is. 0x80 gives a zero.
  static constexpr auto spreading_tables() {
    std::array<std::array<std::uint8_t, sizeof(Words)>, 2> tables{};
    for (int byte = 0; byte < step_bytes; ++byte) {
      const int group = byte / size / 4, position = byte / size % 4;
      for (int nibble = 0; nibble < 16; ++nibble) {
        const int slot = position == nibble % 4 ? 0 : 1;
        const bool is_kept = slot == 0 || position == nibble / 4;
        tables[byte / 4][4 * nibble + byte % 4] = is_kept ? (2 * group + slot) * size + byte % size : 0x80;
      }
    }
    return tables;
  }
};

}  // namespace spmul::cpu::avx512::panels
