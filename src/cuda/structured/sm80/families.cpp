// The two families of the mma.sp kernel: their candidates, what they can run, and their estimates.
#include "core/error.hpp"
#include "cuda/structured/sm80/tiles.hpp"

namespace spmul::cuda {
namespace {

template <Family Id>
std::vector<Config> candidates(const Problem& problem) {
  std::vector<Config> configs;
  for_each_suitable_tile(mma_tiles, Id, problem, [&](const MmaTile& tile) {
    for_each_split({Id, tile.features, tile.tokens, 1, tile.stages}, problem,
                   [&](const Config& config) { configs.push_back(config); });
  });
  return configs;
}

bool can_run(const Config& config, const Problem& problem) {
  const MmaTile* tile = find_tile(mma_tiles, config, problem.weight);
  if (tile == nullptr || problem.needs_full_fp32 != tile->splits_fp32) return false;
  if (config != Config{config.family, tile->features, tile->tokens, config.split, tile->stages}) return false;
  const bool can_split = is_between(config.split, 2, Card::max_cluster) &&
                         problem.hardware->resident_clusters.at(config.split) > 0 &&
                         config.split <= ceil_div(problem.slices, tile->depth());
  return (config.split == 1 || can_split) &&
         tile->shared_bytes(problem.weight, config.split) <= problem.hardware->shared_bytes_per_block;
}

/// A stage's time on a multiprocessor's arithmetic units.
double arithmetic_nanoseconds(const MmaTile& tile, const Rates& rate) {
  const double rows = tile.depth() * tile.features / 16.0, cols = tile.tokens / 8.0;
  if (tile.splits_fp32) {
    // Each warp splits all the operands that it reads.
    const double operands = rows * tile.token_warps + tile.depth() * cols * tile.feature_warps;
    return rate.fp32_fragment * rows * cols + rate.fp32_split * operands;
  }
  // An instruction takes half a slice of 16 features and 8 tokens.
  return 2 * rows * (rate.mma_fragment * cols + rate.formats.at(tile.staging.format).mma_unpack * tile.token_warps);
}

Choice estimate(const Config& config, const Problem& problem) {
  const MmaTile& tile = *find_tile(mma_tiles, config, problem.weight);
  const Rates& rate = problem.hardware->rates;
  const double busy =
      arithmetic_nanoseconds(tile, rate) + rate.mma_byte * tile.depth() * slice_load_bytes(config, problem);
  // The largest fp32 tiles give each warp so much independent work that one block keeps a multiprocessor busy.
  const double chain = (tile.blocks_by_registers() == 1 ? busy / 2 : busy) + rate.mma_stage_gap;
  const BlockCost block{
      tile.depth(),   busy, chain, config.stages - rate.held_stages, finish_nanoseconds(config, problem, tile.warps()),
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
                ", with positive strides and aligned to 16 bytes, or a workspace to copy it to");
}

std::string fp32_reason(const Problem& /*problem*/) {
  return "it splits fp32 into bf16 parts, since TF32 needs the 1:2 pattern and the option fast";
}

}  // namespace

const KernelFamily mma_family{Family::mma, "mma",    Kernel::mma, true,      candidates<Family::mma>,
                              can_run,     estimate, launch_mma,  mma_reason};
const KernelFamily fp32_family{Family::fp32, "fp32",   Kernel::automatic, true,       candidates<Family::fp32>,
                               can_run,      estimate, launch_mma,        fp32_reason};

}  // namespace spmul::cuda
