#include "cuda/structured/cost.hpp"

#include <cmath>

namespace spmul::cuda {

double estimate_microseconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  const double blocks = static_cast<double>(problem.steps(config)) * config.cluster_size();
  const int cluster = config.cluster_size();
  const double slots = cluster > 1 ? hardware.resident_clusters.at(cluster) * cluster : hardware.multiprocessors;
  const double waves = std::ceil(blocks / slots), slices = static_cast<double>(problem.slices) / config.split;
  const double value_bytes = 72.0 * config.tile_features, x_bytes = 128.0 * config.tile_tokens;
  const double tensor = config.tile_features / 64.0 * (config.tile_tokens + 32) * 1.3;
  const double feed = (value_bytes / config.cluster_tokens + x_bytes / config.cluster_features) / 32;
  const double memory = 72.0 * static_cast<double>(problem.weights * problem.features * problem.slices) /
                        (0.9 * hardware.memory_bytes_per_microsecond);
  const double epilogue =
      config.tile_features * config.tile_tokens * (config.family == Family::wide ? 0.04 : 0.2) + 1000;
  const double busy = waves * (slices * std::max(tensor, feed) + epilogue) / 1700;
  return 2 + std::hypot(busy, memory) + 1.0 / (config.stages + 1);
}

}  // namespace spmul::cuda
