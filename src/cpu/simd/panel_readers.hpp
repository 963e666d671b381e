// Reads a panel of each format with a row of the weight in each lane.
//
// A panel is 32 rows, and the columns that meet 512 bytes of each token's x. A step is 8 of those bytes, and has 4
// bytes of each row's kept values. The metadata and the levels keep rows r and r + 8 together, so a lane is such a
// pair, and `below` says which of its rows a vector holds. A reader has:
//   Dot                   the dot product for its values
//   for_each_step(visit)  visit(below, step, values, positions), on to a multiple of 16 steps; padding has zero values
//   repeats_a_position()  whether a group gives both of its values one position
//   add_runs(ahead)       the memory that it will read
#pragma once

#include "cpu/simd/dots.hpp"
#include "cpu/simd/level_pairs.hpp"
#include "cpu/simd/lookahead.hpp"

namespace spmul::cpu::avx512::panels {

inline constexpr int step_bytes = 8, line_steps = 8, panel_lines = 8, panel_steps = panel_lines * line_steps;

template <class Dot>
inline constexpr int line_cols = line_steps * step_bytes / sizeof(typename Dot::Staged);

/// As many panels as the first-level cache holds beside the sums.
inline constexpr int most_panels = 2;

/// A panel has a run for each row, and two for each block of metadata.
using Ahead = Lookahead<most_panels*(Window::rows + panel_steps / 4)>;

/// Where a panel lies in the weight.
struct Place {
  std::int64_t batch, row, col;
  int cols;
};

template <class Lane>
Words from_lanes(Lane of_lane) {
  Words vector{};
  for (int lane = 0; lane < lanes; ++lane) vector[lane] = of_lane(lane);
  return vector;
}

constexpr int row_of(int lane, int below) {
  return (lane / Window::pair_distance * 2 + below) * Window::pair_distance + lane % Window::pair_distance;
}

template <class DotProduct>
class ValueReader {
 public:
  using Dot = DotProduct;

  ValueReader(const PackedView& packed, Place at) {
    const TwoFour weight{packed};
    const int groups = ceil_div(at.cols, 4);
    values_ = weight.values(at.batch, at.row) + at.col / 2 * size;
    words_ = weight.words(at.batch) + weight.word_of(at.row, at.col / 4);
    row_bytes_ = weight.row_bytes();
    block_stride_ = weight.block_start(0, 1);
    rows_ = static_cast<int>(std::min<std::int64_t>(Window::rows, weight.rows - at.row));
    bytes_ = groups * 2 * size;
    blocks_ = ceil_div(groups, metadata::block_groups);
  }

  template <class Visit>
  [[gnu::always_inline]] void for_each_step(Visit visit) const {
    for (int below = 0; below < 2; ++below) {
      const std::byte* rows[lanes];
      for (int lane = 0; lane < lanes; ++lane)
        rows[lane] = values_ + std::min(row_of(lane, below), rows_ - 1) * row_bytes_;
      for (int first = 0; 4 * first < bytes_; first += lanes) {
        const __mmask64 inside = _bzhi_u64(~0ULL, std::min(64, bytes_ - 4 * first));
        Words square[lanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < lanes; ++lane)
          square[lane] = words(_mm512_maskz_loadu_epi8(inside, rows[lane] + 4 * first));
        transpose(square);
#pragma GCC unroll 4
        for (int quad = 0; quad < lanes; quad += 4) {
          const Words positions = positions_of(below, first, quad);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i)
            visit(below, first + quad + i, square[quad + i], positions >> 4 * step_groups * i);
        }
      }
    }
  }

  [[nodiscard]] bool repeats_a_position() const {
    Words all_differ = ~Words{};
    for_each_run_of_words([&](const std::uint32_t* run) {
      for (int half = 0; half < 2; ++half) {
        const Words nibbles = load<Words>(run + half * lanes), difference = nibbles ^ nibbles >> 2;
        all_differ &= difference | difference >> 1;
      }
    });
    return _mm512_test_epi32_mask(raw(~all_differ), _mm512_set1_epi8(0x11)) != 0;
  }

  void add_runs(Ahead& ahead) const {
    for (int row = 0; row < rows_; ++row) ahead.add(values_ + row * row_bytes_, bytes_);
    for_each_run_of_words([&](const std::uint32_t* run) { ahead.add(run, 2 * sizeof(Words)); });
  }

 private:
  static constexpr int size = sizeof(typename Dot::Staged), step_groups = step_bytes / 4 / size;
  static constexpr bool is_eight_bit = size == 1;

