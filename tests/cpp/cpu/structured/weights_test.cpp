#include "core/error.hpp"
#include "cpu/each_set.hpp"
#include "cpu/structured/backend.hpp"
#include "cpu/structured/operands.hpp"
#include "cpu/threads.hpp"
#include "reference/structured/backend.hpp"

namespace spmul::test {
namespace {

class CpuWeights : public EachSet {
 protected:
  /// Ragged in both axes, past a block in each, batched, and empty.
  static void for_each_weight(void (*check)(const FencedMatrix& weight, Pattern pattern, Order order)) {
    for (const auto& [type, pattern] : all_formats) {
      for (const Order order : all_orders) {
        for (const Extent shape : {Extent{1, 1}, {0, 8}, {8, 0}, {7, 1101}, {133, 70, 2}}) {
          SCOPED_TRACE(concat(type, " ", pattern, ", ", shape.rows, " x ", shape.cols, ", order ", int(order)));
          check(FencedMatrix(type, shape, order).fill_awkward(), pattern, order);
        }
      }
    }
  }

  static FencedMatrix like(const View& weight, Order order) {
    return {weight.type, {weight.rows, weight.cols, weight.batches}, order};
  }

 private:
  const Threads threads_{2};
};

TEST_P(CpuWeights, PrunesAsTheReferenceDoes) {
  for_each_weight([](const FencedMatrix& weight, Pattern pattern, Order order) {
    const FencedMatrix expected = like(weight, order);
    for (const PruneMethod method : {PruneMethod::strip, PruneMethod::tile}) {
      const FencedMatrix pruned = like(weight, order);
      reference::prune(weight, expected, pattern, method);
      cpu::prune(weight, pruned, pattern, method);
      EXPECT_TRUE(pruned.memory == expected.memory) << first_difference(pruned, expected);
    }
    cpu::prune(weight, weight, pattern, PruneMethod::tile);
    EXPECT_TRUE(weight.memory == expected.memory) << "in place: " << first_difference(weight, expected);
  });
}

TEST_P(CpuWeights, CompressesEvenBadGroupsAsTheReferenceDoes) {
  for_each_weight([](const FencedMatrix& weight, Pattern pattern, Order) {
    const FencedWeight packed(weight, pattern), expected(weight, pattern);
    reference::compress(weight, expected);
    cpu::compress(weight, packed);
    EXPECT_TRUE(packed.memory == expected.memory);
  });
}

TEST_P(CpuWeights, ExpandsAnyPositionsAsTheReferenceDoes) {
  for_each_weight([](const FencedMatrix& weight, Pattern pattern, Order order) {
    const FencedWeight packed = pack(weight, pattern);
    std::uint32_t* words = packed.words(0);
    for (std::uint32_t i = 0; i < (packed.bytes() - packed.value_bytes()) / 4; i += 2) words[i] = i * 0x9E3779B9;
    const FencedMatrix dense = like(weight, order), expected = like(weight, order);
    reference::to_dense(packed, expected);
    cpu::to_dense(packed, dense);
    EXPECT_TRUE(dense.memory == expected.memory) << first_difference(dense, expected);
  });
}

TEST_P(CpuWeights, FindsTheFirstBadGroup) {
  for_each_weight([](const FencedMatrix& weight, Pattern pattern, Order) {
    EXPECT_EQ(cpu::first_bad_group(weight, pattern), reference::first_bad_group(weight, pattern));
    reference::prune(weight, weight, pattern, PruneMethod::strip);
    EXPECT_EQ(cpu::first_bad_group(weight, pattern), no_bad_group);
    if (weight.cols < 8 || weight.rows < 2) return;
    // The later row's group lies in an earlier block.
    const std::int64_t batch = weight.batches - 1, last_group = weight.cols / 4 * 4 - 4;
    for (const auto& [row, col] : {std::pair{weight.rows - 1, std::int64_t{0}}, {weight.rows - 2, last_group}}) {
      for (int i = 0; i < 3; ++i) store_real(weight.data, weight.type, weight.offset(batch, row, col + i), 1.0);
      EXPECT_EQ(cpu::first_bad_group(weight, pattern), (batch * weight.rows + row) * weight.cols + col);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, CpuWeights, EachSet::all(), EachSet::name);

}  // namespace
}  // namespace spmul::test
