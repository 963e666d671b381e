// The kernels that prune, check, pack and expand operands. The queue's GPU must be the current one.
#pragma once

#include "cuda/runtime.hpp"

namespace spmul::cuda {

void launch_prune(Queue queue, const View& weight, const View& pruned, Pattern pattern, PruneMethod method);
void launch_quantize_rows(Queue queue, const RowQuantization& call);
void launch_apply_mask(Queue queue, const View& weight, const View& mask, const View& masked);
/// call.overfull must have been reset.
void launch_pack_both_ways(Queue queue, const TwoWayPacking& call);

/// A status must be reset before a kernel reports a bad group to it.
void reset_status(Queue queue, PatternStatus status);
void launch_check(Queue queue, const View& weight, Pattern pattern, PatternStatus status);
/// Returns the first bad group. If there is none and `packed` is given, the weight has been compressed too.
std::int64_t check_and_wait(Queue queue, const View& weight, Pattern pattern, const PackedView* packed);

// Each format's file defines these. `checked`, if given, is the first_group of an earlier check on the same queue.
// Nothing is then written unless the weight was good.
void launch_compress(Queue queue, const View& weight, const TwoFour& packed, PatternStatus status,
                     const std::int64_t* checked);
void launch_expand(Queue queue, const TwoFour& packed, const View& weight);
void launch_compress(Queue queue, const View& weight, const Quantized& packed, PatternStatus status,
                     const std::int64_t* checked);
void launch_expand(Queue queue, const Quantized& packed, const View& weight);

}  // namespace spmul::cuda
