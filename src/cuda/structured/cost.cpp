// A product takes as long as its scarcest resource: memory, L2, power, a multiprocessor's pipes, or the latency of a
// block's chain of stages. Starting and finishing come on top.
#include "cuda/structured/cost.hpp"

#include <cmath>

namespace spmul::cuda {
namespace {

// Fitted to rank configurations on an H100, so a rate also stands for whatever goes with it. Times are in nanoseconds,
// and what scales with the card is relative to its properties.
namespace rate {
constexpr double memory_efficiency = 1.01;
constexpr double flood_slowdown = 0.0311;  // Memory's, for each 100 KB that a multiprocessor has in flight.
constexpr double l2_bytes = 44;            // A nanosecond, for each multiprocessor of the card,
constexpr double steady_l2_bytes = 52;     // and when the blocks are persistent.
constexpr double inflow_bytes = 174;       // A nanosecond, into one multiprocessor.
constexpr double load_latency = 560;
constexpr double held_stages = 0.867;  // Of a ring, which are being read and not filled.
constexpr double early_slice = 0.104;  // What handing slices over singly gives back.
constexpr double spare_weight = 0.5;   // And a spare buffer for the weight.
constexpr double multicast_latency = 160;
constexpr double crowding = 1.27;         // Blocks do not spread evenly when the previous kernel's are still resident.
constexpr double ragged_turn = 2.14;      // What a last turn with few blocks costs, of the part that it leaves empty.
constexpr double power_share = 0.335;     // At the power limit, what the card's mean time on its pipes stretches by,
constexpr double power_l2_byte = 0.0015;  // and what a byte from L2 adds to it.

constexpr double wgmma_token = 0.32;   // An instruction's time for each token,
constexpr double wgmma_start = 11;     // and for reading A,
constexpr double wgmma_unpack = 20.3;  // or for unpacking it.
constexpr double fill_byte = 0.002;    // What arriving data takes from the instructions' shared memory bandwidth.
constexpr double stage_turn = 92.6;    // From one stage's last instruction to the next's first.
constexpr double record_turn = 132;
constexpr double promotion = 0.9;  // For each accumulator and stage.

constexpr double mma_fragment = 3.09;  // An instruction's share of a multiprocessor's time.
constexpr double mma_unpack = 2.45;
constexpr double mma_byte = 0.00133;
constexpr double mma_turn = 152;

constexpr double launch = 2400;
constexpr double mma_launch = 597;
constexpr double cluster_launch = 84.7;  // For each doubling of a cluster.
constexpr double block_start = 8420;
constexpr double second_turn = 1340;  // Waiting blocks keep the next kernel from starting early.
constexpr double split_finish = 220;
constexpr double staged_output = 0.241;      // For each sum that a block stages.
constexpr double finished_output = 0.00834;  // For each that it finishes.
constexpr double chunked_output = 0.02;
constexpr double slot_wait = 0.035;  // For each sum that finds no free slot.
}  // namespace rate

/// Resources that are nearly as scarce as the scarcest delay it too.
double soft_max(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += (time * time * time) * (time * time * time);
  return std::cbrt(std::sqrt(sum));
}

/// What one block of a kernel costs.
struct Block {
  int depth = 1;      ///< Slices in a stage.
  double busy = 0;    ///< A stage's time on the pipes that all of a multiprocessor's blocks share.
  double chain = 0;   ///< A stage's time when the block has them to itself.
  double ahead = 0;   ///< How many stages are on their way.
  double finish = 0;  ///< The epilogue's.
  int most_resident = 1;
};

class Model {
 public:
  Model(const Config& config, const Problem& problem, const Hardware& hardware)
      : config_(config), problem_(problem), hardware_(hardware) {}

