// The argument of both Hopper kernels.
#pragma once

#include <cuda.h>

#include "cuda/structured/job.hpp"
#include "cuda/structured/schedule.hpp"
#include "cuda/structured/tiles.hpp"

namespace spmul::cuda {

/// TMA's boxes have at most 256 rows, and the blocks that share a tile's values fetch a part each.
constexpr int value_boxes(HopperTile tile, int cluster_tokens) {
  return std::max(cluster_tokens, ceil_div(tile.features, 256));
}

struct HopperJob {
  CUtensorMap values{}, metadata{}, x{}, out{};
  Job job;
  Schedule schedule;
  Config config;
  int k_stages;  ///< Stages that cover k.
  bool tokens_contiguous_in_x;
  bool weight_is_read_once;
  int slots = 0;  ///< The wide kernel's, for each warpgroup; 0 if it does not store through TMA.
  int prefetch_stages = 0, trigger = 0;

  HopperJob(const Product& product, const Config& chosen, HopperTile tile, int blocks_at_once);

  /// Lets the wide kernel store through TMA.
  void map_output(int slot_count);

  [[nodiscard]] constexpr int cluster_tiles() const { return config.cluster_features * config.cluster_tokens; }
};

}  // namespace spmul::cuda
