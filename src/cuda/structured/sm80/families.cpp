// The mma and fp32 families: their candidates, what they can run, and their estimates.
#include <cmath>

#include "core/error.hpp"
#include "cuda/structured/sm80/tiles.hpp"

namespace spmul::cuda {
namespace {

std::vector<Config> mma_candidates(const Problem& problem) {
  std::vector<Config> configs;
  for_each_suitable_tile(mma_tiles, problem, [&](const MmaTile& tile) {
    for_each_split({Family::mma, tile.features, tile.tokens, 1, tile.stages}, problem,
                   [&](const Config& config) { configs.push_back(config); });
  });
  return configs;
}

bool mma_can_run(const Config& config, const Problem& problem) {
  const MmaTile* tile = find_tile(mma_tiles, config, problem.weight);
  if (tile == nullptr || problem.needs_cuda_cores) return false;
  if (config != Config{Family::mma, tile->features, tile->tokens, config.split, tile->stages}) return false;
  return config.split == 1 ||
         (is_between(config.split, 2, Card::max_cluster) && problem.hardware->resident_clusters.at(config.split) > 0 &&
          config.split <= ceil_div(problem.slices, tile->depth()) &&
          tile->shared_bytes(problem.weight, config.split) <= problem.hardware->shared_bytes_per_block);
}

Choice mma_estimate(const Config& config, const Problem& problem) {
  const MmaTile& tile = *find_tile(mma_tiles, config, problem.weight);
  const Rates& rate = problem.hardware->rates;
  // An instruction takes half a slice of 16 features and 8 tokens.
  const double operands = 2.0 * tile.depth() * tile.features / 16;
  const double unpacking = rate.formats.at(tile.staging.format).mma_unpack * tile.token_warps;
  const double busy = operands * (rate.mma_fragment * tile.tokens / 8 + unpacking) +
                      rate.mma_byte * tile.depth() * slice_load_bytes(config, problem);
  const BlockCost block{tile.depth(),
                        busy,
                        busy + rate.mma_stage_gap,
                        config.stages - rate.held_stages,
                        finish_nanoseconds(config, problem, tile.warps()),
                        rate.mma_launch};
  const Occupancy occupancy =
      occupancy_of(config, problem, tile.shared_bytes(problem.weight, config.split), tile.blocks_by_registers());
  return {problem, config, product_nanoseconds(config, problem, occupancy, block) / 1000, occupancy.shared_bytes};
}

std::string mma_reason(const Problem& problem) {
  if (!problem.hardware->is_hopper())
    return "the narrow and wide kernels need a card and a build of compute capability 9.0";
  if (problem.slices == 0) return "there is nothing to sum";
  const bool may_transpose = size_of(problem.weight.type) == 2 && problem.weight.staging.takes_column_major_x;
  return concat("with this weight, the narrow and wide kernels need x ",
                may_transpose ? "row- or column-major" : "row-major",
                ", with positive strides and aligned to 16 bytes");
}

std::vector<Config> fp32_candidates(const Problem& /*problem*/) {
  std::vector<Config> configs(fp32_tiles.size());
  std::ranges::transform(fp32_tiles, configs.begin(),
                         [](Fp32Tile tile) { return Config{Family::fp32, Fp32Tile::features, tile.tokens}; });
  return configs;
}

bool fp32_can_run(const Config& config, const Problem& problem) {
  return problem.needs_cuda_cores && std::ranges::count(fp32_candidates(problem), config) > 0;
}

/// This only has to rank two tiles. A slice takes about 20 ns for its weight, and 5 for each token's reads of x.
Choice fp32_estimate(const Config& config, const Problem& problem) {
  const double waves = std::ceil(static_cast<double>(problem.steps(config)) / problem.hardware->multiprocessors);
  const double summing = waves * static_cast<double>(problem.slices) * (20 + 5 * config.tile_tokens);
  return {problem, config, (problem.hardware->rates.launch + summing) / 1000,
          Fp32Tile{config.tile_tokens}.shared_bytes()};
}

std::string fp32_reason(const Problem& /*problem*/) {
  return "tensor cores round fp32 to TF32, and take it only with the 1:2 pattern and the option fast";
}

}  // namespace

const KernelFamily mma_family{Family::mma, "mma",        Kernel::mma, true,      mma_candidates,
                              mma_can_run, mma_estimate, launch_mma,  mma_reason};
const KernelFamily fp32_family{Family::fp32, "fp32",        Kernel::automatic, true,       fp32_candidates,
                               fp32_can_run, fp32_estimate, launch_fp32,       fp32_reason};

}  // namespace spmul::cuda
