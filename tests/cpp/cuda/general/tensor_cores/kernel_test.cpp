// Each configuration of the bitmap kernel. The numbers are small and whole, so every result must be exact.
#include "cuda/general/tensor_cores/kernel.hpp"

#include "api/general/entries.hpp"
#include "api/general/matrix.hpp"
#include "cuda/general/tensor_cores/choice.hpp"
#include "cuda/general/tensor_cores/pack.hpp"

namespace spmul::test {
namespace {

namespace bitmap = general::device::bitmap;

struct Trial {
  Type type = Type::bf16, result_type = type;
  Shape shape{150, 330};
  std::int64_t tokens = 20;
  bitmap::Config config{32, 1};
  Layout out_layout = Layout::padded_cols;
  double alpha = 1, beta = 0;  ///< c is the output itself.
  bool is_kept = true;
  bool has_specials = false;  ///< Infinities and NaNs, in both factors.
};

class GpuBitmapKernel : public testing::TestWithParam<bitmap::Unit> {
 protected:
  void SetUp() override {
    skip_without_gpu();
    if (!IsSkipped() && !HasFatalFailure() && !cuda::hardware_of(device().index).is_hopper())
      GTEST_SKIP() << "needs Hopper";
  }

  testing::AssertionResult is_exact(const Trial& trial) {
    const auto [rows, cols, batches] = trial.shape;
    const Entries a = entries_for(trial);
    Matrix x(device(), trial.type, {trial.tokens, cols}, Layout::padded_rows);
    x.fill([&](auto, auto token, auto) { return number(trial.has_specials && token % 3 == 0, 100); });
    Matrix out(device(), trial.result_type, {rows, trial.tokens}, trial.out_layout);
    if (trial.beta != 0)
      out.fill([&](auto...) { return number(); });
    else
      out.upload();

    std::vector<double> sums(rows * trial.tokens);
    const View dense = x.host_view(), c = out.host_view();
    for (const auto& [row, col, value] : a.list) {
      for (std::int64_t token = 0; token < trial.tokens; ++token)
        sums[row * trial.tokens + token] += value.real() * dense.load<double>(0, token, col);
    }
    Matrix expected(host, trial.result_type, {rows, trial.tokens}, trial.out_layout);
    expected.fill([&](auto, auto row, auto token) {
      const double scaled = trial.alpha * sums[row * trial.tokens + token];
      return trial.beta == 0 ? scaled : scaled + trial.beta * c.load<double>(0, row, token);
    });

    multiply(trial, make_sparse(device(), trial.type, a), x, out);
    const Bytes found = out.device_bytes();
    const auto wrong = std::ranges::mismatch(found, expected.host_bytes()).in1;
    if (wrong == found.end()) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "byte " << wrong - found.begin() << " of " << found.size()
                                       << " differs, with " << trial.tokens << " tokens in tiles of "
                                       << trial.config.tokens << ", split " << trial.config.split;
  }

  Random random{5};

 private:
  static Device device() { return gpu(cuda::resolve_device(gpu().index)); }

  double number(bool may_be_special = false, int rarity = 1) {
    if (may_be_special && random.one_in(rarity)) return random.pick({HUGE_VAL, -HUGE_VAL, std::nan("")});
    return random.between(-3, 3);
  }

  /// Tiles are full, empty or anything between. Some of the stored values are zero.
  Entries entries_for(const Trial& trial) {
    constexpr std::array percent_stored{50, 100, 3, 0, 90, 20, 70};
    Entries a{trial.shape.rows, trial.shape.cols};
    for (std::int64_t row = 0; row < a.rows; ++row) {
      for (std::int64_t col = 0; col < a.cols; ++col) {
        const std::size_t tile = row / bitmap::strip_rows * 3 + col / bitmap::slice_cols;
        if (row % 37 != 5 && random.between(1, 100) <= percent_stored.at(tile % percent_stored.size()))
          a.list.push_back({row, col, number(trial.has_specials, 2000)});
      }
    }
    return a;
  }

