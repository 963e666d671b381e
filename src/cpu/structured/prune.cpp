// Pruning a weight, and checking its pattern.
#include <atomic>
#include <limits>

#include "cpu/structured/region.hpp"

namespace spmul::cpu {

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method) {
  const GroupKernels kernels = kernels_of(instruction_set()).groups(weight.type, pattern);
  for_each_region(weight, weight.rows, [&](const Region& region) {
    RegionCopy copy;
    copy.read(weight, region);
    if (method == PruneMethod::tile) {
      for (int r = 0; r < region.rows; r += group_size_of(pattern)) {
        kernels.prune_tile(copy[r], RegionCopy::stride / size_of(weight.type), region.groups(pattern));
      }
    } else {
      for (int r = 0; r < region.rows; ++r) kernels.prune_strip(copy[r], region.groups(pattern));
    }
    copy.write(pruned, region);
  });
}

std::int64_t first_bad_group(const View& weight, Pattern pattern) {
  const GroupKernels kernels = kernels_of(instruction_set()).groups(weight.type, pattern);
  constexpr std::int64_t none = std::numeric_limits<std::int64_t>::max();
  std::atomic<std::int64_t> first = none;
  for_each_region(weight, weight.rows, [&](const Region& region) {
    const std::int64_t corner = (region.batch * weight.rows + region.row) * weight.cols + region.col;
    if (corner > first) return;
    RegionCopy copy;
    copy.read(weight, region);
    for (int r = 0; r < region.rows; ++r) {
      const std::int64_t group = kernels.first_bad(copy[r], region.groups(pattern));
      if (group == region.groups(pattern)) continue;
      const std::int64_t found = corner + r * weight.cols + group * group_size_of(pattern);
      for (std::int64_t seen = first; found < seen && !first.compare_exchange_weak(seen, found);) {
      }
      return;
    }
  });
  return first == none ? no_bad_group : first.load();
}

}  // namespace spmul::cpu
