// Chooses a kernel for a 2:4 product, and shares its tiles among the threads.
#include <algorithm>

#include "core/error.hpp"
#include "cpu/parallel.hpp"
#include "cpu/structured/backend.hpp"
#include "cpu/structured/window.hpp"

namespace spmul::cpu {
namespace {

/// One thread does the first in about the time that others take to wake, and the second in a few milliseconds.
constexpr double small_work = 5e5, short_work = 1e8;

/// In multiply-adds. Unpacking a weight is worth about 2 of them, and finishing an output 64.
double work_of(const Product& product) {
  const auto real = [](std::int64_t size) { return static_cast<double>(size); };
  const double a_feature = real(product.weight.cols) * (real(product.tokens()) + 2) + 64 * real(product.tokens());
  return real(product.batches()) * real(product.weight.rows) * a_feature;
}

/// Whether a type's dot product does more in a cycle than fp32 multiply-adds do. Intel's for bf16 does not.
bool outruns_floats([[maybe_unused]] Type type) {
#if SPMUL_X86
  return type == Type::int8 || __builtin_cpu_is("amd");
#else
  return false;
#endif
}

/// A tile's rows of `up` reach into one more window, unless they start at one's first row.
int spare_windows(const Product& product) { return product.epilogue.up_rows % Window::rows != 0 ? 1 : 0; }

/// Cuts the output into tiles of nearly one size. A tile's tokens never depend on the thread count, so
/// the result's bits do not either.
class Tiling {
 public:
  Tiling(const Product& product, const TileKernel& kernel)
      : tokens_(product.tokens()),
        features_(product.features()),
        batches_(product.batches()),
        threads_(work_of(product) < small_work ? 1 : thread_count()),
        down_(ceil_div(tokens_, kernel.most_tokens)),
        tile_tokens_(round_up(ceil_div(tokens_, down_), kernel.token_multiple)),
        windows_(ceil_div(features_, Window::rows)),
        across_(ceil_div(windows_, Tile::most_sums / (tile_tokens_ * Window::rows) - spare_windows(product))) {
    // Each tile copies its x, so more tiles cost a little. But they let a late or slow thread do fewer.
    constexpr int tiles_a_thread = 4, least_windows = 4;
    const std::int64_t rows = batches_ * down_;
    if (threads_ == 1 || rows * across_ >= 2 * tiles_a_thread * threads_) return;
    const std::int64_t rounds =
        std::max(ceil_div(rows * across_, threads_),
                 std::min<std::int64_t>(tiles_a_thread, rows * windows_ / least_windows / threads_));
    across_ = std::clamp(rounds * threads_ / rows, across_, windows_);
  }

  [[nodiscard]] std::int64_t count() const { return batches_ * down_ * across_; }
  [[nodiscard]] std::int64_t threads() const { return std::min(threads_, count()); }

  /// Consecutive tiles have the same tokens, so that x stays in cache while the weight streams past.
  [[nodiscard]] Tile operator[](std::int64_t index) const {
    const std::int64_t token = index / across_ % down_ * tile_tokens_;
    const std::int64_t feature = first_feature(index % across_), end = first_feature(index % across_ + 1);
    return {index / across_ / down_, token, feature, static_cast<int>(std::min(tile_tokens_, tokens_ - token)),
            static_cast<int>(end - feature)};
  }

 private:
  [[nodiscard]] std::int64_t first_feature(std::int64_t tile) const {
    return std::min(features_, (tile * (windows_ / across_) + std::min(tile, windows_ % across_)) * Window::rows);
  }

