#include <algorithm>

#include "core/group_rules.hpp"
#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace spmul::cpu {
namespace {

constexpr int tile_features = 16, tile_tokens = 64, panel_depth = 64;

/// Expands the weight a panel at a time, so that the inner loop is dense and the compiler can vectorise it.
template <class T, int Size>
void multiply_tile(const Product& product, std::int64_t batch, std::int64_t token, std::int64_t feature) {
  using Sum = std::conditional_t<std::is_integral_v<T>, std::uint32_t, float>;  // Unsigned, so that overflow wraps.
  const PackedView& weight = product.weight;
  const auto tokens = std::min<std::int64_t>(tile_tokens, product.tokens() - token);
  const auto features = std::min<std::int64_t>(tile_features, product.features() - feature);
  Sum sums[tile_tokens][tile_features]{}, panel[panel_depth][tile_features]{};
  for (std::int64_t start = 0; start < weight.cols; start += panel_depth) {
    const auto depth = std::min<std::int64_t>(panel_depth, weight.cols - start);
    for (int f = 0; f < features; ++f) {
      for (int k = 0; k < depth; k += Size) {
        T group[Size];
        expand_group(weight.values<T>(batch, feature + f) + (start + k) / 2,
                     weight.nibble(batch, feature + f, (start + k) / Size), group);
        for (int i = 0; i < Size; ++i) panel[k + i][f] = widen<Sum>(group[i]);
      }
    }
    for (int t = 0; t < tokens; ++t) {
      for (int k = 0; k < depth; ++k) {
        const auto x = widen<Sum>(product.x.at<T>(batch, token + t, start + k));
#pragma omp simd
        for (int f = 0; f < tile_features; ++f) sums[t][f] += x * panel[k][f];
      }
    }
  }
  const View& out = product.out;
  for (int t = 0; t < tokens; ++t) {
    for (int f = 0; f < features; ++f) {
      const auto sum = static_cast<std::conditional_t<std::is_integral_v<T>, std::int32_t, float>>(sums[t][f]);
      store_real(out.data, out.type, out.offset(batch, token + t, feature + f),
                 product.epilogue.apply<double>(sum, batch, token + t, feature + f));
    }
  }
}

}  // namespace

void multiply(const Product& product) {
  const std::int64_t across = ceil_div(product.features(), tile_features);
  const std::int64_t down = ceil_div(product.tokens(), tile_tokens);
  visit_group(product.weight.type, product.weight.pattern, [&]<class T, int Size>() {
    parallel_for(product.batches() * down * across, [&](std::int64_t task, int) {
      multiply_tile<T, Size>(product, task / across / down, task / across % down * tile_tokens,
                             task % across * tile_features);
    });
  });
}

}  // namespace spmul::cpu
