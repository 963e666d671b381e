// What the tiles of all kernels have in common. A tile is the part of the output that a block computes at a time.
#pragma once

#include <algorithm>
#include <array>

#include "core/structured/product.hpp"
#include "cuda/structured/formats/staging.hpp"

namespace spmul::cuda {

/// The epilogue's operands in shared memory are two floats, a scale and a bias, for each feature and each token.
constexpr int operand_bytes(int features, int tokens) { return 8 * (features + tokens); }

/// An epilogue steps through a warp's sums in chunks of this many tokens.
inline constexpr int most_chunk_tokens = 32;

/// How warps divide a tile: into rows along the features, columns along the tokens, and shares of k.
///
/// The rows of warps take turns at fragments of 16 features. So a warp with two fragments has one in each half of the
/// tile. In a gated product the halves are the gate and `up`, and a thread holds both factors of each of its results.
struct WarpGrid {
  static constexpr int most_warps = 8;

  int features, tokens;
  int along_features, along_tokens = 1, along_k = 1;

  [[nodiscard]] constexpr int size() const { return along_features * along_tokens * along_k; }
  [[nodiscard]] constexpr int row_of(unsigned warp) const { return static_cast<int>(warp % along_features); }
  [[nodiscard]] constexpr int column_of(unsigned warp) const {
    return static_cast<int>(warp / along_features % along_tokens);
  }
  [[nodiscard]] constexpr int share_of(unsigned warp) const {
    return static_cast<int>(warp / along_features / along_tokens % along_k);
  }

  /// The features from one of a warp's fragments to its next.
  [[nodiscard]] constexpr int row_step() const { return 16 * along_features; }
  [[nodiscard]] constexpr bool can_gate() const { return features == 2 * row_step(); }
  /// The rows whose metadata or levels are fetched together.
  [[nodiscard]] constexpr int box_rows() const { return can_gate() ? features / 2 : features; }
  [[nodiscard]] constexpr bool gates_whole_boxes(StagedWeight weight) const {
    return can_gate() && weight.up_offset % box_rows() == 0;
  }

  /// The size of a warp tile, which is the part that one warp sums.
  [[nodiscard]] constexpr int warp_features() const { return features / along_features; }
  [[nodiscard]] constexpr int warp_tokens() const { return tokens / along_tokens; }
  [[nodiscard]] constexpr int sum_bytes() const { return 4 * warp_features() * warp_tokens(); }

  /// When `split` blocks share k, each adds up some rows of warps, and needs a buffer for the others' partial sums.
  [[nodiscard]] constexpr int owned_rows(int split) const { return ceil_div(along_features, split); }
  [[nodiscard]] constexpr int split_k_bytes(int split) const {
    return owned_rows(split) * along_tokens * (split * along_k - 1) * sum_bytes();
  }
};

/// The tile that a configuration names for a weight, or null.
template <class Tile, std::size_t Count>
constexpr const Tile* find_tile(const std::array<Tile, Count>& tiles, const Config& config, StagedWeight weight) {
  for (const Tile& tile : tiles) {
    if (tile.features == config.tile_features && tile.tokens == config.tile_tokens &&
        tile.serves(config.family, weight))
      return &tile;
  }
  return nullptr;
}

}  // namespace spmul::cuda
