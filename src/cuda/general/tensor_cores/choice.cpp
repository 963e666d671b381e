#include "cuda/general/tensor_cores/choice.hpp"

#include <cmath>

#include "core/error.hpp"
#include "cuda/structured/job.hpp"

namespace spmul::general::device::bitmap {
namespace {

using cuda::Hardware;

/// Enough tokens that more would not change which kernel is faster.
constexpr std::int64_t many_tokens = 4096;

// Microseconds on Hopper. Those for a slice, an entry or a tile are of one multiprocessor.
constexpr double launch = 0.5, split_finish = 0.3, split_part_token = 0.008;
constexpr double element_decode = 0.27, pair_decode = 0.17, slice_token = 0.0016, slice_latency = 0.09;
constexpr double tile_start = 1.7, tile_token = 0.012;
constexpr double csr_launch = 3, csr_vector_entry = 0.00035, csr_entry = 0.0009, csr_entry_token = 0.00003;
constexpr double pack_launches = 10, pack_tile = 1.5;
constexpr double copy_launch = 2;
constexpr double memory_efficiency = 0.9;

double memory_time(std::int64_t bytes, const Hardware& hardware) {
  return static_cast<double>(bytes) / (memory_efficiency * hardware.memory_bytes_per_microsecond);
}

double share_of(std::int64_t count, const Hardware& hardware) {
  return static_cast<double>(count) / hardware.multiprocessors;
}

double copy_time(const Problem& problem, const Hardware& hardware) {
  return copy_launch + memory_time(3 * problem.a.cols * problem.tokens * value_bytes, hardware);
}

double kernel_time(const Problem& problem, Config config, const Hardware& hardware) {
  const std::int64_t clusters = count_strips(problem.a) * ceil_div(problem.tokens, config.tokens);
  const auto blocks = static_cast<double>(ceil_div(clusters, hardware.resident_clusters.at(config.split)));
  const double waves = std::ceil(blocks / resident_blocks(config.tokens));
  const auto slices = static_cast<double>(ceil_div(count_slices(problem.a), config.split));
  const Unit unit = unit_for(problem.a);
  const double decode = unit == Unit::pair ? pair_decode : element_decode;
  // Decoding and the multiply share the bandwidth of shared memory, so their times add up.
  const double work =
      slices * std::max(blocks * (decode + slice_token * config.tokens), waves * (decode + slice_latency));
  const double memory = memory_time(most_bytes(problem.a, unit), hardware);
  const double finish =
      tile_start + tile_token * config.tokens +
      (config.split > 1 ? split_finish + split_part_token * config.split *
                                             static_cast<double>(std::min<std::int64_t>(problem.tokens, config.tokens))
                        : 0);
  // Where the two are close, a block also waits for its loads.
  return launch + std::pow(std::pow(work, 4) + std::pow(memory, 4), 0.25) + waves * finish;
}

double bitmap_time(const Problem& problem, Config config, const Hardware& hardware) {
  double time = kernel_time(problem, config, hardware);
  if (!problem.has_aligned_tokens) time += copy_time(problem, hardware);
  if (problem.must_pack) {
    time += pack_launches + pack_tile * share_of(count_tiles(problem.a), hardware);
  }
  return time;
}

double csr_time(const Problem& problem, const Hardware& hardware) {
  const double entries = share_of(problem.a.entries + problem.a.rows, hardware);
  if (problem.tokens == 1) return csr_launch + entries * csr_vector_entry;
  return csr_launch + entries * (csr_entry + csr_entry_token * static_cast<double>(problem.tokens)) +
         (problem.has_aligned_rows ? 0 : copy_time(problem, hardware));
}

Verdict compare(const Problem& problem, const Hardware& hardware) {
  const Config config = fastest_config(problem, hardware);
  const double bitmap = bitmap_time(problem, config, hardware), csr = csr_time(problem, hardware);
  return {bitmap < csr ? Verdict::faster : Verdict::slower, config, bitmap, csr};
}

}  // namespace

Problem Problem::of(const Csr& a, const View& b, bool must_pack) {
  return {a, b.cols, b.has_aligned_rows(16) && b.cols % 8 == 0, cuda::tma_can_address(b.transposed()), must_pack};
}

Config fastest_config(const Problem& problem, const Hardware& hardware) {
  Config best;
  double least = INFINITY;
  const auto most_split = std::min<std::int64_t>(Hardware::max_cluster, count_slices(problem.a));
  for (const int tokens : tile_tokens) {
    for (int split = 1; split <= most_split && hardware.resident_clusters.at(split) > 0; ++split) {
      if (const double time = kernel_time(problem, {tokens, split}, hardware); time < least) {
        least = time;
        best = {tokens, split};
      }
    }
    if (tokens >= problem.tokens) break;
  }
  return best;
}

Verdict judge(const Problem& problem, const Hardware& hardware) {
  const Csr& a = problem.a;
  if (!hardware.is_hopper()) return {Verdict::other_card};
  // Below one entry in 25, the form would take much more memory than the matrix itself.
  if (density_of(a) < 0.04) return {Verdict::too_sparse};
  const Problem wide{.a = a, .tokens = many_tokens, .has_aligned_rows = true, .has_aligned_tokens = false};
  if (compare(wide, hardware).reason == Verdict::slower) return {Verdict::too_small};
  return compare(problem, hardware);
}

std::string describe(const Verdict& verdict, bool must_pack) {
  const auto about = [](double microseconds) { return concat("about ", std::llround(microseconds), " us"); };
  const std::string bitmap = about(verdict.bitmap_microseconds) + (must_pack ? " with packing" : "");
  switch (verdict.reason) {
    case Verdict::other_card: return "csr: the kernel for tensor cores needs a Hopper card";
    case Verdict::too_sparse: return "csr: the matrix has too few entries for a bitmap";
    case Verdict::too_small: return "csr: the matrix is too small to gain from tensor cores";
    case Verdict::slower:
      return concat("csr: it should take ", about(verdict.csr_microseconds), ", and the tensor cores ", bitmap);
    default:
      return concat("bitmap on tensor cores, tiles of ", strip_rows, " x ", verdict.config.tokens, ", split-k ",
                    verdict.config.split, ": it should take ", bitmap, ", and csr ", about(verdict.csr_microseconds));
  }
}

}  // namespace spmul::general::device::bitmap
