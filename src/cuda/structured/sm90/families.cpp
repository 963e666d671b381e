// The families of Hopper's two kernels: their candidates, what they can run, and their estimates.
#include <cmath>

#include "cuda/structured/sm90/tiles.hpp"

namespace spmul::cuda {
namespace {

/// The blocks of a cluster fetch what they share once. Only plain values can be multicast, and not the rest of a
/// weight.
template <class Visit>
void for_each_cluster(Family family, const HopperTile& tile, const Problem& problem, Visit visit) {
  const bool can_share_weight = problem.tokens > tile.tokens && tile.value_bytes() > 0;
  for (int features = 1; features <= 4 && problem.features > features / 2 * tile.features; features *= 2) {
    for (int tokens = 1; tokens <= (can_share_weight ? 2 : 1); ++tokens) {
      visit(Config{family, tile.features, tile.tokens, 1, 0, features, tokens});
    }
  }
}

bool can_run_pipeline(const HopperTile* tile, const Config& config, const Problem& problem, int most_blocks) {
  if (tile == nullptr || !problem.hardware->is_hopper() || problem.needs_full_fp32) return false;
  if (problem.input == Problem::Input::irregular || (problem.promotes && !tile->can_promote())) return false;
  if (problem.input == Problem::Input::tokens_contiguous && !tile->can_transpose()) return false;
  // Each block's share of x must be whole periods of the swizzle, which are 8 tokens.
  return is_between(config.stages, 2, HopperTile::most_stages / tile->substages()) &&
         is_between(config.cluster_features, 1, 4) && config.cluster_features != 3 &&
         is_between(config.cluster_tokens, 1, 2) && is_between(config.split, 1, most_blocks) &&
         config.cluster_size() <= most_blocks && problem.hardware->resident_clusters.at(config.cluster_size()) > 0 &&
         tile->tokens % (8 * config.cluster_features) == 0;
}

BlockCost block_cost(const HopperTile& tile, const Config& config, const Problem& problem) {
  const Rates& rate = problem.hardware->rates;
  const Rates::OfFormat& format = rate.formats.at(tile.staging.format);
  const double instructions = 2 * tile.depth * tile.m_tiles();
  const double each = std::hypot(format.wgmma_token * tile.tokens + format.wgmma_start, format.wgmma_unpack);
  const double gap = tile.takes_turns() ? 0 : format.wgmma_stage_gap;  // In turns, instructions stay in flight.
  // Promotion drains once for each m-tile. Another warpgroup's products hide only part of its additions.
  const double gaps = gap * (problem.promotes ? tile.m_tiles() : tile.substages());
  const double work = instructions * each + (problem.promotes ? rate.promotion * tile.accumulators() : 0);
  const double substage = problem.promotes ? rate.promoted_substage : rate.early_substage;
  return {.depth = tile.depth,
          .busy = tile.consumers() * work + rate.fill_byte * tile.depth * slice_load_bytes(config, problem),
          .chain = work + gaps,
          .ahead = config.stages + (tile.has_spare_weight() ? rate.spare_weight : 0) +
                   (tile.substages() > 1 ? substage : 0) - rate.held_stages,
          .finish = finish_nanoseconds(config, problem, tile.warps())};
}

std::vector<Config> narrow_candidates(const Problem& problem) {
  std::vector<Config> configs;
  for_each_suitable_tile(narrow_tiles, Family::narrow, problem, [&](const HopperTile& tile) {
    for_each_cluster(Family::narrow, tile, problem, [&](const Config& unsplit) {
      for_each_split(unsplit, problem, [&](Config config) {
        // Memory streams best with little in flight, and no faster beyond six stages.
        const auto deepest = std::clamp<std::int64_t>(ceil_div(problem.slices, tile.depth * config.split), 2, 6);
        for (config.stages = 2; config.stages <= deepest; ++config.stages) configs.push_back(config);
      });
    });
  });
  return configs;
}

/// The split-k buffer can reuse the stages.
int narrow_bytes(const HopperTile& tile, const Config& config, const Problem& problem) {
  return std::max(tile.pipeline_bytes(problem.weight, config.stages),
                  tile.header_bytes() + tile.warps().split_k_bytes(config.split));
}

bool narrow_can_run(const Config& config, const Problem& problem) {
  const HopperTile* tile = find_tile(narrow_tiles, config, problem.weight);
  return can_run_pipeline(tile, config, problem, Card::max_cluster) &&
         config.split <= ceil_div(problem.slices, tile->depth) &&
         narrow_bytes(*tile, config, problem) <= problem.hardware->shared_bytes_per_block;
}

Choice narrow_estimate(const Config& config, const Problem& problem) {
  const HopperTile& tile = *find_tile(narrow_tiles, config, problem.weight);
  const int needed = narrow_bytes(tile, config, problem), roomy = needed + tile.warps().split_k_bytes(config.split);
  const Occupancy occupancy = occupancy_of(config, problem, needed, tile.blocks_by_registers);
  // A split-k buffer of its own spares the cluster a barrier, which is worth less than a resident block.
  const bool has_room = problem.hardware->blocks_that_fit(roomy) >= occupancy.resident;
  return {.problem = problem,
          .config = config,
          .microseconds = product_nanoseconds(config, problem, occupancy, block_cost(tile, config, problem)) / 1000,
          .shared_bytes = std::max(has_room ? roomy : needed, occupancy.shared_bytes),
          .split_k_offset = has_room ? needed - tile.header_bytes() : 0};
}

/// The store buffers take the shared memory that the stages leave. With none, warps store from their registers.
int store_buffers(const Config& config, const Problem& problem) {
  const HopperTile& tile = *find_tile(wide_tiles, config, problem.weight);
  const int spare = problem.hardware->shared_bytes_per_block - tile.pipeline_bytes(problem.weight, config.stages);
  const int buffers = std::min(spare / 2 / (store_buffer_elements * problem.output.element_bytes), most_store_buffers);
  return problem.output.takes_tma && buffers >= fewest_store_buffers ? buffers : 0;
}

/// In clusters of eight, the idle multiprocessors would cost more than the multicast saves.
bool wide_can_run(const Config& config, const Problem& problem) {
  const HopperTile* tile = find_tile(wide_tiles, config, problem.weight);
  return can_run_pipeline(tile, config, problem, 4) && config.split == 1 &&
         tile->pipeline_bytes(problem.weight, config.stages) <= problem.hardware->shared_bytes_per_block &&
         (tile->has_general_epilogue() || (store_buffers(config, problem) > 0 && !problem.output.needs_registers));
}

template <Family Id>
std::vector<Config> wide_candidates(const Problem& problem) {
  std::vector<Config> configs;
  for_each_suitable_tile(wide_tiles, Id, problem, [&](const HopperTile& tile) {
    for_each_cluster(Id, tile, problem, [&](Config config) {
      config.stages = HopperTile::most_stages;
      while (config.stages > 2 && !wide_can_run(config, problem)) --config.stages;
      configs.push_back(config);
      --config.stages;  // One stage fewer than fits leaves the epilogue more store buffers.
      configs.push_back(config);
    });
  });
  return configs;
}

double wide_nanoseconds(const Config& config, const Problem& problem) {
  const HopperTile& tile = *find_tile(wide_tiles, config, problem.weight);
  const Rates& rate = problem.hardware->rates;
  BlockCost block = block_cost(tile, config, problem);
  block.is_persistent = true;
  if (tile.gates_anywhere() || problem.weight.is_gated) block.busy += rate.two_halves;
  const int outputs = outputs_of(problem, tile.warps()), buffers = store_buffers(config, problem);
  const int unbuffered = std::max(outputs - tile.consumers() * buffers * store_buffer_elements, 0);
  const double storing =
      buffers > 0
          ? rate.tma_output * outputs + rate.store_wait * unbuffered * problem.output.element_bytes / 2
          : outputs * (rate.direct_output + (problem.output.is_plain ? 0 : rate.general_output - rate.plain_output));
  block.hides_finish = tile.takes_turns();
  block.finish = (rate.wide_finish + storing + arithmetic_finish_nanoseconds(problem, tile.warps())) *
                 (block.hides_finish ? rate.lone_finish : 1);
  const Occupancy occupancy = occupancy_of(config, problem, tile.pipeline_bytes(problem.weight, config.stages), 1);
  return product_nanoseconds(config, problem, occupancy, block);
}

Choice wide_estimate(const Config& config, const Problem& problem) {
  const Hardware& hardware = *problem.hardware;
  Choice choice{problem, config, wide_nanoseconds(config, problem) / 1000, hardware.shared_bytes_per_block};
  choice.store_buffers = store_buffers(config, problem);
  if (problem.batches > 1 || problem.is_grouped || !wide_can_run(tail_config, problem)) return choice;

  // The head is the tokens that full waves cover, and the tail is the rest.
  Problem head = problem, tail = problem;
  head.tokens = 1;
  const std::int64_t steps_across = head.steps(config), wave = hardware.resident_clusters.at(config.cluster_size());
  head.tokens = problem.steps(config) / wave * wave / steps_across * config.tile_tokens * config.cluster_tokens;
  tail.tokens -= head.tokens;
  if (head.tokens == 0 || tail.tokens <= 0) return choice;
  const double in_two_launches = (wide_nanoseconds(config, head) + wide_nanoseconds(tail_config, tail)) / 1000;
  if (in_two_launches >= choice.microseconds) return choice;
  choice.microseconds = in_two_launches;
  choice.tail_tokens = tail.tokens;
  choice.tail_store_buffers = store_buffers(tail_config, tail);
  return choice;
}

void launch_head_and_tail(Queue queue, const Product& product, const Choice& choice) {
  const std::int64_t tail = choice.tail_tokens, head = product.tokens() - tail;
  launch_wide(queue, product.for_tokens(0, head), choice.config, choice.store_buffers, choice.problem);
  if (tail > 0)
    launch_wide(queue, product.for_tokens(head, tail), tail_config, choice.tail_store_buffers, choice.problem);
}

}  // namespace

const KernelFamily narrow_family{Family::narrow,    "narrow",       Kernel::narrow,  false,
                                 narrow_candidates, narrow_can_run, narrow_estimate, launch_narrow};
const KernelFamily wide_family{Family::wide, "wide",        Kernel::wide,        false, wide_candidates<Family::wide>,
                               wide_can_run, wide_estimate, launch_head_and_tail};
const KernelFamily ping_pong_family{
    Family::ping_pong, "wide, ping-pong", Kernel::wide,        false, wide_candidates<Family::ping_pong>,
    wide_can_run,      wide_estimate,     launch_head_and_tail};

}  // namespace spmul::cuda
