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

  [[gnu::noinline]] static void multiply(const Panel& panel, const Block& block, Ahead& ahead) {
    for (int token = 0; token < block.tokens; token += 2 * amx::rows) {
      block.tokens - token > amx::rows ? multiply_tokens<true>(panel, block, token, ahead)
                                       : multiply_tokens<false>(panel, block, token, ahead);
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

  /// Registers 0 to 3 hold sums, 4 and 5 hold x, and 6 and 7 the panel.
  template <bool Has32>
  static void multiply_tokens(const Panel& panel, const Block& block, int token, Ahead& ahead) {
    const int turns = ceil_div(block.tokens, 2 * amx::rows) * block.lines, stride = 4 * block.sums_stride;
    const Line* x = block.x + token / amx::rows * block.x_stride;
    const auto sums = [&](int index) {
      return block.sums + (token + index / 2 * amx::rows) * block.sums_stride + index % 2 * lanes;
    };
    amx::load<0>(sums(0), stride);
    amx::load<1>(sums(1), stride);
    if constexpr (Has32) {
      amx::load<2>(sums(2), stride);
      amx::load<3>(sums(3), stride);
    }
    for (int line = 0; line < block.lines; ++line) {
      amx::stream<4>(x + line);
      amx::load<6>(panel[0] + line * line_steps);
      amx::multiply<T, 0, 4, 6>();
      amx::load<7>(panel[1] + line * line_steps);
      amx::multiply<T, 1, 4, 7>();
      if constexpr (Has32) {
        amx::stream<5>(x + block.x_stride + line);
        amx::multiply<T, 2, 5, 6>();
        amx::multiply<T, 3, 5, 7>();
      }
      ahead.fetch_share(turns);
    }
    amx::store<0>(sums(0), stride);
    amx::store<1>(sums(1), stride);
    if constexpr (Has32) {
      amx::store<2>(sums(2), stride);
      amx::store<3>(sums(3), stride);
    }
  }
};

}  // namespace spmul::cpu::avx512::panels
