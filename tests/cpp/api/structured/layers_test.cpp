// Products as models run them: gated, with a residual, grouped, unaligned and in fp32.
#include <cfloat>

#include "api/structured/trial.hpp"

namespace spmul::test {
namespace {

using enum Recipe::Residual;

/// One of each way to hold a weight. The 8-bit levels have the most scales.
std::vector<Recipe> each_format(std::int64_t features, std::int64_t tokens, std::int64_t k) {
  std::vector<Recipe> recipes;
  for (const auto& [type, bits] : {std::pair{Type::bf16, 0},
                                   {Type::int8, 0},
                                   {Type::fp8_e4m3, 0},
                                   {Type::fp32, 0},
                                   {Type::bf16, 4},
                                   {Type::fp16, 8}}) {
    Recipe& recipe = recipes.emplace_back(plain(type, features, tokens, k));
    recipe.pattern = Pattern::two_of_four;
    recipe.fast = false;
    recipe.bits = bits;
    recipe.group_size = bits == 4 ? 128 : 4 * bits;
  }
  return recipes;
}

class Layers : public DeviceTest {
 protected:
  /// Every plan is right, and gives the same bits twice.
  static void check(const Recipe& recipe, std::span<const Kernel> kernels = every_kernel) {
    Trial trial(GetParam(), recipe, 5);
    expect_every_plan_right(trial, GetParam().kind == SPMUL_CPU ? kernels.first(1) : kernels);
    ASSERT_TRUE(trial.run());
    const Bytes first = trial.out().device_bytes();
    ASSERT_TRUE(trial.run());
    EXPECT_TRUE(trial.out().device_bytes() == first) << concat(recipe);
  }
};

// The rows of `up` may start at a block of metadata, at half of one, at a fragment, at half a fragment, or anywhere.
TEST_P(Layers, AGatedWeightMayHaveAnyWidth) {
  for (const int width : {256, 192, 144, 136, 75, 1}) {
    for (Recipe recipe : each_format(width, width > 140 ? 104 : 13, 528)) {
      recipe.gated = recipe.feature_scale = true;
      recipe.exact = false;
      recipe.bias = Shape{1, recipe.rows()};
      recipe.activation.kind = Activation::silu;
      recipe.residual = width % 3 == 0 ? like_out : none;
      check(recipe);
    }
  }
}

TEST_P(Layers, AResidualMayHaveAnyTypeOfResultAndEitherOrder) {
  for (const Type out_type : {Type::bf16, Type::fp16, Type::fp32, Type::int8, Type::int32}) {
    for (const Layout layout : {Layout::padded_rows, Layout::padded_cols}) {
      Recipe recipe = plain(Type::int8, 272, 208, 144);
      recipe.out_type = out_type;
      recipe.out_layout = layout;
      recipe.activation.kind = Activation::relu;
      recipe.residual = layout == Layout::padded_rows ? is_out : like_out;
      check(recipe);
    }
  }
}

TEST_P(Layers, AResidualMayBeAFactor) {
  for (Recipe recipe : each_format(136, 104, 144)) {
    recipe.residual = like_out;
    recipe.residual_is_factor = true;
    check(recipe);
  }
}

TEST_P(Layers, GroupsMayBeEmptyOrEndAnywhere) {
  const std::initializer_list<std::vector<std::int64_t>> routings{{0, 1, 1, 34, 235, 290}, {0, 300, 300}, {0, 0}, {77}};
  for (const std::vector<std::int64_t>& ends : routings) {
    for (Recipe recipe : each_format(136, 300, 144)) {
      recipe.group(ends);
      recipe.gated = ends.size() == 6 && size_of(recipe.type) != 1;
      recipe.token_scale = true;
      recipe.bias = Shape{1, recipe.rows(), recipe.batches()};
      recipe.residual = ends.size() == 3 ? none : is_out;
      check(recipe);
    }
  }
}

TEST_P(Layers, ThereMayBeManyGroupsOrNoRows) {
  Random random(1);
  std::vector<std::int64_t> ends(512);
  std::int64_t tokens = 0;
  for (std::int64_t& end : ends) end = tokens += random.pick({0, 0, 0, 1, 2, 17});
  check(plain(Type::bf16, 72, tokens, 72).group(ends));
  check(plain(Type::bf16, 72, 0, 72).group({0, 0, 0}));
}

// Each block takes several tiles, so the warpgroups' turns and the ring of store buffers go round.
TEST_P(Layers, PersistentBlocksCarryTheirStateFromTileToTile) {
  const std::int64_t tokens = GetParam().kind == SPMUL_CPU ? 400 : 4 * 192 * gpu_info().multiprocessors + 40;
  check(plain(Type::fp16, 8, tokens, 136), std::array{Kernel::wide});
  for (const bool is_grouped : {false, true}) {
    Recipe recipe = plain(Type::bf16, 24, tokens, 136);
    if (is_grouped) recipe.group({100, 100, tokens / 3, tokens / 3 + 1, tokens - 7});
    recipe.gated = is_grouped;
    recipe.token_scale = true;
    recipe.residual = like_out;
    check(recipe, std::array{Kernel::wide});
  }
}

TEST_P(Layers, AWorkspaceTakesAnyInput) {
  for (const Layout layout : {Layout::rows, Layout::padded_cols, Layout::unaligned, Layout::scattered}) {
    for (Recipe recipe : each_format(40, 140, 1025)) {
      recipe.x_layout = layout;
      recipe.x_batches = layout == Layout::unaligned ? 2 : 1;
      recipe.has_workspace = true;
      Trial trial(GetParam(), recipe, 1);
      EXPECT_TRUE(trial.run());
      if (GetParam().kind == SPMUL_CUDA && gpu_info().compute_capability == 90) {
        EXPECT_FALSE(trial.explanation(Kernel::automatic).starts_with("mma")) << concat(recipe);
      }
    }
  }
}

/// Multiplies fp32 by each plan, and calls expect(found, exact sum, sum of the terms' magnitudes) for each element.
template <class Expect>
void for_each_fp32_result(const Matrix& weight, const Matrix& x, Pattern pattern, Expect expect) {
  const PackedWeight packed = PackedWeight::of(weight, pattern);
  const View w = weight.host_view(), in = x.host_view();
  Matrix out(weight.dense().device, Type::fp32, {in.rows, w.rows});
  std::vector<std::pair<double, double>> wanted;
  out.for_each([&](auto, auto token, auto row) {
    auto& [sum, magnitude] = wanted.emplace_back();
    for (std::int64_t col = 0; col < w.cols; ++col) {
      const double term =
          w.load<double>(0, row, col) != 0 ? w.load<double>(0, row, col) * in.load<double>(0, token, col) : 0;
      sum += term;
      magnitude += std::fabs(term);
    }
  });
  for (const Plan& plan : list_plans(x.dense(), packed.packed(), out.dense())) {
    linear(x.dense(), packed.packed(), out.upload().dense(), {.plan = plan});
    const Bytes bytes = out.device_bytes();
    out.for_each([&](auto, auto token, auto row) {
      const auto [sum, magnitude] = wanted[token * w.rows + row];
      expect(out.view_of(bytes).load<double>(0, token, row), sum, magnitude);
    });
  }
}

// Terms of one sign show a sum that truncates. Summing in fp32, one after another, errs by up to 2e-6 here.
TEST_P(Layers, Fp32KeepsItsAccuracyOverALongSum) {
  for (const Pattern pattern : {Pattern::two_of_four, Pattern::one_of_two}) {
    Random random(1);
    Matrix weight(GetParam(), Type::fp32, {24, 8192}), x(GetParam(), Type::fp32, {9, 8192});
    fill_pruned(weight, pattern, random, [&] { return random.real() + 1; });
    x.fill([&](auto...) { return random.real() + 1; });
    double worst = 0;
    for_each_fp32_result(weight, x, pattern, [&](double found, double sum, double) {
      worst = std::fmax(worst, std::fabs(found / sum - 1));
    });
    EXPECT_LT(worst, 2e-6);
  }
}

TEST_P(Layers, Fp32KeepsItsWholeRange) {
  const std::array<float, 14> numbers{
      1.2345678F,  -FLT_MAX,       3.39e38F,    1.2345678e30F, -1.2345678e-30F, 1.2345678e-33F, 1.2345678e-36F,
      0x1.8p-128F, 0x1.0101p-112F, 1.2345e-41F, FLT_TRUE_MIN,  INFINITY,        -INFINITY,      NAN};
  const auto count = std::ssize(numbers);
  Matrix weight(GetParam(), Type::fp32, {count, 100}), x(GetParam(), Type::fp32, {count, 100});
  // Column 70 is pruned, so what x has there must not show.
  weight.fill([&](auto, auto row, auto col) { return col == 69 ? numbers.at(row) : (col % 2 == 1 ? 1 : 0); });
  x.fill([&](auto, auto row, auto col) { return col == 69 ? numbers.at(row) : (col == 70 ? NAN : 0); });
  for_each_fp32_result(weight, x, Pattern::two_of_four, [](double found, double sum, double magnitude) {
    const auto rounded = static_cast<float>(sum);
    if (std::isnan(rounded)) {
      EXPECT_TRUE(std::isnan(found)) << found;
    } else if (found != rounded) {
      EXPECT_NEAR(found, rounded, magnitude * 0x1p-22 + 0x1p-146);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, Layers, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, Layers, testing::Values(gpu()));

class GpuGroups : public GpuTest {};

TEST_F(GpuGroups, BadEndsGiveNanAndTouchNothingElse) {
  const std::initializer_list<std::array<std::int64_t, 3>> bad{
      {30, 20, 70}, {-1, 20, 70}, {10, 20, 71}, {10, INT32_MAX, INT32_MAX}, {INT32_MIN, 0, 5}};
  for (const auto& ends : bad) {
    Recipe recipe = plain(Type::bf16, 72, 70, 72).group({10, 20, 70});
    Trial trial(gpu(), recipe, 1);
    trial.ends().fill([&](auto, auto, auto group) { return ends.at(group); });
    const Bytes all_nan = trial.out().host_bytes();
    trial.out().fill([](auto...) { return 1; });
    for (const Kernel kernel : every_kernel) {
      EXPECT_FALSE(trial.run(kernel));
      EXPECT_TRUE(trial.out().device_bytes() == all_nan);
    }
  }
}

}  // namespace
}  // namespace spmul::test
