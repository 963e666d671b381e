// The plain format on the CPU: packing, expanding, and loading a window for the kernels.
#include "cpu/structured/region.hpp"
#include "cpu/structured/window.hpp"

namespace spmul::cpu {
namespace {

constexpr int most_groups = region_bytes / 4;  // A group takes at least 4 bytes.
constexpr int quad = 4;  // In every type's metadata, the nibbles of this many groups of a row lie together.

/// Calls visit(group, bits) for each quad of `groups` groups of a region's row; `bits` points at its 16 bits.
template <class Visit>
void for_each_quad(const TwoFour& packed, const Region& region, int r, int groups, Visit visit) {
  const std::int64_t row = region.row + r, first = region.col / packed.group_size();
  auto* words = reinterpret_cast<std::byte*>(packed.words(region.batch));
  const std::int64_t block_stride = 4 * packed.block_start(0, 1);
  for (int start = 0; start < metadata::block_groups; start += quad) {
    std::byte* bits = words + 4 * packed.word_of(row, first + start) + packed.shift_of(row, start) / 8;
    for (int group = start; group < groups; group += metadata::block_groups, bits += block_stride) visit(group, bits);
  }
}

std::byte* kept_values(const TwoFour& packed, const Region& region, int r) {
  return packed.values(region.batch, region.row + r) + region.col / 2 * size_of(packed.type);
}

/// Four words hold the metadata of a pair of rows in one block.
using Words = std::uint32_t __attribute__((vector_size(16)));

/// Words 0 and 1 hold the first 8 groups, and words 2 and 3 the rest.
template <bool EightBit>
Words pair_in_block(const std::uint32_t* corner, int pair) {
  using Halves = std::uint64_t __attribute__((vector_size(16)));
  const auto two_words = [&](int group) {
    std::uint64_t words = 0;
    std::memcpy(
        &words,
        corner + metadata::word_of(EightBit, pair / Window::pair_distance * 16 + pair % Window::pair_distance, group),
        sizeof(words));
    return words;
  };
  return reinterpret_cast<Words>(Halves{two_words(0), two_words(8)});
}

// Two words of a 16- or 32-bit type are 4 groups of a pair each, as wanted; those of an 8-bit type are a row each.
static_assert(metadata::word_of(false, 0, 4) == 1 && metadata::shift_of(false, Window::pair_distance, 0) == 16);
static_assert(metadata::word_of(true, Window::pair_distance, 0) == 1 && metadata::shift_of(true, 0, 4) == 16);

Words interleave_rows(Words rows) {
  using Quads = std::uint16_t __attribute__((vector_size(16)));
  const auto quads = reinterpret_cast<Quads>(rows);
  return reinterpret_cast<Words>(__builtin_shufflevector(quads, quads, 0, 2, 1, 3, 4, 6, 5, 7));
}

/// Two 1:2 groups with positions a and b make a 2:4 group with positions a and 2 + b. The masks gather one bit of each
/// nibble, and 0x88 adds the 2. The result is in the first two words.
Words join_one_of_two(Words nibbles) {
  Words bits = nibbles >> 1 & 0x11111111;
  bits = (bits | bits >> 2) & 0x05050505;
  bits = ((bits | bits >> 4) & 0x00FF00FF) | 0x00880088;
  return __builtin_shufflevector(bits, bits, 0, 2, 0, 2) | __builtin_shufflevector(bits, bits, 1, 3, 1, 3) << 8;
}

}  // namespace

void compress(const View& weight, const TwoFour& packed) {
  const GroupKernels kernels = kernels_of(instruction_set()).groups(weight.type, packed.pattern);
  const std::int64_t kept_bytes = packed.kept() * size_of(packed.type);
  for_each_region(weight, packed.row_blocks() * metadata::block_rows, [&](const Region& region) {
    RegionCopy copy;
    if (region.rows > 0) copy.read(weight, region);
    const int groups = region.groups(packed.pattern), padded_groups = round_up(groups, metadata::block_groups);
    for (int r = 0; r < region_rows; ++r) {
      std::uint8_t nibbles[most_groups];
      std::fill_n(nibbles, most_groups, padding_word & 0xF);
      if (r < region.rows) {
        kernels.compress(copy[r], kept_values(packed, region, r), nibbles, groups);
        if (region.col + region.cols == weight.cols) {
          std::byte* values = packed.values(region.batch, region.row + r);
          std::fill(values + kept_bytes, values + packed.row_bytes(), std::byte{0});
        }
      }
      for_each_quad(packed, region, r, padded_groups, [&](int group, std::byte* bits) {
        const std::uint8_t* n = nibbles + group;
        const auto joined = static_cast<std::uint16_t>(n[0] | n[1] << 4 | n[2] << 8 | n[3] << 12);
        std::memcpy(bits, &joined, sizeof(joined));
      });
    }
  });
}

void to_dense(const TwoFour& packed, const View& weight) {
  const GroupKernels kernels = kernels_of(instruction_set()).groups(weight.type, packed.pattern);
  for_each_region(weight, weight.rows, [&](const Region& region) {
    RegionCopy copy;
    const int groups = region.groups(packed.pattern);
    for (int r = 0; r < region.rows; ++r) {
      std::uint8_t nibbles[most_groups];
      for_each_quad(packed, region, r, groups, [&](int group, const std::byte* bits) {
        std::uint16_t joined = 0;
        std::memcpy(&joined, bits, sizeof(joined));
        for (int i = 0; i < quad; ++i) nibbles[group + i] = joined >> (4 * i) & 0xF;
      });
      kernels.expand(kept_values(packed, region, r), nibbles, copy[r], groups);
    }
    copy.write(weight, region);
  });
}

OwnKernels own_kernels([[maybe_unused]] const TwoFour& weight) {
#if SPMUL_X86
  if (dot_kernel(weight.type) != nullptr)
    return {.panels = weight.type == Type::int8 ? &avx512::int8_panels : &avx512::bf16_panels};
#endif
  return {};
}

void Window::load(const TwoFour& weight, int feature, std::int64_t col) {
  const int block_cols = metadata::block_groups * weight.group_size(), block_words = block_cols / 2 / word_values;
  const auto place_of = [&](int first, std::int64_t first_col) {
    const std::int64_t row = tile_.first_feature + first;
    return Place{weight.values(tile_.batch, row) + first_col / 2 * size_of(weight.type),
                 weight.words(tile_.batch) + weight.word_of(row, first_col / weight.group_size()),
                 std::min(rows, tile_.features - first), ceil_div(cols_from(first_col), block_cols)};
  };
  here_ = place_of(feature, col);
  if (feature + rows < tile_.features) {
    next_ = place_of(feature + rows, col);
  } else {
    next_ = col + depth_ < weight.cols ? place_of(0, col + depth_) : here_;
  }
  row_bytes_ = weight.row_bytes();
  block_stride_ = weight.block_start(0, 1);
  // A window has two runs of 32 words in a block. The second holds its last row and group.
  second_run_ = metadata::word_of(weight.is_eight_bit(), rows - 1, metadata::block_groups - 1) / 32 * 32;

  const auto copy = [this, block_words, place = here_, stride = block_stride_](auto read) {
    for (std::ptrdiff_t block = 0; block < place.blocks; ++block) {
#pragma GCC unroll 16
      for (int pair = 0; pair < rows / 2; ++pair) {
        const Words words = read(place.words + block * stride, pair);
        std::memcpy(&positions_[pair][block * block_words], &words, sizeof(words));
      }
    }
  };
  if (weight.pattern == Pattern::one_of_two) {
    copy([](const std::uint32_t* corner, int pair) { return join_one_of_two(pair_in_block<false>(corner, pair)); });
  } else if (weight.is_eight_bit()) {
    copy([](const std::uint32_t* corner, int pair) { return interleave_rows(pair_in_block<true>(corner, pair)); });
  } else {
    copy([](const std::uint32_t* corner, int pair) { return pair_in_block<false>(corner, pair); });
  }
  pad_positions(here_.blocks * block_words);
}

}  // namespace spmul::cpu
