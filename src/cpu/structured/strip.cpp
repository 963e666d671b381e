#include "cpu/structured/strip.hpp"

#include <cstring>

namespace spmul::cpu {
namespace {

/// Four words, which hold a pair of rows in one block.
using Words = std::uint32_t __attribute__((vector_size(16)));

/// Words 0 and 1 hold the first 8 groups, and words 2 and 3 the rest.
template <bool EightBit>
Words pair_in_block(const std::uint32_t* corner, int pair) {
  using Halves = std::uint64_t __attribute__((vector_size(16)));
  const auto two_words = [&](int group) {
    std::uint64_t words = 0;
    std::memcpy(
        &words,
        corner + metadata::word_of(EightBit, pair / Strip::pair_distance * 16 + pair % Strip::pair_distance, group),
        sizeof(words));
    return words;
  };
  return reinterpret_cast<Words>(Halves{two_words(0), two_words(8)});
}

// Two words of a 16- or 32-bit type are 4 groups of a pair each, as wanted; those of an 8-bit type are a row each.
static_assert(metadata::word_of(false, 0, 4) == 1 && metadata::shift_of(false, Strip::pair_distance, 0) == 16);
static_assert(metadata::word_of(true, Strip::pair_distance, 0) == 1 && metadata::shift_of(true, 0, 4) == 16);

Words interleave_rows(Words rows) {
  using Quads = std::uint16_t __attribute__((vector_size(16)));
  const auto quads = reinterpret_cast<Quads>(rows);
  return reinterpret_cast<Words>(__builtin_shufflevector(quads, quads, 0, 2, 1, 3, 4, 6, 5, 7));
}

/// Two 1:2 groups make a 2:4 group whose positions are a and 2 + b. The two words that result stand first.
Words join_one_of_two(Words nibbles) {
  Words bits = nibbles >> 1 & 0x11111111;
  bits = (bits | bits >> 2) & 0x05050505;
  bits = ((bits | bits >> 4) & 0x00FF00FF) | 0x00880088;
  return __builtin_shufflevector(bits, bits, 0, 2, 0, 2) | __builtin_shufflevector(bits, bits, 1, 3, 1, 3) << 8;
}

}  // namespace

Strip::Strip(const PackedView& weight, const Tile& tile, int depth)
    : weight_(weight),
      tile_(tile),
      depth_(depth),
      block_cols_(metadata::block_groups * weight.group_size()),
      row_bytes_(weight.is_quantized() ? std::int64_t{sizeof(unpacked_[0])} : weight.row_bytes()),
      block_stride_(weight.block_start(0, 1)) {}

Strip::Place Strip::place_of(int feature, std::int64_t col) const {
  const std::int64_t row = tile_.first_feature + feature;
  return {weight_.values(tile_.batch, row) + col / 2 * size_of(weight_.type),
          weight_.words(tile_.batch) + weight_.word_of(row, col / weight_.group_size()),
          std::min(rows, tile_.features - feature), ceil_div(cols_from(col), block_cols_)};
}

void Strip::move_to(int feature, std::int64_t col) {
  kept_ = static_cast<int>(std::min<std::int64_t>(depth_ / 2, weight_.kept() - col / 2));
  if (weight_.is_quantized()) return unpack_records(feature, col);
  here_ = place_of(feature, col);
  if (feature + rows < tile_.features) {
    next_ = place_of(feature + rows, col);
  } else {
    next_ = col + depth_ < weight_.cols ? place_of(0, col + depth_) : here_;
  }
  prefetched_blocks_ = 0;
  copy_positions();
}

void Strip::copy_positions() {
  const int block_words = block_cols_ / 2 / word_values;
  const auto copy = [this, block_words, place = here_, stride = block_stride_](auto load) {
    for (std::ptrdiff_t block = 0; block < place.blocks; ++block) {
#pragma GCC unroll 16
      for (int pair = 0; pair < rows / 2; ++pair) {
        const Words words = load(place.words + block * stride, pair);
        std::memcpy(&positions_[pair][block * block_words], &words, sizeof(words));
      }
    }
  };
  if (weight_.pattern == Pattern::one_of_two) {
    copy([](const std::uint32_t* corner, int pair) { return join_one_of_two(pair_in_block<false>(corner, pair)); });
  } else if (weight_.is_eight_bit()) {
    copy([](const std::uint32_t* corner, int pair) { return interleave_rows(pair_in_block<true>(corner, pair)); });
  } else {
    copy([](const std::uint32_t* corner, int pair) { return pair_in_block<false>(corner, pair); });
  }
  // The widest vector of values spans two blocks.
  const int filled = here_.blocks * block_words;
  for (auto& words : positions_) std::fill_n(words + filled, 4, metadata::padding_word);
}

void Strip::unpack_records(int feature, std::int64_t col) {
  constexpr int block_words = col_multiple / 2 / word_values;
  here_ = next_ = {reinterpret_cast<const std::byte*>(unpacked_), nullptr, std::min(rows, tile_.features - feature)};
  const auto unpack = kernels_of(instruction_set()).levels(weight_.type).unpack;
  const RecordLayout layout = weight_.record();
  const std::int64_t weight_row = tile_.first_feature + feature;
  const auto first_row = static_cast<int>(weight_row % RecordLayout::rows);
  const int blocks = ceil_div(cols_from(col), col_multiple);
  for (std::ptrdiff_t block = 0; block < blocks; ++block, col += col_multiple) {
    const std::uint32_t* record = weight_.record_at(tile_.batch, weight_row, col);
    const auto first_group = static_cast<int>(col % RecordLayout::cols / 4);
    unpack(record, layout, first_row, first_group, unpacked_[0] + block * col_multiple / 2, std::ssize(unpacked_[0]));
    // A record's words are the window's already. Those of a block are every other one, pair after pair.
    const std::uint32_t* words = record + layout.nibble(first_row, first_group).word;
    for (auto& pair : positions_) {
      for (int word = 0; word < block_words; ++word, words += 2) pair[block * block_words + word] = *words;
    }
  }
  for (auto& pair : positions_) std::fill_n(&pair[std::ptrdiff_t{blocks} * block_words], 4, metadata::padding_word);
}

void Strip::prefetch_next_positions(int parts) {
  // A strip has two runs of 32 words in a block, and each may touch three cache lines.
  const int second_run = metadata::word_of(weight_.is_eight_bit(), 16, 8) / 32 * 32;
  const int end = std::min(next_.blocks, prefetched_blocks_ + ceil_div(next_.blocks, parts));
  for (; prefetched_blocks_ < end; ++prefetched_blocks_) {
    const std::uint32_t* block = next_.words + prefetched_blocks_ * block_stride_;
    for (const std::uint32_t* run : {block, block + second_run}) {
      for (const int word : {0, 16, 31}) __builtin_prefetch(run + word, 0, 2);
    }
  }
}

}  // namespace spmul::cpu