  static View on_gpu(const Matrix& matrix) {
    View view = matrix.host_view();
    view.data = const_cast<void*>(static_cast<const void*>(matrix.dense().data));
    return view;
  }

  static void multiply(const Trial& trial, const SparseMatrix& matrix, const Matrix& x, const Matrix& out) {
    const general::Context context = matrix.handle()->storage->engine(nullptr).context;
    const general::Csr& a = matrix.handle()->storage->stored();
    const bitmap::OwnedTiles tiles =
        (trial.is_kept ? bitmap::pack_to_keep : bitmap::pack_for_one_product)(context, a, GetParam());
    if (trial.is_kept) general::device::wait(context.queue);
    const general::Scaling scaling{
        on_gpu(out), {0, trial.alpha}, {0, trial.beta}, trial.beta == 0 ? View{} : on_gpu(out)};
    bitmap::launch_product(context.queue, {a, tiles.view, on_gpu(x), scaling}, trial.config);
    general::device::wait(context.queue);
  }
};

TEST_P(GpuBitmapKernel, EachTileInEachTypeAndOrder) {
  for (const int tile : bitmap::tile_tokens) {
    for (const Type type : {Type::bf16, Type::fp16}) {
      const Layout layout = type == Type::bf16 ? Layout::padded_cols : Layout::padded_rows;
      EXPECT_TRUE(is_exact({.type = type, .tokens = tile + 3, .config = {tile, 1}, .out_layout = layout}));
    }
  }
}

TEST_P(GpuBitmapKernel, EachSplit) {
  for (int split = 2; split <= cuda::Card::max_cluster; ++split) {
    const int tile = bitmap::tile_tokens.at(split % bitmap::tile_tokens.size());
    EXPECT_TRUE(is_exact({.shape = {129, 520}, .tokens = tile - split, .config = {tile, split}}));
  }
}

TEST_P(GpuBitmapKernel, ShapesAtTheEdgesOfItsLoops) {
  EXPECT_TRUE(is_exact({.shape = {1, 1}, .tokens = 1}));
  EXPECT_TRUE(is_exact({.shape = {1, 70}, .out_layout = Layout::rows}));
  EXPECT_TRUE(is_exact({.shape = {128, 64}, .tokens = 32}));
  EXPECT_TRUE(is_exact({.shape = {20, 67 * 64}, .tokens = 1, .config = {16, 1}}));
  EXPECT_TRUE(is_exact({.shape = {260, 65}, .tokens = 11 * 16, .config = {16, 1}}));
}

TEST_P(GpuBitmapKernel, ScalingIntoAnyStridesAndFp32) {
  for (const Layout layout : {Layout::padded_rows, Layout::padded_cols, Layout::unaligned, Layout::scattered}) {
    for (const Type result_type : {Type::bf16, Type::fp32}) {
      EXPECT_TRUE(is_exact({.result_type = result_type, .out_layout = layout, .alpha = 0.5, .beta = -3}));
    }
  }
}

TEST_P(GpuBitmapKernel, TilesThatArePackedForOneProduct) { EXPECT_TRUE(is_exact({.is_kept = false})); }

TEST_P(GpuBitmapKernel, WhatIsNotFiniteMeetsOnlyStoredEntries) {
  EXPECT_TRUE(is_exact({.config = {16, 2}, .has_specials = true}));
  for (const Layout layout : {Layout::padded_rows, Layout::padded_cols})
    EXPECT_TRUE(is_exact({.tokens = 70, .config = {64, 1}, .out_layout = layout, .alpha = 2, .has_specials = true}));
  EXPECT_TRUE(is_exact({.type = Type::fp16, .out_layout = Layout::rows, .alpha = 2, .beta = 1, .has_specials = true}));
}

INSTANTIATE_TEST_SUITE_P(Each, GpuBitmapKernel, testing::Values(bitmap::Unit::element, bitmap::Unit::pair),
                         [](const auto& each) { return each.param == bitmap::Unit::pair ? "pairs" : "elements"; });

}  // namespace
}  // namespace spmul::test
