#include "cuda/structured/dispatch/choice.hpp"

#include <span>

#include "core/error.hpp"
#include "cuda/structured/dispatch/cost.hpp"

namespace spmul::cuda {
namespace {

bool is_between(int value, int least, int most) { return least <= value && value <= most; }

bool can_run_on_hopper(const Config& config, const Problem& problem, const Hardware& hardware) {
  const bool is_narrow = config.family == Family::narrow;
  const HopperTile* tile =
      is_narrow ? find_tile(narrow_tiles, config, problem.format) : find_tile(wide_tiles, config, problem.format);
  if (tile == nullptr || !hardware.is_hopper() || problem.input == Problem::Input::irregular) return false;
  if (problem.input == Problem::Input::tokens_contiguous && !tile->can_transpose()) return false;
  if (problem.promotes && !tile->can_promote()) return false;
  if (!is_between(config.stages, 2, HopperTile::most_stages / tile->handovers()) ||
      !is_between(config.cluster_features, 1, 4) || config.cluster_features == 3 ||
      !is_between(config.cluster_tokens, 1, 2) || !is_between(config.split, 1, is_narrow ? Card::max_cluster : 1)) {
    return false;
  }
  const int cluster = config.cluster_size();
  if (cluster > (is_narrow ? Card::max_cluster : 4) || hardware.resident_clusters.at(cluster) == 0) return false;
  // Each block's share of x must be whole repeats of the swizzle.
  if (tile->tokens % (8 * config.cluster_features) != 0) return false;
  if (shared_bytes_of(config, problem.format) > hardware.shared_bytes_per_block) return false;
  return is_narrow ? config.split <= ceil_div(problem.slices, tile->depth)
                   : problem.stores_through_tma || tile->has_general_epilogue();
}

bool can_run_mma(const Config& config, const Problem& problem, const Hardware& hardware) {
  const MmaTile* tile = find_tile(mma_tiles, config, problem.format);
  if (tile == nullptr || config.cluster_features != 1 || config.cluster_tokens != 1 || config.stages != tile->stages)
    return false;
  return config.split == 1 ||
         (is_between(config.split, 2, Card::max_cluster) && hardware.resident_clusters.at(config.split) > 0 &&
          config.split <= ceil_div(problem.slices, tile->depth()) &&
          shared_bytes_of(config, problem.format) <= hardware.shared_bytes_per_block);
}

/// Collects the configurations that can run a problem and are not plainly wasteful.
class Candidates {
 public:
  Candidates(const Problem& problem, const Hardware& hardware) : problem_(problem), hardware_(hardware) {}

  void add_narrow() {
    for (const HopperTile& tile : narrow_tiles) {
      if (!suits(tile, narrow_tiles)) continue;
      for_each_cluster(Family::narrow, tile, [&](const Config& unsplit) {
        for_each_split(unsplit, [&](Config config) {
          // Little in flight streams best, so short rings are tried too.
          const std::int64_t k_stages = ceil_div(problem_.slices, std::int64_t{tile.depth} * config.split);
          for (const int stages : {2, 3, 4, 5, 6}) {
            config.stages = stages;
            if (!add(config) || stages >= k_stages) break;
          }
        });
      });
    }
  }

  void add_wide() {
    for (const HopperTile& tile : wide_tiles) {
      if (!suits(tile, wide_tiles)) continue;
      for_each_cluster(Family::wide, tile, [&](Config config) {
        // One stage fewer than fits leaves the epilogue more slots.
        int added = 0;
        for (config.stages = HopperTile::most_stages; config.stages >= 2 && added < 2; --config.stages) {
          added += add(config) ? 1 : 0;
        }
      });
    }
  }

  void add_mma() {
    for (const MmaTile& tile : mma_tiles) {
      if (!suits(tile, mma_tiles)) continue;
      for_each_split({Family::mma, tile.features, tile.tokens, 1, tile.stages},
                     [&](const Config& config) { add(config); });
    }
  }

  void add_fp32() {
    for (const Fp32Tile& tile : fp32_tiles) add({Family::fp32, Fp32Tile::features, tile.tokens});
  }

  [[nodiscard]] bool is_empty() const { return found_.empty(); }

  std::vector<Candidate> ranked() && {
    std::ranges::stable_sort(found_, {}, &Candidate::microseconds);
    return std::move(found_);
  }

