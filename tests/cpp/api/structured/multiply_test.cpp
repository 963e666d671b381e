// Products against their dense definition, on each device, by each kernel and plan.
#include <numeric>

#include "api/structured/trial.hpp"
#include "core/structured/group_rules.hpp"
#include "support/fuzz.hpp"

namespace spmul::test {
namespace {

constexpr std::array every_type{Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2};

/// Often at or beside a multiple of 8 or 64, where tiles and stages end.
std::int64_t draw_size(Random& random, int most) {
  const int unit = random.pick({1, 8, 8, 64});
  return std::max(random.between(0, most / unit) * unit + random.pick({0, 0, 0, 0, -1, 1}), 1);
}

TEST(Multiply, ReferenceAndCpuMatchTheDenseProduct) {
  fuzz(600, [](int seed) {
    Random random(seed);
    const std::int64_t features = draw_size(random, 140), tokens = draw_size(random, 24), k = draw_size(random, 200);
    Trial trial(host, Recipe::draw(random, features, tokens, k), seed);
    ASSERT_TRUE(trial.run_reference());
    ASSERT_TRUE(trial.run());
  });
}

TEST(Multiply, TheJudgeSeesAWrongElementAndAStrayWrite) {
  Trial trial(host, plain(Type::fp32, 5, 3, 8), 1);
  auto* out = static_cast<float*>(const_cast<void*>(trial.out().dense().data));
  for (const int element : {4, 5}) {
    ASSERT_TRUE(trial.run());
    out[element] = 0.5F;
    EXPECT_FALSE(trial.judge());
  }
}

class GpuSweep : public GpuTest, public testing::WithParamInterface<int> {};

TEST_P(GpuSweep, RandomProductsAreRightByEveryKernel) {
  for (int i = 0; i < 40; ++i) {
    const std::uint32_t seed = 1000 * GetParam() + i;
    Random random(seed);
    const std::int64_t features = draw_size(random, 600), tokens = draw_size(random, random.pick({20, 80, 400}));
    const std::int64_t k = draw_size(random, tokens > 100 ? 600 : random.pick({200, 2200}));
    Trial trial(gpu(), Recipe::draw(random, features, tokens, k), seed);
    EXPECT_TRUE(trial.run());
    for (const Kernel kernel : every_kernel) {
      const std::vector<Plan> plans = trial.plans(kernel);
      for (int j = 0; j < 4; ++j)
        EXPECT_TRUE(trial.run(kernel, plans[random.between(0, static_cast<int>(plans.size()) - 1)]));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, GpuSweep, testing::Range(0, 12));

class GpuPlans : public GpuTest, public testing::WithParamInterface<Type> {};

TEST_P(GpuPlans, EveryPlanIsExact) {
  const Type type = GetParam();
  Recipe recipe = plain(type, 456, 264, 2472 / size_of(type));
  for (int variant = 0; variant < 2; ++variant) {
    Trial trial(gpu(), recipe, 7);
    expect_every_plan_right(trial);
    // Then the other orders, fp8's promotion and fp32 in parts.
    recipe.out_layout = Layout::padded_cols;
    recipe.x_layout = size_of(type) == 2 || type == Type::int8 ? Layout::padded_cols : Layout::padded_rows;
    recipe.fast = false;
    recipe.bias = Shape{1, recipe.features};
  }
}

TEST_P(GpuPlans, EachLengthOfThePipelineIsExact) {
  for (int slices = 0; slices <= 19; ++slices) {
    Trial trial(gpu(), plain(GetParam(), 72, 9, slices * 128 / size_of(GetParam())), slices);
    for (const Kernel kernel : every_kernel) EXPECT_TRUE(trial.run(kernel));
  }
}

TEST_P(GpuPlans, AForcedKernelIsTheOneThatRuns) {
  const Trial trial(gpu(), plain(GetParam(), 64, 16, 256), 1);
  const bool is_hopper = gpu_info().compute_capability == 90;
  EXPECT_TRUE(trial.explanation(Kernel::narrow).starts_with(is_hopper ? "narrow" : "mma"));
  EXPECT_TRUE(trial.explanation(Kernel::wide).starts_with(is_hopper ? "wide" : "mma"));
  EXPECT_TRUE(trial.explanation(Kernel::mma).starts_with("mma"));
}

INSTANTIATE_TEST_SUITE_P(Types, GpuPlans, testing::ValuesIn(every_type),
                         [](const auto& test) { return concat(test.param); });

class GpuMultiply : public GpuTest {};

TEST_F(GpuMultiply, EveryPlanIsExactOnQuantizedWeights) {
  for (const auto& [type, bits, group_size] :
       {std::tuple{Type::bf16, 4, 128}, {Type::fp16, 4, 32}, {Type::bf16, 8, 64}, {Type::fp16, 8, 0}}) {
    Recipe recipe = plain(type, 328, 136, 1128);
    recipe.bits = bits;
    recipe.group_size = group_size;
    Trial trial(gpu(), recipe, 7);
    expect_every_plan_right(trial);
  }
}

class GpuEpilogues : public GpuTest, public testing::WithParamInterface<std::tuple<int, int>> {};

// Which warp adds up and writes an element depends on the tile and the split, and how it does on the epilogue.
TEST_P(GpuEpilogues, EveryPlanIsRight) {
  const auto [bits, tokens] = GetParam();
  Recipe recipe = plain(bits == 8 ? Type::int8 : Type::bf16, 200, tokens, 2304);
  recipe.bits = bits == 4 ? 4 : 0;
  recipe.group_size = bits == 4 ? 128 : 0;
  const auto check = [&] {
    Trial trial(gpu(), recipe, 11);
    expect_every_plan_right(trial);
  };
  recipe.activation.kind = Activation::relu;
  check();
  recipe.out_layout = Layout::padded_cols;
  recipe.token_scale = recipe.feature_scale = true;
  recipe.activation.kind = Activation::leaky_relu;
  recipe.activation.slope = 0.5;
  check();
  recipe.beta = 2;
  check();
  recipe.out_type = bits == 8 ? Type::int8 : Type::fp32;
  check();
  recipe.out_layout = Layout::padded_rows;
  recipe.out_type = bits == 8 ? Type::int32 : Type::fp32;
  check();
}

INSTANTIATE_TEST_SUITE_P(WeightBitsAndTokens, GpuEpilogues,
                         testing::Combine(testing::Values(4, 8, 16), testing::Values(20, 136)));

// Few and small enough for compute-sanitizer's racecheck, which takes a tenth of a second a launch.
TEST_F(GpuMultiply, ASampleOfEachKernelIsRight) {
  for (const Type type : {Type::bf16, Type::fp16, Type::int8, Type::fp32}) {
    Recipe recipe = plain(type, 136, type == Type::bf16 ? 72 : 24, 1024 / size_of(type));
    recipe.bits = type == Type::fp16 ? 4 : 0;
    recipe.group_size = type == Type::fp16 ? 128 : 0;
    recipe.beta = type == Type::int8 ? 1 : 0;
    recipe.bias = Shape{1, recipe.features};
    recipe.fast = false;
    Trial trial(gpu(), recipe, 3);
    expect_some_plans_right(trial, 4);

    recipe.gated = recipe.has_workspace = true;
    recipe.beta = 0;
    recipe.bias.reset();
    recipe.x_layout = Layout::unaligned;
    recipe.residual = Recipe::Residual::is_out;
    Trial fused(gpu(), recipe.group({5, 5, recipe.tokens - 2}), 3);
    expect_some_plans_right(fused, 4);
  }
}

TEST_F(GpuMultiply, PersistentBlocksTakeManyTiles) {
  for (const Type out_type : {Type::bf16, Type::fp32}) {
    Recipe recipe = plain(Type::bf16, 264, 136, 136);
    recipe.out_type = out_type;
    recipe.x_batches = 150;
    recipe.bias = Shape{1, recipe.features, recipe.x_batches};
    recipe.token_scale = true;
    Trial trial(gpu(), recipe, 3);
    expect_every_plan_right(trial, std::array{Kernel::wide});
  }
}

TEST_F(GpuMultiply, TheLastTokensMayGetALaunchOfTheirOwn) {
  for (const Layout layout : {Layout::padded_rows, Layout::padded_cols}) {
    Recipe recipe = plain(Type::bf16, 16, gpu_info().multiprocessors * 192 + 8, 2048);
    recipe.x_layout = recipe.out_layout = layout;
    recipe.bias = Shape{recipe.tokens, 1};
    recipe.token_scale = true;
    Trial trial(gpu(), recipe, 4);
    expect_every_plan_right(trial, std::array{Kernel::wide});
  }
}

class EachDevice : public DeviceTest {};

TEST_P(EachDevice, EmptyProductsWork) {
  for (const auto [features, tokens, k] : {std::array{0, 3, 8}, {5, 0, 8}, {5, 3, 0}}) {
    for (const Type type : every_type) {
      Recipe recipe = plain(type, features, tokens, k);
      recipe.bias = Shape{1, features};
      recipe.fast = false;
      EXPECT_TRUE(Trial(GetParam(), recipe, 1).run());
    }
  }
}

/// PyTorch's own 2:4 kernel gives the spare value of a group position 0, whatever the order.
TEST_P(EachDevice, SparePositionsMayBeEqualOrOutOfOrder) {
  Trial trial(GetParam(), plain(Type::fp16, 136, 24, 320), 5);
  Bytes bytes = trial.packed().buffer().read();
  const TwoFour weight{trial.packed().view_of(bytes)};
  for (std::int64_t row = 0; row < weight.rows; ++row) {
    for (std::int64_t group = 0; group < weight.groups(); ++group) {
      Fp16* kept = weight.values<Fp16>(0, row) + 2 * group;
      const std::uint32_t nibble = weight.nibble(0, row, group);
      if (magnitude_key(kept[0]) != 0 && magnitude_key(kept[1]) != 0) continue;
      const int slot = magnitude_key(kept[0]) != 0 ? 0 : 1;
      const Fp16 survivor = kept[slot];
      const int position = magnitude_key(survivor) != 0 ? kept_position(weight.pattern, nibble, slot) : 0;
      kept[position / 2] = survivor;
      kept[1 - position / 2] = Fp16{};
      const std::uint32_t rewritten = position << (position / 2 * 2);
      weight.words(0)[weight.word_of(row, group)] ^= (nibble ^ rewritten) << weight.shift_of(row, group);
    }
  }
  trial.packed().buffer().write(bytes);
  for (const Kernel kernel : every_kernel) EXPECT_TRUE(trial.run(kernel));
}

TEST_P(EachDevice, Int8SumsAreExactBeyondFloats) {
  const std::int64_t k = 4104;
  Matrix weight(GetParam(), Type::int8, {32, k}), x(GetParam(), Type::int8, {3, k}, Layout::padded_rows);
  Matrix bias(GetParam(), Type::int32, {1, 32}), out(GetParam(), Type::int32, {3, 32});
  weight.fill([](auto, auto, auto col) { return col % 4 < 2 ? -128 : 0; });
  x.fill([](auto, auto, auto) { return -128; });
  bias.fill([](auto, auto, auto col) { return 2 * col + 1; });
  const PackedWeight packed = PackedWeight::of(weight);
  for (const Kernel kernel : every_kernel) {
    linear(x.dense(), packed.packed(), out.upload().dense(), {.bias = bias.dense(), .kernel = kernel});
    const Bytes result = out.device_bytes();
    out.for_each([&](auto, auto row, auto col) {
      ASSERT_EQ(out.view_of(result).at<std::int32_t>(0, row, col), k / 2 * 16384 + 2 * col + 1);
    });
  }
}

TEST_P(EachDevice, EveryFiniteFp8NumberAndNanAreReadExactly) {
  for (const Type type : {Type::fp8_e4m3, Type::fp8_e5m2}) {
    std::array<std::uint8_t, 256> codes{};
    std::iota(codes.begin(), codes.end(), 0);
    const View numbers{codes.data(), type, 1, 256, 1, 0, 1, 1};
    Matrix weight(GetParam(), type, {2, 64}), x(GetParam(), type, {256, 64}), out(GetParam(), Type::fp32, {256, 2});
    // Each feature picks one half of a pair.
    weight.fill([](auto, auto row, auto col) { return col == 5 * row ? 1 : 0; });
    const PackedWeight packed = PackedWeight::of(weight);
    for (const int feature : {0, 1}) {
      x.fill([&](auto, auto row, auto col) { return col == 5 * feature ? numbers.load<float>(0, row, 0) : 0; });
      for (const Kernel kernel : every_kernel) {
        linear(x.dense(), packed.packed(), out.upload().dense(), {.kernel = kernel});
        const Bytes bytes = out.device_bytes();
        for (int code = 0; code < 256; ++code) {
          const auto wanted = x.view_of(x.host_bytes()).load<float>(0, code, 5 * feature);  // Filling saturates.
          const auto found = out.view_of(bytes).load<float>(0, code, feature);
          ASSERT_TRUE(std::isnan(wanted) ? std::isnan(found) : found == wanted) << type << ' ' << code << ": " << found;
        }
      }
    }
  }
}

TEST_P(EachDevice, InfinityAndNanSpreadThroughNonzeroWeights) {
  Matrix weight(GetParam(), Type::bf16, {8, 64}), x(GetParam(), Type::bf16, {3, 64}),
      out(GetParam(), Type::bf16, {3, 8});
  weight.fill([](auto, auto, auto col) { return col % 2; });
  x.fill([](auto, auto row, auto col) { return col != 5 ? 1 : std::array{INFINITY, NAN, 1.0F}.at(row); });
  const PackedWeight packed = PackedWeight::of(weight);
  for (const Kernel kernel : every_kernel) {
    for (const auto kind :
         {Activation::identity, Activation::relu, Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
      linear(x.dense(), packed.packed(), out.upload().dense(), {.activation = {kind}, .kernel = kernel});
      const Bytes bytes = out.device_bytes();
      const View result = out.view_of(bytes);
      EXPECT_EQ(result.load<float>(0, 0, 7), INFINITY) << kind;
      EXPECT_TRUE(std::isnan(result.load<float>(0, 1, 7))) << kind;
      EXPECT_EQ(result.load<float>(0, 2, 7), 32) << kind;
    }
  }
}

TEST_P(EachDevice, TuningLeavesTheOutputAloneAndItsPlanSurvivesJson) {
  Recipe recipe = plain(Type::fp16, 200, 40, 520);
  recipe.beta = 1;
  recipe.c_is_out = true;
  Trial trial(GetParam(), recipe, 2);
  const Tuned tuned = trial.tune();
  EXPECT_EQ(trial.out().device_bytes(), trial.out().host_bytes());
  EXPECT_LE(tuned.microseconds.tuned, tuned.microseconds.by_default);
  const Plan plan = plan_from_json(plan_to_json(tuned.plan));
  EXPECT_EQ(plan_to_json(plan), plan_to_json(tuned.plan));
  EXPECT_TRUE(trial.run(Kernel::automatic, plan));
}

TEST_P(EachDevice, APlanOfTheFirstReleaseOpensWholeAndIsSafeToUse) {
  const std::string stored =
      R"({"spmul_release": 100, "card_name_hash": 12345, "multiprocessors": 132, "family": 2, "tile_features": 128, )"
      R"("tile_tokens": 192, "split": 1, "stages": 3, "cluster_features": 2, "cluster_tokens": 1})";
  EXPECT_EQ(plan_to_json(plan_from_json(stored)), stored);
  EXPECT_TRUE(Trial(GetParam(), plain(Type::bf16, 200, 40, 520), 2).run(Kernel::automatic, plan_from_json(stored)));
}

TEST_P(EachDevice, ADamagedPlanStillGivesTheRightResult) {
  Trial trial(GetParam(), plain(Type::bf16, 200, 40, 520), 2);
  const std::vector<Plan> plans = trial.plans(Kernel::automatic);
  Random random(1);
  for (int i = 0; i < 400; ++i) {
    Plan plan = plans[random.between(0, static_cast<int>(plans.size()) - 1)];
    plan.opaque[random.between(0, 9)] =
        random.pick({INT32_MIN, -1, 0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 64, 128, 256, INT32_MAX});
    ASSERT_TRUE(trial.run(Kernel::automatic, plan));
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachDevice, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, EachDevice, testing::Values(gpu()));

}  // namespace
}  // namespace spmul::test
