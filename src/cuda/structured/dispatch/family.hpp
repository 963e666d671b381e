// What a family of kernels gives to the table in choice.cpp, and the parts that families are made from.
#pragma once

#include "cuda/structured/dispatch/choice.hpp"
#include "cuda/structured/tile.hpp"

namespace spmul::cuda {

struct KernelFamily {
  Family id;
  const char* name;
  Kernel option;     ///< The value that asks for this family alone, or automatic if none does.
  bool is_fallback;  ///< It is tried only if no family before it in the table has a candidate.

  /// Lists the configurations that are not plainly wasteful. Those that cannot run are dropped afterwards.
  std::vector<Config> (*candidates)(const Problem& problem);
  bool (*can_run)(const Config& config, const Problem& problem);
  Choice (*estimate)(const Config& config, const Problem& problem);
  void (*launch)(Queue queue, const Product& product, const Choice& choice);
  /// Says why a fallback was needed.
  std::string (*reason)(const Problem& problem) = nullptr;
};

extern const KernelFamily narrow_family, wide_family, ping_pong_family, mma_family, fp32_family;

constexpr bool is_between(int value, int least, int most) { return least <= value && value <= most; }

/// Calls visit(tile) for the tiles that suit a problem. A tile of fewer than 64 tokens does not if the weight would be
/// read more than 8 times, unless it is gated, for which a small card may hold no other. Nor does any tile if a smaller
/// one with as many features holds all the tokens.
template <class Tile, std::size_t Count, class Visit>
void for_each_suitable_tile(const std::array<Tile, Count>& tiles, Family family, const Problem& problem, Visit visit) {
  const auto reads = [&](int tokens) { return problem.strips(tokens) / problem.strips(INT32_MAX); };
  for (const Tile& tile : tiles) {
    const auto would_do = [&](const Tile& other) {
      return other.serves(family, problem.weight) && other.features == tile.features && other.tokens < tile.tokens &&
             other.tokens >= problem.tokens;
    };
    if (!tile.serves(family, problem.weight) ||
        (tile.tokens < 64 && reads(tile.tokens) > 8 && !problem.weight.is_gated))
      continue;
    // The smaller tile may be unable to transpose x.
    if (problem.input == Problem::Input::tokens_contiguous || std::ranges::none_of(tiles, would_do)) visit(tile);
  }
}

/// Split-k is of use only while blocks are few. No multiprocessor holds more than 6 of ours.
template <class Visit>
void for_each_split(Config config, const Problem& problem, Visit visit) {
  for (const int split : {1, 2, 3, 4, 6, 8}) {
    config.split = split;
    if (split > 1 && problem.steps(config) * config.cluster_size() > 6 * problem.hardware->multiprocessors) break;
    visit(config);
  }
}

/// How a configuration's blocks share the multiprocessors.
struct Occupancy {
  std::int64_t busiest;  ///< The most blocks that a multiprocessor gets, if they spread evenly.
  int resident;          ///< How many it should hold at once.
  int shared_bytes;      ///< What a block asks for, so that it holds no more.
};

Occupancy occupancy_of(const Config& config, const Problem& problem, int needed_bytes, int blocks_by_registers);

/// What one block of a pipelined kernel costs, in nanoseconds.
struct BlockCost {
  int depth = 1;      ///< The slices in a stage.
  double busy = 0;    ///< A stage's time on the units that all of a multiprocessor's blocks share.
  double chain = 0;   ///< A stage's time when the block has those units to itself.
  double ahead = 0;   ///< How many stages are being loaded.
  double finish = 0;  ///< The epilogue's time.
  double launch = 0;  ///< What this kernel adds to a launch.
  bool is_persistent = false;
  bool hides_finish = false;  ///< Its epilogue overlaps the next tile's products.
};

/// The bytes of weight and x that a block loads for one slice.
double slice_load_bytes(const Config& config, const Problem& problem);
/// The time that a tile's activation and addend take, however it is stored.
double arithmetic_finish_nanoseconds(const Problem& problem, WarpGrid warps);
/// How many results a tile has.
int outputs_of(const Problem& problem, WarpGrid warps);
/// The time of split-k's reduction and of an epilogue that stores from registers.
double finish_nanoseconds(const Config& config, const Problem& problem, WarpGrid warps);
double product_nanoseconds(const Config& config, const Problem& problem, Occupancy occupancy, const BlockCost& block);

}  // namespace spmul::cuda
