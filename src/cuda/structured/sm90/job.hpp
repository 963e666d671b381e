// The argument of both Hopper kernels.
#pragma once

#include <cuda.h>

#include "cuda/structured/scheduler/grouped.hpp"
#include "cuda/structured/sm90/tiles.hpp"

namespace spmul::cuda {

/// An axis of a tensor map. One with stride 0 is broadcast, and the kernels address it at 0.
struct TensorAxis {
  std::int64_t size, stride_bytes;
  int box;
};

/// Maps a tensor of 32-bit words, whose first axis is the contiguous one.
CUtensorMap map_words(const void* data, const std::array<TensorAxis, 4>& axes);
/// Maps a matrix in boxes of `lines` rows of `line_bytes`, swizzled at that width. For a factor, TMA rounds fp32 to
/// nearest TF32 on the way in, where the tensor cores alone would truncate.
CUtensorMap map_matrix(const View& view, int lines, int line_bytes, bool is_factor = true);

/// A weight's plain values, if it has any, and the rest of it.
struct WeightMaps {
  CUtensorMap values{}, encoded{};
};

struct HopperJob {
  WeightMaps weight;
  CUtensorMap x{}, out{}, addend{};
  /// This maps the last tokens, when they do not fill a box. TMA is slower at zeroing a row than at fetching it, and a
  /// stale row reaches only sums that are never written.
  CUtensorMap last_x{};
  Job job;
  Schedule schedule;
  Config config;
  SplitK split;
  int weight_pitch, weight_bytes;  ///< The size of a stage's buffer for the weight, and how much of it is loaded.
  bool tokens_contiguous_in_x;
  bool weight_is_streamed;  ///< Nothing reads it again, once the blocks that run together have.
  int store_buffers = 0;    ///< How many each warpgroup of the wide kernel has, or 0 if it does not store through TMA.
  int store_buffers_offset = 0;  ///< Where they lie, from the first stage.
  int out_element_bytes = 0;
  int store_line_bytes = 0;  ///< The length of a store buffer's lines, at which they are swizzled.
  int split_k_offset = 0;    ///< Where the narrow kernel's split-k buffer lies, from the first stage.

  HopperJob(const Product& product, const WeightMaps& maps, StagedWeight staged, const Config& chosen, HopperTile tile,
            const Card& card, int blocks_at_once);

  /// Lets the wide kernel store through TMA.
  void map_output(int buffers, int offset);

  [[nodiscard]] constexpr int cluster_tiles() const { return config.cluster_features * config.cluster_tokens; }
};

}  // namespace spmul::cuda
