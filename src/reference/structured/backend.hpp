// The meaning of each 2:4 operation, as plain loops over host memory. The tests hold every back end to these.
#pragma once

#include "core/structured/backend.hpp"

namespace spmul::reference {

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method);
std::int64_t first_bad_group(const View& weight, Pattern pattern);

/// Keeps the first nonzeros of a group that has too many.
void compress(const View& weight, const PackedView& packed);
void to_dense(const PackedView& packed, const View& weight);

void pack_both_ways(const TwoWayPacking& call);
void apply_mask(const View& weight, const View& mask, const View& masked);

/// Sums in fp64, and rounds once.
void multiply(const Product& product);

}  // namespace spmul::reference
