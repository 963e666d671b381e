// Which products take the tensor cores, on cards that are only described.
#include "cuda/general/tensor_cores/choice.hpp"

#include <gtest/gtest.h>

namespace spmul::general::device::bitmap {
namespace {

using cuda::Hardware;

Hardware h100() {
  return {{"H100", 90, 132, 232448, 233472, 50 << 20, 80LL << 30, 3.35e6}, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
}

Problem problem_of(std::int64_t rows, std::int64_t cols, double density, std::int64_t tokens) {
  return {{Type::bf16, rows, cols, static_cast<std::int64_t>(density * static_cast<double>(rows * cols))}, tokens};
}

TEST(BitmapChoice, APrunedLayerTakesTheTensorCores) {
  for (const double density : {0.9, 0.5, 0.2}) {
    for (const int tokens : {1, 16, 256, 2048}) {
      const Verdict verdict = judge(problem_of(14336, 4096, density, tokens), h100());
      EXPECT_EQ(verdict.reason, Verdict::faster) << density << ' ' << tokens;
      EXPECT_TRUE(describe(verdict, false).starts_with("bitmap"));
    }
  }
}

TEST(BitmapChoice, OnlyAVerySparseMatrixHasABitForEachPair) {
  EXPECT_EQ(unit_for(problem_of(4096, 4096, 0.1, 1).a), Unit::pair);
  EXPECT_EQ(unit_for(problem_of(4096, 4096, 0.3, 1).a), Unit::element);
}

TEST(BitmapChoice, OtherMatricesAndCardsGetNoForm) {
  Hardware ampere = h100();
  ampere.compute_capability = 80;
  const std::array verdicts{std::pair(judge(problem_of(4096, 4096, 0.5, 64), ampere), Verdict::other_card),
                            std::pair(judge(problem_of(4096, 4096, 0.03, 64), h100()), Verdict::too_sparse),
                            std::pair(judge(problem_of(8, 8, 1, 64), h100()), Verdict::too_sparse),
                            std::pair(judge(problem_of(4096, 0, 1, 64), h100()), Verdict::too_sparse),
                            std::pair(judge(problem_of(16, 32, 1, 64), h100()), Verdict::too_small)};
  for (const auto& [verdict, reason] : verdicts) {
    EXPECT_EQ(verdict.reason, reason);
    EXPECT_FALSE(verdict.deserves_form());
    EXPECT_TRUE(describe(verdict, false).starts_with("csr"));
  }
}

TEST(BitmapChoice, AFormIsDeservedWhateverTheTokens) {
  const Verdict verdict = judge(problem_of(4096, 4096, 0.045, 1), h100());
  EXPECT_EQ(verdict.reason, Verdict::slower);
  EXPECT_TRUE(verdict.deserves_form());
}

TEST(BitmapChoice, ValuesThatChangeArePackedOnlyWhereOneProductRepaysIt) {
  Problem problem = problem_of(14336, 4096, 0.3, 1);
  problem.must_pack = true;
  EXPECT_EQ(judge(problem, h100()).reason, Verdict::slower);
  problem.tokens = 256;
  EXPECT_EQ(judge(problem, h100()).reason, Verdict::faster);
}

TEST(BitmapChoice, EveryChoiceCanRun) {
  Hardware slice = h100();
  slice.multiprocessors = 14;
  slice.resident_clusters = {0, 14, 7, 4, 2, 2, 2, 2, 0};
  for (const Hardware& hardware : {h100(), slice}) {
    for (const std::int64_t cols : {1, 64, 130, 4096, 100'000}) {
      for (const std::int64_t tokens : {1, 17, 64, 129, 5000}) {
        const Problem problem = problem_of(200, cols, 0.5, tokens);
        const Config config = fastest_config(problem, hardware);
        EXPECT_GE(hardware.blocks_that_fit(config.shared_bytes(full_tile_bytes)), resident_blocks(config.tokens));
        EXPECT_LE(config.shared_bytes(full_tile_bytes), hardware.shared_bytes_per_block);
        EXPECT_LE(config.split, count_slices(problem.a));
        EXPECT_GT(hardware.resident_clusters.at(config.split), 0);
      }
    }
  }
}

}  // namespace
}  // namespace spmul::general::device::bitmap