  /// The panel's rows have two runs of 32 words in a block. The second holds the last row and group.
  static constexpr int second_run =
      metadata::word_of(is_eight_bit, Window::rows - 1, metadata::block_groups - 1) / 32 * 32;

  template <class Visit>
  void for_each_run_of_words(Visit visit) const {
    for (int block = 0; block < blocks_; ++block) {
      visit(words_ + block * block_stride_);
      visit(words_ + block * block_stride_ + second_run);
    }
  }

  /// The positions of four steps. They start `quad` steps after `first`, which is a multiple of 16.
  [[nodiscard, gnu::always_inline]] Words positions_of(int below, int first, int quad) const {
    const int group = quad * step_groups % metadata::block_groups;
    // In int8, 16 steps may reach a block past the last, where their values are zeros.
    const int block = std::min((first + quad) * step_groups / metadata::block_groups, blocks_ - 1);
    const Words word = from_lanes([](int lane) { return metadata::word_of(is_eight_bit, row_of(lane, 0), 0); }) +
                       metadata::word_of(is_eight_bit, row_of(0, below), group);
    const auto from_run = [&](int start) {
      const std::uint32_t* run = words_ + block * block_stride_ + start;
      return _mm512_permutex2var_epi32(_mm512_loadu_si512(run), raw(word), _mm512_loadu_si512(run + lanes));
    };
    if constexpr (is_eight_bit) {
      return words(_mm512_mask_blend_epi32(0xFF00, from_run(0), from_run(second_run)));
    } else {
      return words(from_run(metadata::word_of(false, 0, group) / 32 * 32)) >> 16 * below;
    }
  }

  const std::byte* values_;
  const std::uint32_t* words_;
  std::int64_t row_bytes_, block_stride_;
  int rows_, bytes_, blocks_;
};

/// For a quantized weight whose scales are bf16.
template <int Bits>
class LevelReader {
 public:
  using Dot = Bf16Dot;

  LevelReader(const PackedView& packed, Place at)
      : layout_(Quantized{packed}.layout()),
        first_(Quantized{packed}.superblock_at(at.batch, at.row, at.col)),
        first_pair_(static_cast<int>(at.row % Superblock::rows / 2)),
        superblocks_(ceil_div(at.cols, Superblock::cols)) {}

  template <class Visit>
  [[gnu::always_inline]] void for_each_step(Visit visit) const {
    const Words side_by_side = lane_numbers() * 0x10001 + (lanes << 16);
    for (int index = 0; index < superblocks_; ++index) {
      const std::uint32_t* superblock = first_ + index * layout_.words();
      const Pairs pairs(superblock, first_pair_);
#pragma GCC unroll 1
      for (int quarter = 0; quarter < 4; ++quarter) {
        const Words both = load<Words>(superblock + layout_.scale(0, quarter * Pairs::scale_groups).word + first_pair_);
        const Floats scales[2]{as_floats(both << 16), as_floats(both & 0xFFFF0000)};
        Floats values[2]{};
        Words positions{};
        pairs.for_each_value(
            quarter, [&](int group, int below, int slot, Floats level, Words picks) __attribute__((always_inline)) {
              values[slot] = level == 0 ? Floats{} : level * scales[below];
              if (slot == 0) {
                positions = picks;
                return;
              }
              const Words rounded = round_to_bf16(values[0], values[1]);
              visit(below, index * Superblock::cols / 4 + group,
                    words(_mm512_permutexvar_epi16(raw(side_by_side), raw(rounded))), positions);
            });
      }
    }
  }

  [[nodiscard]] static bool repeats_a_position() { return false; }

  void add_runs(Ahead& ahead) const {
    constexpr int run_words = 4 * lanes;
    for (int index = 0; index < superblocks_; ++index) {
      const auto add = [&](int start, int pair_words) {
        const std::uint32_t* run = first_ + index * layout_.words() + start + first_pair_ * pair_words;
        for (int word = 0; word < lanes * pair_words; word += run_words)
          ahead.add(run + word, 4 * std::min(run_words, lanes * pair_words));
      };
      for (int plane = 0; plane < Bits / 4; ++plane) add(plane * Pairs::plane_words, Pairs::pair_words);
      add(layout_.metadata_start(), 8);
      for (int scale = 0; scale < layout_.scales; ++scale)
        add(layout_.scales_start() + scale * Superblock::rows / 2, 1);
    }
  }

 private:
  using Pairs = LevelPairs<Bits>;

  Superblock layout_;
  const std::uint32_t* first_;
  int first_pair_, superblocks_;
};

}  // namespace spmul::cpu::avx512::panels
