// How a configuration's blocks share the multiprocessors.
#pragma once

#include "cuda/structured/dispatch/problem.hpp"

namespace spmul::cuda {

struct Occupancy {
  std::int64_t busiest;  ///< The most blocks that a multiprocessor gets, if they spread evenly.
  int resident;          ///< How many it should hold at once.
  int shared_bytes;      ///< With less, it would hold more.
};

constexpr int blocks_by_registers(const Config& config, Format format) {
  switch (config.family) {
    case Family::narrow: return find_tile(narrow_tiles, config, format)->blocks_by_registers();
    case Family::mma: return find_tile(mma_tiles, config, format)->blocks_by_registers();
    default: return 1;
  }
}

/// For the kernels on tensor cores. The configuration can run.
inline Occupancy occupancy_of(const Config& config, const Problem& problem, const Hardware& hardware) {
  const int cluster = config.cluster_size(), needed = shared_bytes_of(config, problem.format);
  const int fitting = std::min(blocks_by_registers(config, problem.format), hardware.blocks_that_fit(needed));
  const std::int64_t blocks = problem.steps(config) * cluster;

  // Clusters leave some multiprocessors idle, and when their blocks can double up, no more than clusters of 3 do.
  int usable = cluster == 1 ? hardware.multiprocessors : hardware.resident_clusters.at(cluster) * cluster;
  if (fitting > 1 && blocks > usable) usable = std::max(usable, 3 * hardware.resident_clusters[3]);
  const std::int64_t busiest = ceil_div(blocks, usable);

  // Blocks that start while the previous kernel's are resident pile up wherever those end first. Unless there is room
  // for both kernels, a multiprocessor is kept from taking more than its share.
  const bool would_pile_up = hardware.has_clusters() && busiest < fitting && fitting < 2 * busiest;
  if (!would_pile_up) return {busiest, fitting, needed};
  const auto share = static_cast<int>(busiest);
  return {busiest, share, std::max(needed, hardware.bytes_too_many_for(share + 1))};
}

}  // namespace spmul::cuda
