// The choice of a kernel and the order of its tiles, on cards that are only described.
#include "cuda/structured/dispatch/choice.hpp"

#include <set>

#include "cuda/structured/scheduler/grouped.hpp"
#include "support/matrix.hpp"

namespace spmul::cuda {
namespace {

Hardware h100() {
  return {{"H100", 90, 132, 232448, 233472, 50 << 20, 80LL << 30, 3.35e6}, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
}
Hardware hopper_slice() {
  return {{"H100 slice", 90, 14, 232448, 233472, 6 << 20, 10LL << 30, 0.4e6}, {0, 14, 7, 4, 2, 2, 2, 2, 0}};
}
Hardware a100() { return {{"A100", 80, 108, 166912, 167936, 40 << 20, 40LL << 30, 1.55e6}}; }
Hardware rtx_3060() { return {{"RTX 3060", 86, 28, 101376, 102400, 3 << 20, 12LL << 30, 0.36e6}}; }
Hardware rtx_5090() {
  return {{"RTX 5090", 120, 170, 101376, 102400, 96 << 20, 32LL << 30, 1.79e6}, {0, 170, 85, 54, 42, 32, 22, 22, 20}};
}

/// Its operands are row-major, and have no memory.
Product product_of(Type type, std::int64_t features, std::int64_t k, std::int64_t tokens, std::int64_t batches = 1) {
  return {{type, Pattern::two_of_four, features, k},
          {nullptr, type, 1, tokens, k, 0, k, 1},
          {nullptr, size_of(type) == 1 ? Type::bf16 : type, batches, tokens, features, 0, features, 1}};
}

Config choose(const Product& product, const Hardware& hardware, Kernel asked = Kernel::automatic) {
  return rank_choices(Problem::of(product, hardware, asked)).front().config;
}

std::string reason(const Product& product, const Hardware& hardware) {
  const Choice choice = rank_choices(Problem::of(product, hardware, Kernel::wide)).front();
  EXPECT_EQ(choice.config.family, Family::mma);
  return reason_for(choice);
}

TEST(Choice, FollowsTheTokenCountOnHopper) {
  const Config few = choose(product_of(Type::bf16, 4096, 4096, 1), h100());
  EXPECT_EQ(few.family, Family::narrow);
  EXPECT_GT(few.split, 1) << "64 tiles cannot fill the card";
  EXPECT_EQ(choose(product_of(Type::bf16, 4096, 4096, 8192), h100()).family, Family::wide);
}

TEST(Choice, GivesANearlyEmptyLastWaveSmallTiles) {
  const Hardware card = h100();
  const Config large{Family::wide, 256, 192, 1, 2};
  const auto tail = [&](std::int64_t tokens) {
    const Problem problem = Problem::of(product_of(Type::bf16, 16, 2048, tokens), card, Kernel::automatic);
    return choice_of(large, problem).value_or(Choice{.tail_tokens = -1}).tail_tokens;
  };
  EXPECT_EQ(tail(132 * 192 + 8), 8);
  EXPECT_EQ(tail(132 * 192), 0);
  EXPECT_EQ(tail(2 * 132 * 192 - 8), 0);
}

TEST(Choice, HasLargeTilesForAGateOfAnyWidth) {
  for (const std::int64_t width : {14336, 2880, 3696, 4099}) {
    Product product = product_of(Type::bf16, width, 4096, 4096);
    product.epilogue.up_rows = width;
    product.weight.rows *= 2;
    EXPECT_TRUE(describe(choose(product, h100())).starts_with("wide")) << width;
  }
}

TEST(Choice, FallsBackToMmaAndSaysWhy) {
  EXPECT_NE(reason(product_of(Type::fp16, 512, 512, 64), a100()).find("9.0"), std::string::npos);
  EXPECT_NE(reason(product_of(Type::fp16, 512, 512, 64), rtx_5090()).find("9.0"), std::string::npos);
  EXPECT_NE(reason(product_of(Type::fp16, 512, 511, 64), h100()).find("aligned"), std::string::npos);
}

TEST(Choice, DoesNotOfferAQuantizedWeightAColumnMajorInput) {
  Product product = product_of(Type::fp16, 512, 512, 64);
  product.x = View{nullptr, Type::fp16, 1, 512, 64, 0, 64, 1}.transposed();
  EXPECT_NE(choose(product, h100()).family, Family::mma);
  product.weight.bits = 4;
  product.weight.scale_cols = 128;
  EXPECT_NE(reason(product, h100()).find("need x row-major"), std::string::npos);
}

TEST(Choice, KeepsFp32FromTf32UnlessAllowed) {
  Product product = product_of(Type::fp32, 512, 512, 64);
  product.fast = true;
  EXPECT_EQ(choose(product, h100(), Kernel::wide).family, Family::fp32);
  product.weight.pattern = Pattern::one_of_two;
  EXPECT_TRUE(describe(choose(product, h100(), Kernel::wide)).starts_with("wide"));
  product.fast = false;
  EXPECT_EQ(choose(product, h100()).family, Family::fp32);
}

TEST(Choice, OffersEveryCardOnlyWhatItCanHold) {
  test::Random random(1);
  const auto size = [&] { return random.between(1, 1 << random.between(0, 17)); };
  for (int i = 0; i < 1500; ++i) {
    const Hardware card = random.pick({h100, h100, hopper_slice, a100, rtx_3060, rtx_5090})();
    const std::array sizes{size(), 8 * (size() - 1), size()};
    Product product =
        product_of(random.pick({Type::bf16, Type::int8, Type::fp8_e4m3, Type::fp32}), sizes[0], sizes[1], sizes[2]);
    if (product.weight.type == Type::bf16 && random.one_in(2)) {
      product.weight.bits = random.pick({4, 8});
      product.weight.scale_cols = random.pick({32, 128});
    }
    if (random.one_in(3)) {
      product.epilogue.up_rows = product.features();
      product.weight.rows *= 2;
    }
    std::int32_t never_read = 0;
    if (random.one_in(3)) {
      product.weight.batches = product.out.batches = random.pick({1, 8, 512});
      product.ends = {&never_read, Type::int32, 1, 1, product.batches()};
    }
    const std::vector<Choice> ranked = rank_choices(Problem::of(product, card, static_cast<Kernel>(i % 4)));
    ASSERT_FALSE(ranked.empty());
    for (const Choice& choice : ranked) {
      const Config& config = choice.config;
      ASSERT_TRUE(std::isfinite(choice.microseconds) && choice.microseconds > 0) << describe(config);
      ASSERT_TRUE(config.cluster_size() == 1 || card.resident_clusters.at(config.cluster_size()) > 0);
      ASSERT_LE(choice.shared_bytes, card.shared_bytes_per_block) << describe(config);
    }
  }
}

TEST(Schedule, VisitsEachTileOnce) {
  test::Random random(2);
  for (int i = 0; i < 200; ++i) {
    const std::array sizes{random.between(1, 30000), random.between(1, 3000), random.between(1, 3)};
    const Product product = product_of(Type::bf16, sizes[0], 64, sizes[1], sizes[2]);
    const Config config{Family::wide,           random.pick({128, 384}), random.pick({96, 256}), 1, 4,
                        random.pick({1, 2, 4}), random.pick({1, 2})};
    const int features = config.tile_features * config.cluster_features,
              tokens = config.tile_tokens * config.cluster_tokens;
    const BatchedSchedule schedule(product, config, random.between(1, 200), i % 4 == 0);
    std::set<std::array<int, 3>> seen;
    for (int step = 0; step < schedule.steps(); ++step) {
      const Origin at = schedule.origin(step);
      ASSERT_TRUE(at.batch < sizes[2] && at.feature < sizes[0] && at.token < sizes[1]);
      ASSERT_TRUE(at.feature % features == 0 && at.token % tokens == 0);
      ASSERT_TRUE(seen.insert({at.batch, at.feature, at.token}).second);
    }
    ASSERT_EQ(schedule.steps(), sizes[2] * ceil_div(sizes[0], features) * ceil_div(sizes[1], tokens));
  }
}

TEST(Schedule, VisitsEachTileOfEachGroupOnce) {
  test::Random random(3);
  for (int i = 0; i < 200; ++i) {
    std::vector<std::int32_t> ends(random.pick({1, 3, 40}));
    std::int32_t tokens = 0;
    for (std::int32_t& end : ends) end = tokens += random.pick({0, 0, 1, 96, 97, random.between(0, 3000)});
    const int features = random.between(1, 1000);
    Product product =
        product_of(Type::bf16, features, random.pick({64, 4096}), tokens + random.between(1, 2), std::ssize(ends));
    product.ends = {ends.data(), Type::int32, 1, 1, std::ssize(ends), 0, 0, 1};
    const GroupedSchedule schedule(product, {Family::wide, 128, 96}, hopper_slice());
    std::set<std::array<int, 4>> wanted;
    for (int group = 0; group < std::ssize(ends); ++group) {
      for (int token = group == 0 ? 0 : ends[group - 1]; token < ends[group]; token += 96) {
        for (int feature = 0; feature < features; feature += 128) wanted.insert({group, feature, token, ends[group]});
      }
    }
    const auto steps = static_cast<int>(wanted.size());
    ASSERT_LE(steps, schedule.most_steps());
    GroupedSchedule::Cursor cursor;
    for (int step = 0; step < steps; ++step) {
      const Origin at = schedule.origin(product, cursor, step);
      ASSERT_EQ(wanted.erase({at.batch, at.feature, at.token, at.token_end}), 1U);
    }
  }
}

TEST(Schedule, RefusesMoreTilesThanAGridHolds) {
  EXPECT_THROW(BatchedSchedule(product_of(Type::bf16, 1 << 20, 8, 1 << 20, 1 << 10), {Family::mma, 128, 128}, 132),
               Error);
}

TEST(Schedule, DividesExactlyUpToTheLargestStep) {
  for (const std::uint32_t by : {1U, 2U, 3U, 7U, 641U, 65535U, 65537U, (1U << 30) + 1, (1U << 31) - 1}) {
    for (const std::uint32_t number : {0U, by - 1, by, INT32_MAX / by * by - 1, INT32_MAX / by * by, 0x7FFFFFFFU}) {
      std::uint32_t remainder = number;
      EXPECT_EQ(Divisor(by).divide(remainder), number / by);
      EXPECT_EQ(remainder, number % by);
    }
  }
}

}  // namespace
}  // namespace spmul::cuda
