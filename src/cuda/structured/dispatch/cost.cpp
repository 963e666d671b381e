// The cost model. A product takes as long as its scarcest resource: memory, L2, power, a multiprocessor's units, or the
// latency of a block's chain of stages. Starting and finishing come on top.
#include <cmath>

#include "cuda/structured/dispatch/family.hpp"

namespace spmul::cuda {
namespace {

/// Resources that are nearly as scarce as the scarcest delay it too, and more so with a low power.
double soft_max(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

/// These two give the bytes of one slice.
double weight_bytes(const Problem& problem, double features) {
  return features * (problem.weight.slice_row_bits / 8.0 + problem.weight.staging.value_bytes);
}
double x_bytes(const Config& config, const Problem& problem) {
  if (problem.is_grouped) return slice_bytes * config.tile_tokens;
  const auto tokens = static_cast<double>(problem.tokens);
  return slice_bytes * tokens / std::ceil(tokens / config.tile_tokens);
}

}  // namespace

Occupancy occupancy_of(const Config& config, const Problem& problem, int needed_bytes, int blocks_by_registers) {
  const Hardware& hardware = *problem.hardware;
  const int cluster = config.cluster_size();
  const int fitting = std::min(blocks_by_registers, hardware.blocks_that_fit(needed_bytes));
  const std::int64_t blocks = problem.steps(config) * cluster;

  // Large clusters leave some multiprocessors idle. If their blocks can double up, they leave no more than clusters
  // of 3.
  int usable = cluster == 1 ? hardware.multiprocessors : hardware.resident_clusters.at(cluster) * cluster;
  if (fitting > 1 && blocks > usable) usable = std::max(usable, 3 * hardware.resident_clusters[3]);
  const std::int64_t busiest = ceil_div(blocks, usable);

  // Blocks that start while the previous kernel's are resident pile up wherever those end first. Unless there is room
  // for both kernels, a multiprocessor is kept from taking more than its share.
  const bool would_pile_up = hardware.has_clusters() && busiest < fitting && fitting < 2 * busiest;
  if (!would_pile_up) return {busiest, fitting, needed_bytes};
  const auto share = static_cast<int>(busiest);
  return {busiest, share, std::max(needed_bytes, hardware.bytes_to_fit_only(share))};
}

double slice_load_bytes(const Config& config, const Problem& problem) {
  return weight_bytes(problem, config.tile_features) + x_bytes(config, problem);
}

int outputs_of(const Problem& problem, WarpGrid warps) {
  return warps.features * warps.tokens / (problem.weight.is_gated ? 2 : 1);
}

double arithmetic_finish_nanoseconds(const Problem& problem, WarpGrid warps) {
  const Rates& rate = problem.hardware->rates;
  return outputs_of(problem, warps) *
         ((problem.output.activates ? rate.activation : 0) + (problem.output.has_addend ? rate.addend : 0));
}

double finish_nanoseconds(const Config& config, const Problem& problem, WarpGrid warps) {
  const Rates& rate = problem.hardware->rates;
  return (problem.output.is_plain ? rate.plain_output : rate.general_output) * outputs_of(problem, warps) +
         arithmetic_finish_nanoseconds(problem, warps) +
         (config.split > 1 ? rate.split_finish + rate.split_k_byte * warps.split_k_bytes(config.split) : 0);
}

double product_nanoseconds(const Config& config, const Problem& problem, Occupancy occupancy, const BlockCost& block) {
  const Hardware& hardware = *problem.hardware;
  const Rates& rate = hardware.rates;
  // These three count one multiprocessor's blocks.
  const double resident = occupancy.resident, busiest = static_cast<double>(occupancy.busiest);
  const double mean = static_cast<double>(problem.steps(config)) * config.cluster_size() / hardware.multiprocessors;
  const double idle = 1 - mean / busiest, full_waves = std::max(busiest / resident, 1.0);
  const double waves = full_waves + rate.ragged_wave * (std::ceil(full_waves) - full_waves);
  const double stages = std::ceil(static_cast<double>(problem.slices) / block.depth / config.split);

  const double waiting = (rate.load_latency + block.chain) / block.ahead;
  const double restarts = block.is_persistent ? 0 : (waves - 1) * rate.block_start + (waves > 1 ? rate.second_wave : 0);
  const double in_step = 1 + rate.lockstep * (config.cluster_features * config.cluster_tokens - 1);
  const double multiplying =
      in_step * stages * soft_max(4, {busiest * block.busy, waves * block.chain, waves * waiting});
  const double finishing = (waves - 1) * block.finish;
  // Each of two warpgroups that take turns still multiplies and finishes half the tiles, one after the other.
  const double on_chip =
      restarts + (block.hides_finish ? std::max(multiplying, (multiplying + finishing) / 2) : multiplying + finishing);

  const double tile_weight = weight_bytes(problem, config.tile_features);
  const double fetched =
      block.depth * (tile_weight / config.cluster_tokens + x_bytes(config, problem) / config.cluster_features);
  const double l2 = mean * stages * fetched / (block.is_persistent ? rate.steady_l2_bytes : rate.l2_bytes);
  const double power = mean * stages * (rate.power_share * block.busy + rate.power_l2_byte * fetched);
  const double all_weights = weight_bytes(problem, problem.weights_read() * static_cast<double>(problem.features)) *
                             static_cast<double>(problem.slices);
  const double memory = 1000 * all_weights / (rate.memory_efficiency * hardware.memory_bytes_per_microsecond) *
                        (1 + rate.uneven_memory * idle);

  const double in_flight =
      std::min(mean, resident) * std::min<double>(config.stages, stages) * block.depth * tile_weight;
  const double stragglers = rate.stragglers * in_flight / 1e5 / std::ceil(full_waves) +
                            (resident == busiest && resident > 1 ? rate.pile_up * idle : 0);
  const double start = rate.launch + block.launch + (resident < 2 * mean ? rate.late_start : 0);
  return start + soft_max(3, {on_chip, l2, memory, power}) + stragglers + block.finish;
}

}  // namespace spmul::cuda