 private:
  /// Leaves out a tile if a smaller one of as many features holds all the tokens, or if it would cut them very fine.
  template <class Tile, std::size_t Count>
  [[nodiscard]] bool suits(const Tile& tile, const std::array<Tile, Count>& tiles) const {
    const auto is_of_kind = [&](const Tile& other) { return other.is_quantized == problem_.format.is_quantized(); };
    if (!is_of_kind(tile) || (tile.tokens < 64 && problem_.tokens > 8 * tile.tokens)) return false;
    return problem_.input == Problem::Input::tokens_contiguous || std::ranges::none_of(tiles, [&](const Tile& other) {
             return is_of_kind(other) && other.features == tile.features && other.tokens < tile.tokens &&
                    other.tokens >= problem_.tokens;
           });
  }

  bool add(const Config& config) {
    if (!can_run(config, problem_, hardware_)) return false;
    found_.push_back({config, estimate_microseconds(config, problem_, hardware_)});
    return true;
  }

  template <class Visit>
  void for_each_cluster(Family family, const HopperTile& tile, Visit visit) const {
    const bool shares_weight = problem_.tokens > tile.tokens && !tile.is_quantized;
    for (int features = 1; features <= 4 && problem_.features > features / 2 * tile.features; features *= 2) {
      for (int tokens = 1; tokens <= (shares_weight ? 2 : 1); ++tokens) {
        visit(Config{family, tile.features, tile.tokens, 1, 0, features, tokens});
      }
    }
  }

  /// A split is of use only while the blocks are few.
  template <class Visit>
  void for_each_split(Config config, Visit visit) const {
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      config.split = split;
      if (split > 1 && problem_.steps(config) * config.cluster_size() > 6 * std::int64_t{hardware_.multiprocessors})
        break;
      visit(config);
    }
  }

  const Problem& problem_;
  const Hardware& hardware_;
  std::vector<Candidate> found_;
};

const char* name_of(Family family) {
  constexpr std::array names{"cpu", "narrow", "wide", "mma", "fp32"};
  return names.at(static_cast<std::size_t>(family));
}

Family family_of(Kernel kernel) {
  constexpr std::array families{Family::cpu, Family::narrow, Family::wide, Family::mma};
  return families.at(static_cast<std::size_t>(kernel));
}

}  // namespace

bool can_run(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (problem.needs_cuda_cores) {
    return config == Config{Family::fp32, Fp32Tile::features, config.tile_tokens} &&
           find_tile(fp32_tiles, config, problem.format) != nullptr;
  }
  if (config.family == Family::mma) return can_run_mma(config, problem, hardware);
  return (config.family == Family::narrow || config.family == Family::wide) &&
         can_run_on_hopper(config, problem, hardware);
}

std::vector<Candidate> rank_configs(const Problem& problem, const Hardware& hardware) {
  Candidates candidates(problem, hardware);
  const bool is_free = problem.asked == Kernel::automatic;
  if (is_free || problem.asked == Kernel::narrow) candidates.add_narrow();
  if (is_free || problem.asked == Kernel::wide) candidates.add_wide();
  if (candidates.is_empty()) candidates.add_mma();
  candidates.add_fp32();
  return std::move(candidates).ranked();
}

std::string describe(const Config& config) {
  std::string text = concat(name_of(config.family), ", tiles of ", config.tile_features, " features x ",
                            config.tile_tokens, " tokens");
  if (config.stages > 0) text += concat(", ", config.stages, " stages");
  if (config.split > 1) text += concat(", k split ", config.split, " ways");
  if (config.cluster_features * config.cluster_tokens > 1) {
    text += concat(", clusters of ", config.cluster_features, " x ", config.cluster_tokens, " tiles");
  }
  return text;
}

std::string reason_for(const Config& config, const Problem& problem, const Hardware& hardware) {
  if (config.family == Family::fp32) {
    return "tensor cores round fp32 to TF32, and take it only with the 1:2 pattern and the option fast";
  }
  if (config.family == family_of(problem.asked)) return "it was asked for";
  if (config.family != Family::mma) {
    return concat("it has the lowest estimate, ", std::lround(estimate_microseconds(config, problem, hardware)),
                  " us on ", hardware.name);
  }
  if (!hardware.is_hopper()) return "the narrow and wide kernels need a card and a build of compute capability 9.0";
  if (problem.slices == 0) return "there is nothing to sum";
  const bool may_transpose = size_of(problem.format.type) == 2 && !problem.format.is_quantized();
  return concat("with this weight, the narrow and wide kernels need x ",
                may_transpose ? "row- or column-major" : "row-major",
                ", with positive strides and aligned to 16 bytes");
}

}  // namespace spmul::cuda