  std::int64_t tokens_, features_, batches_, threads_;
  std::int64_t down_, tile_tokens_, windows_, across_;
};

[[gnu::noinline]] void run_gated(const Product& product, const TileKernel& kernel, Tile tile) {
  GateSums gate;
  tile.gate = &gate;
  kernel.run(product, tile);
  const auto above = static_cast<int>(product.epilogue.up_rows % Window::rows);
  tile.first_feature += product.epilogue.up_rows - above;
  tile.features += above;
  kernel.run(product, tile);
}

}  // namespace

const TileKernel* dot_kernel([[maybe_unused]] Type type) {
#if SPMUL_X86
  if (instruction_set() >= InstructionSet::avx512) {
    if (type == Type::bf16 && __builtin_cpu_supports("avx512bf16")) return &avx512::bf16_dot_kernel;
    if (type == Type::int8 && __builtin_cpu_supports("avx512vnni")) return &avx512::int8_dot_kernel;
  }
#endif
  return nullptr;
}

TileKernel choose_kernel(const Product& product) {
  const Type type = product.weight.type;
  const Kernels& kernels = kernels_of(instruction_set());
  const TileKernel wide = kernels.wide(type);
  // The wide kernel pays for unpacking each value and for its empty lanes, and needs two vectors of tokens to win.
  const bool has_few_tokens = product.tokens() <= wide.token_multiple * 3 / 2;
  const OwnKernels own = visit_format(product.weight, [](const auto& format) { return own_kernels(format); });
  // Tables expand the weight again for each tile of tokens, but in less than half the time that panels take. One token
  // is as fast without expanding.
  if (own.in_amx && product.tokens() > 1 && product.tokens() <= 2 * own.in_amx->most_tokens && may_use_amx())
    return *own.in_amx;
  // Narrow kernels pay for each token, and panels for transposing the weight.
  if (own.panels != nullptr && product.tokens() > 8 && may_use_amx()) return own.panels->in_amx;
  if (own.panels != nullptr && product.tokens() > 14 && outruns_floats(type)) return own.panels->in_dots;
  if (own.in_dots && (product.tokens() < 4 || outruns_floats(type))) return *own.in_dots;
  // Unpacking levels into a window costs as much as twenty tokens do, so a kernel that does without it wins for longer.
  if (own.in_floats && product.tokens() <= wide.token_multiple * 3) return *own.in_floats;
  const TileKernel* dot = dot_kernel(type);
  if (dot != nullptr && (has_few_tokens || outruns_floats(type))) return *dot;
  return has_few_tokens && kernels.narrow != nullptr ? kernels.narrow(type) : wide;
}

void multiply(const Product& product, const TileKernel& kernel) {
  const Tiling tiles(product, kernel);
  const auto run = [&](std::int64_t index) {
    product.epilogue.is_gated() ? run_gated(product, kernel, tiles[index]) : kernel.run(product, tiles[index]);
  };
  if (tiles.threads() > 1) {
    const auto share = work_of(product) < short_work ? parallel_for_short : parallel_for;
    share(tiles.count(), [&](std::int64_t index, int) { run(index); });
  } else {
    for (std::int64_t index = 0; index < tiles.count(); ++index) run(index);
  }
}

void multiply_groups(const Product& product) {
  for (std::int64_t group = 0; group < product.batches(); ++group) {
    const Product part = product.for_group(group);
    if (part.tokens() > 0) multiply(part, choose_kernel(part));
  }
  const View& out = product.out;
  for (std::int64_t token = product.end_of(product.batches() - 1); token < out.rows; ++token) {
    for (std::int64_t col = 0; col < out.cols; ++col)
      std::fill_n(out.address(0, token, col), size_of(out.type), std::byte{0});
  }
}

std::string explain(const Product& product) {
  if (product.is_grouped())
    return concat("cpu: ", name_of(instruction_set()), ", each group by the kernel that suits its tokens");
  const TileKernel kernel = choose_kernel(product);
  const Tiling tiles(product, kernel);
  return concat("cpu: ", name_of(instruction_set()), ", ", kernel.description, "; tiles of ", tiles[0].tokens, " x ",
                tiles[0].features, " outputs on ", tiles.threads(), tiles.threads() == 1 ? " thread" : " threads");
}

}  // namespace spmul::cpu
