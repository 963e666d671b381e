// The argument of both Hopper kernels.
#pragma once

#include <cuda.h>

#include "cuda/structured/dispatch/tiles.hpp"
#include "cuda/structured/job.hpp"
#include "cuda/structured/scheduler/batched.hpp"

namespace spmul::cuda {

/// TMA's boxes have at most 256 rows, and the blocks that share a tile's values fetch a part each.
constexpr int value_boxes(HopperTile tile, int cluster_tokens) {
  return std::max(cluster_tokens, ceil_div(tile.features, 256));
}

/// A quantized weight's records arrive in place of the metadata, in lines of this size.
inline constexpr int record_line_bytes = 128;

/// A band's lines in a stage.
constexpr int record_lines(HopperTile tile, const PackedLayout& weight) {
  return tile.depth / slices_per_record * (weight.record().bytes() / record_line_bytes);
}

struct HopperJob {
  CUtensorMap values{}, metadata{}, x{}, out{};
  /// For the last tokens, when they do not fill a box. TMA is slower at zeroing a row than at fetching it, and a stale
  /// row reaches only sums that are never written.
  CUtensorMap last_x{};
  Job job;
  Schedule schedule;
  Config config;
  Split split;
  int weight_pitch;
  int weight_bytes;  ///< In a stage.
  bool tokens_contiguous_in_x;
  bool weight_is_streamed;  ///< Nothing reads it again, once the blocks that run together have.
  int slots = 0;            ///< The wide kernel's, for each warpgroup; 0 if it does not store through TMA.
  int inbox_offset = 0;     ///< The narrow kernel's, from its first stage.

  HopperJob(const Product& product, const Config& chosen, HopperTile tile, const Card& card, int blocks_at_once);

  /// Lets the wide kernel store through TMA.
  void map_output(int slot_count);

  [[nodiscard]] constexpr int cluster_tiles() const { return config.cluster_features * config.cluster_tokens; }
};

}  // namespace spmul::cuda
