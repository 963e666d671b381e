// A product takes as long as its scarcest resource: memory, L2, power, a multiprocessor's pipes, or the latency of a
// block's chain of stages. Starting and finishing come on top.
#include "cuda/structured/dispatch/cost.hpp"

#include <cmath>

#include "cuda/structured/dispatch/occupancy.hpp"

namespace spmul::cuda {
namespace {

// Fitted to rank configurations on an H100, so a rate also stands for whatever goes with it. Times are in nanoseconds,
// and what scales with the card is relative to its properties.
namespace rate {
constexpr double memory_efficiency = 1.36;  // Above 1, as soft_max adds to it.
constexpr double uneven_memory = 0.931;   // What memory loses, of the share of the card that runs out of blocks early.
constexpr double l2_bytes = 57.3;         // A nanosecond, for each multiprocessor of the card,
constexpr double steady_l2_bytes = 75.8;  // and when the blocks are persistent.
constexpr double load_latency = 456;
constexpr double held_stages = 0.998;       // Of a ring, which are being read and not filled.
constexpr double early_slice = 0.5;         // What handing slices over singly gives back.
constexpr double spare_weight = 0.744;      // And a spare buffer for the weight.
constexpr double lockstep = 0.0106;         // What a block loses to each other that shares its loads.
constexpr double ragged_turn = 1.46;        // What a last turn with few blocks costs, of the part that it leaves empty.
constexpr double power_share = 0.0748;      // At the power limit, what the card's mean time on its pipes stretches by,
constexpr double power_l2_byte = 0.000759;  // and what a byte from L2 adds to it.

constexpr double wgmma_token = 0.286;     // An instruction's time for each token,
constexpr double wgmma_start = 11.1;      // and for reading A.
constexpr double unpacked_token = 0.359;  // The same for a quantized weight,
constexpr double wgmma_unpack = 25.5;     // whose unpacking overlaps it.
constexpr double fill_byte = 0.00071;     // What arriving data takes from the instructions' shared memory bandwidth.
constexpr double stage_turn = 88.5;       // From one stage's last instruction to the next's first.
constexpr double record_turn = 102;
constexpr double promotion = 0.9;  // For each accumulator and stage.

constexpr double mma_fragment = 2.8;  // An instruction's share of a multiprocessor's time.
constexpr double mma_unpack = 2.45;
constexpr double mma_byte = 9.25e-05;
constexpr double mma_turn = 147;

constexpr double launch = 1080;
constexpr double mma_launch = 870;
constexpr double late_start = 206;  // When there is no room to start beside the previous kernel.
constexpr double pile_up = 872;     // When blocks could leave a whole multiprocessor's places empty.
constexpr double flood = 692;  // Some blocks fall behind, by this for each 100 KB that a multiprocessor has in flight.
constexpr double block_start = 3420;
constexpr double second_turn = 389;  // Waiting blocks keep the next kernel from starting early.
constexpr double split_finish = 71.6;
constexpr double inbox_byte = 0.0441;      // For each that a block receives from its cluster.
constexpr double written_output = 0.0551;  // For each sum of a tile that is stored plainly,
constexpr double general_output = 0.12;    // or that takes the general epilogue.
constexpr double chunked_output = 0.107;
constexpr double slot_wait = 0.0119;  // For each sum that finds no free slot.
}  // namespace rate

/// Resources that are nearly as scarce as the scarcest delay it too, and more so with a low power.
double soft_max(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

/// What one block of a kernel costs.
struct Block {
  int depth = 1;      ///< Slices in a stage.
  double busy = 0;    ///< A stage's time on the pipes that all of a multiprocessor's blocks share.
  double chain = 0;   ///< A stage's time when the block has them to itself.
  double ahead = 0;   ///< How many stages are on their way.
  double finish = 0;  ///< The epilogue's.
};

class Model {
 public:
  Model(const Config& config, const Problem& problem, const Hardware& hardware)
      : config_(config), problem_(problem), hardware_(hardware) {}

  [[nodiscard]] double nanoseconds() const {
    const Block block = config_.family == Family::mma ? mma_block() : hopper_block();
    const bool is_wide = config_.family == Family::wide;
    const Occupancy occupancy = occupancy_of(config_, problem_, hardware_);
    // These count one multiprocessor's blocks.
    const double resident = occupancy.resident, busiest = static_cast<double>(occupancy.busiest);
    const double mean =
        static_cast<double>(problem_.steps(config_)) * config_.cluster_size() / hardware_.multiprocessors;
    const double idle = 1 - mean / busiest, full_turns = std::max(busiest / resident, 1.0);
    const double turns = full_turns + rate::ragged_turn * (std::ceil(full_turns) - full_turns);
    const double stages = std::ceil(static_cast<double>(problem_.slices) / block.depth / config_.split);

    const double waiting = (rate::load_latency + block.chain) / block.ahead;
    const double restarts = is_wide ? 0 : (turns - 1) * rate::block_start + (turns > 1 ? rate::second_turn : 0);
    const double in_step = 1 + rate::lockstep * (config_.cluster_features * config_.cluster_tokens - 1);
    const double on_chip =
        in_step * stages * soft_max(4, {busiest * block.busy, turns * block.chain, turns * waiting}) + restarts +
        (turns - 1) * block.finish;
    const double fetched =
        block.depth * (weight_bytes() / config_.cluster_tokens + x_bytes() / config_.cluster_features);
    const double l2 = mean * stages * fetched / (is_wide ? rate::steady_l2_bytes : rate::l2_bytes);
    const double power = mean * stages * (rate::power_share * block.busy + rate::power_l2_byte * fetched);
    const double memory = memory_time() * (1 + rate::uneven_memory * idle);

    const double in_flight =
        std::min(mean, resident) * std::min<double>(config_.stages, stages) * block.depth * weight_bytes();
    const double stragglers = rate::flood * in_flight / 1e5 / std::ceil(full_turns) +
                              (resident == busiest && resident > 1 ? rate::pile_up * idle : 0);
    const double start = rate::launch + (config_.family == Family::mma ? rate::mma_launch : 0) +
                         (resident < 2 * mean ? rate::late_start : 0);
    return start + soft_max(3, {on_chip, l2, memory, power}) + stragglers + block.finish;
  }

 private:
  /// A block's, for one slice.
  [[nodiscard]] double weight_bytes() const { return weight_bytes(config_.tile_features); }
  [[nodiscard]] double x_bytes() const {
    const auto tokens = static_cast<double>(problem_.tokens);
    return slice_bytes * tokens / std::ceil(tokens / config_.tile_tokens);
  }

  [[nodiscard]] double weight_bytes(double features) const {
    const Format format = problem_.format;
    const double metadata =
        format.metadata_bytes(RecordLayout::rows, slices_per_record) / double{RecordLayout::rows * slices_per_record};
    return features * (metadata + (format.is_quantized() ? 0 : slice_value_bytes));
  }

  [[nodiscard]] double sums() const { return config_.tile_features * config_.tile_tokens; }

  [[nodiscard]] double memory_time() const {
    const double bytes =
        weight_bytes(static_cast<double>(problem_.weights * problem_.features)) * static_cast<double>(problem_.slices);
    return 1000 * bytes / (rate::memory_efficiency * hardware_.memory_bytes_per_microsecond);
  }

  [[nodiscard]] double finish(WarpGrid warps) const {
    const double output = problem_.stores_through_tma ? rate::written_output : rate::general_output;
    return output * sums() +
           (config_.split > 1 ? rate::split_finish + rate::inbox_byte * warps.inbox_bytes(config_.split) : 0);
  }

  [[nodiscard]] Block hopper_block() const {
    const Format format = problem_.format;
    const bool is_wide = config_.family == Family::wide;
    const HopperTile tile =
        *(is_wide ? find_tile(wide_tiles, config_, format) : find_tile(narrow_tiles, config_, format));
    const double instructions = 2 * tile.depth * tile.bands();
    const double each = tile.is_quantized ? std::hypot(rate::unpacked_token * tile.tokens, rate::wgmma_unpack)
                                          : rate::wgmma_token * tile.tokens + rate::wgmma_start;
    const double turn = (tile.is_quantized ? rate::record_turn : rate::stage_turn) +
                        (problem_.promotes ? rate::promotion * tile.accumulators() : 0);
    Block block{
        .depth = tile.depth,
        .busy = tile.consumers() * instructions * each + rate::fill_byte * tile.depth * (weight_bytes() + x_bytes()),
        .chain = instructions * each + turn * tile.handovers(),
        .ahead = config_.stages + (tile.has_spare_weight() ? rate::spare_weight : 0) +
                 (tile.handovers() > 1 ? rate::early_slice : 0) - rate::held_stages,
        .finish = finish(tile.warps())};
    if (is_wide && problem_.stores_through_tma) {
      const int slots = tile.consumers() * wide_slots(tile, format, config_.stages, hardware_.shared_bytes_per_block);
      block.finish = rate::chunked_output * sums() +
                     rate::slot_wait * std::max(sums() - slots * chunk::features * chunk::tokens, 0.0);
    }
    return block;
  }

  [[nodiscard]] Block mma_block() const {
    const MmaTile tile = *find_tile(mma_tiles, config_, problem_.format);
    const double operands = 2.0 * tile.depth() * tile.features / 16;
    const double busy = operands * (rate::mma_fragment * tile.tokens / 8 +
                                    (tile.is_quantized ? rate::mma_unpack * tile.token_warps : 0)) +
                        rate::mma_byte * tile.depth() * (weight_bytes() + x_bytes());
    return {tile.depth(), busy, busy + rate::mma_turn, config_.stages - rate::held_stages, finish(tile.warps())};
  }

  const Config& config_;
  const Problem& problem_;
  const Hardware& hardware_;
};

/// Each token of a tile costs a read of shared memory for each kept value, and staging x costs about as much again.
double fp32_nanoseconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  const double waves = std::ceil(static_cast<double>(problem.steps(config)) / hardware.multiprocessors);
  return rate::launch + waves * static_cast<double>(problem.slices) * (20 + 5 * config.tile_tokens);
}

struct Cut {
  std::int64_t tail_tokens = 0;
  double nanoseconds = 0;
};

Cut best_cut(const Config& config, const Problem& problem, const Hardware& hardware) {
  const Cut whole{0, Model(config, problem, hardware).nanoseconds()};
  if (config.family != Family::wide || problem.batches > 1 ||
      hardware.resident_clusters[tail_config.cluster_size()] == 0)
    return whole;
  Problem head = problem, tail = problem;
  head.tokens = 1;
  const std::int64_t steps_across = head.steps(config), wave = hardware.resident_clusters.at(config.cluster_size());
  head.tokens = problem.steps(config) / wave * wave / steps_across * config.tile_tokens * config.cluster_tokens;
  tail.tokens -= head.tokens;
  if (head.tokens == 0 || tail.tokens <= 0) return whole;
  const Cut cut{tail.tokens,
                Model(config, head, hardware).nanoseconds() + Model(tail_config, tail, hardware).nanoseconds()};
  return cut.nanoseconds < whole.nanoseconds ? cut : whole;
}

}  // namespace

double estimate_microseconds(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (config.family == Family::fp32) return fp32_nanoseconds(config, problem, hardware) / 1000;
  return best_cut(config, problem, hardware).nanoseconds / 1000;
}

std::int64_t tail_tokens(const Config& config, const Problem& problem, const Hardware& hardware) {
  return best_cut(config, problem, hardware).tail_tokens;
}

}  // namespace spmul::cuda
