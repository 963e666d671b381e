// Launchers of the 2:4 kernels. The queue's GPU is the current one.
#pragma once

#include "cuda/runtime.hpp"
#include "cuda/structured/dispatch/choice.hpp"

namespace spmul::cuda {

void launch_narrow(Queue queue, const Product& product, const Config& config, const Hardware& hardware);
void launch_wide(Queue queue, const Product& product, const Config& config, const Hardware& hardware);
void launch_mma(Queue queue, const Product& product, const Config& config, const Hardware& hardware);
void launch_fp32(Queue queue, const Product& product, const Config& config, const Hardware& hardware);

inline void launch_product(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  switch (config.family) {
    case Family::narrow: return launch_narrow(queue, product, config, hardware);
    case Family::wide: return launch_wide(queue, product, config, hardware);
    case Family::mma: return launch_mma(queue, product, config, hardware);
    default: return launch_fp32(queue, product, config, hardware);
  }
}

/// Whether the code that this GPU runs was compiled for clusters and overlapped launches.
bool mma_kernel_has_hopper_features();

/// How many clusters of `size` blocks such a GPU holds at once, when a block fills a multiprocessor.
int count_resident_clusters(int size, const Card& card);

void launch_prune(Queue queue, const View& weight, const View& pruned, Pattern pattern, PruneMethod method);

/// These two lower a status that has been reset.
void launch_check(Queue queue, const View& weight, Pattern pattern, PatternStatus status);
/// Writes nothing if `veto` is given and holds a bad group.
void launch_compress(Queue queue, const View& weight, const PackedView& packed, PatternStatus status,
                     const std::int64_t* veto);

void launch_expand(Queue queue, const PackedView& packed, const View& weight);

}  // namespace spmul::cuda
