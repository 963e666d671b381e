// Prune, check, compress and to_dense on all threads. reference/structured/backend.hpp gives their meaning, bit for
// bit.
#pragma once

#include "core/structured/backend.hpp"

namespace spmul::cpu {

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method);
std::int64_t first_bad_group(const View& weight, Pattern pattern);
void compress(const View& weight, const PackedView& packed);
void to_dense(const PackedView& packed, const View& weight);

}  // namespace spmul::cpu