  [[nodiscard]] double nanoseconds() const {
    const Block block = config_.family == Family::mma ? mma_block() : hopper_block();
    const int cluster = config_.cluster_size();
    const double blocks = static_cast<double>(problem_.steps(config_)) * cluster, all = hardware_.multiprocessors;
    const double resident =
        std::min(block.most_resident, hardware_.blocks_that_fit(shared_bytes_of(config_, problem_.format)));
    const double stages = std::ceil(static_cast<double>(problem_.slices) / block.depth / config_.split);

    const double busiest = std::ceil(blocks / usable_multiprocessors(blocks, resident > 1));
    const double turns = std::max(busiest / resident, 1.0) +
                         rate::ragged_turn * (std::ceil(busiest / resident) - std::max(busiest / resident, 1.0));
    const double load = busiest + (resident > busiest ? rate::crowding * blocks / all / busiest : 0);

    const double stage_bytes = block.depth * (weight_bytes() + x_bytes());
    const double latency =
        rate::load_latency + (config_.cluster_features * config_.cluster_tokens > 1 ? rate::multicast_latency : 0);
    const double on_chip = stages * soft_max({load * block.busy, busiest * stage_bytes / rate::inflow_bytes,
                                              turns * block.chain, turns * (latency + block.chain) / block.ahead});
    const double fetched =
        block.depth * (weight_bytes() / config_.cluster_tokens + x_bytes() / config_.cluster_features);
    const double l2 =
        blocks / all * stages * fetched / (config_.family == Family::wide ? rate::steady_l2_bytes : rate::l2_bytes);
    const double power = blocks / all * stages * (rate::power_share * block.busy + rate::power_l2_byte * fetched);
    const double in_flight = std::min(blocks / all, resident) * config_.stages * block.depth * weight_bytes();
    const double memory = memory_time() * (1 + rate::flood_slowdown * in_flight / 1e5);

    const double start = rate::launch + rate::cluster_launch * std::log2(cluster) +
                         (config_.family == Family::mma ? rate::mma_launch : 0);
    const double restarts =
        config_.family == Family::wide ? 0 : (turns - 1) * rate::block_start + (turns > 1 ? rate::second_turn : 0);
    return start + soft_max({on_chip + restarts + (turns - 1) * block.finish, l2, memory, power}) + block.finish;
  }

 private:
  /// Clusters leave some idle, and fewer when their blocks can double up.
  [[nodiscard]] double usable_multiprocessors(double blocks, bool can_double_up) const {
    const int cluster = config_.cluster_size();
    if (cluster == 1) return hardware_.multiprocessors;
    const int singly = hardware_.resident_clusters.at(cluster) * cluster;
    return can_double_up && blocks > singly ? std::max(singly, 3 * hardware_.resident_clusters[3]) : singly;
  }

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

  [[nodiscard]] double staged_finish(int copies) const {
    return (rate::staged_output * copies + rate::finished_output / config_.split) * sums() +
           (config_.split > 1 ? rate::split_finish : 0);
  }

  [[nodiscard]] Block hopper_block() const {
    const Format format = problem_.format;
    const bool is_wide = config_.family == Family::wide;
    const HopperTile tile =
        *(is_wide ? find_tile(wide_tiles, config_, format) : find_tile(narrow_tiles, config_, format));
    const double instructions = 2 * tile.depth * tile.bands(), streaming = rate::wgmma_token * tile.tokens;
    const double each = tile.is_quantized ? std::hypot(streaming, rate::wgmma_unpack) : streaming + rate::wgmma_start;
    const double turn = (tile.is_quantized ? rate::record_turn : rate::stage_turn) +
                        (problem_.promotes ? rate::promotion * tile.accumulators() : 0);
    Block block{
        .depth = tile.depth,
        .busy = tile.consumers() * instructions * each + rate::fill_byte * tile.depth * (weight_bytes() + x_bytes()),
        .chain = instructions * each + turn * tile.handovers(),
        .ahead = config_.stages + (tile.has_spare_weight() ? rate::spare_weight : 0) +
                 (tile.handovers() > 1 ? rate::early_slice : 0) - rate::held_stages,
        .finish = staged_finish(1),
        .most_resident = is_wide ? 1 : tile.blocks_by_registers()};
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
    return {tile.depth(),
            busy,
            busy + rate::mma_turn,
            config_.stages - rate::held_stages,
            staged_finish(tile.k_warps()),
            tile.blocks_by_registers()};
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
