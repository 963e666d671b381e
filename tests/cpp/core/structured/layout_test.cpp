// The packed layout and the rules of a group, against values worked out without them.
#include <gtest/gtest.h>

#include <bit>
#include <set>

#include "core/structured/formats/two_four.hpp"

namespace spmul {
namespace {

TEST(Types, HaveTheirSizes) {
  const std::vector<int> expected{0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 1, 1, 2, 2, 4, 8, 8, 16, 0};
  for (int type = 0; type < std::ssize(expected); ++type)
    EXPECT_EQ(size_of(static_cast<Type>(type)), expected[type]) << type;
  EXPECT_EQ(size_of(static_cast<Type>(INT32_MIN)), 0);
}

TEST(Layout, TakesTheShareOfTheDenseBytesThatTheHardwareDoes) {
  const auto bytes = [](Type type, Pattern pattern) { return TwoFour{{type, pattern, 4096, 4096}}.bytes() >> 20; };
  EXPECT_EQ(bytes(Type::fp16, Pattern::two_of_four), 18);
  EXPECT_EQ(bytes(Type::int8, Pattern::two_of_four), 10);
  EXPECT_EQ(bytes(Type::fp32, Pattern::two_of_four), 34);
  EXPECT_EQ(bytes(Type::fp32, Pattern::one_of_two), 36);
}

TEST(Layout, GivesEachGroupANibbleOfItsOwn) {
  for (const Type type : {Type::bf16, Type::int8}) {
    const TwoFour layout{{type, Pattern::two_of_four, 256, 192}};
    std::set<std::int64_t> nibbles;
    for (int row = 0; row < layout.rows; ++row) {
      for (int group = 0; group < layout.groups(); ++group)
        nibbles.insert(8 * layout.word_of(row, group) + layout.shift_of(row, group) / 4);
    }
    EXPECT_EQ(std::ssize(nibbles), 256 * 48);
    EXPECT_EQ(*nibbles.rbegin(), 2 * (layout.bytes() - layout.value_bytes()) - 1);
  }
}

/// The PTX manual's assignment of rows and columns to the nibbles of each lane's register.
TEST(Layout, PutsEachLanesMetadataInOneWord) {
  for (const bool eight_bit : {false, true}) {
    for (int first_row = 0; first_row < metadata::block_rows; first_row += 16) {
      for (int i = 0; i < 32 * 8; ++i) {
        const int lane = i / 8, nibble = i % 8, t = lane % 4;
        const auto row_of = [&](int at) { return first_row + lane / 4 + 8 * (eight_bit ? t % 2 : at / 4); };
        const auto group_of = [&](int at) { return eight_bit ? 8 * (t / 2) + at : 4 * t + at % 4; };
        const int row = row_of(nibble), group = group_of(nibble);
        ASSERT_EQ(metadata::word_of(eight_bit, row, group), metadata::word_of(eight_bit, row_of(0), group_of(0)));
        ASSERT_EQ(metadata::shift_of(eight_bit, row, group), 4 * nibble);
      }
    }
  }
}

TEST(Groups, AlwaysGetAnOrderedNibbleThatCoversTheirNonzeros) {
  for (std::uint32_t mask = 0; mask < 16; ++mask) {
    const std::uint32_t nibble = nibble_of<4>(mask), first = nibble & 3, second = nibble >> 2;
    EXPECT_LT(first, second);
    EXPECT_EQ(has_too_many<4>(mask), std::popcount(mask) > 2);
    EXPECT_EQ(std::popcount(mask & (1U << first | 1U << second)), std::min(std::popcount(mask), 2));
  }
}

TEST(Groups, StripKeepsTheLargestWithNanFirstAndTiesToTheLowerIndex) {
  EXPECT_EQ(strip_mask({1.0F, 2.0F, -3.0F, 4.0F}), 0b1100);
  EXPECT_EQ(strip_mask({1.0F, -1.0F, 1.0F, 1.0F}), 0b0011);
  EXPECT_EQ(strip_mask({INFINITY, INFINITY, 0.0F, NAN}), 0b1001);
  EXPECT_EQ(strip_mask<std::int8_t>({127, 127, 0, -128}), 0b1001);
}

TEST(Groups, TileFindsTheHeaviestOfAllMasks) {
  for (int seed = 1; seed <= 10; ++seed) {
    float block[4][4];
    for (int i = 0; i < 16; ++i) block[i / 4][i % 4] = static_cast<float>((i * i + 7) * seed * 37 % 101 - 50);
    const auto weight_if_legal = [&](std::uint32_t mask) {
      float weight = 0;
      for (int i = 0; i < 4; ++i) {
        if (std::popcount(mask & 0xFU << 4 * i) != 2 || std::popcount(mask & 0x1111U << i) != 2) return -1.0F;
      }
      for (int i = 0; i < 16; ++i) weight += (mask >> i & 1) != 0 ? std::fabs(block[i / 4][i % 4]) : 0;
      return weight;
    };
    float best = 0;
    for (std::uint32_t mask = 0; mask < 1 << 16; ++mask) best = std::max(best, weight_if_legal(mask));
    EXPECT_EQ(weight_if_legal(tile_mask(block)), best);
  }
}

}  // namespace
}  // namespace spmul
