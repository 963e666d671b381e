// The scan and the sort. There is one form of each, since CUB's are slow to compile and large.
#pragma once

#include "cuda/general/memory.hpp"

namespace spmul::general::device {

/// Replaces `count` numbers by the sums of those before them, and puts the total in the element after them.
void counts_to_offsets(const Context& context, std::int64_t* counts, std::int64_t count);

/// Sorts pairs stably by the keys' bits from `first_bit` up to, but not including, `end_bit`.
void sort_pairs(const Context& context, Scratch<std::uint64_t>& keys, Scratch<std::int32_t>& payload, int count,
                int first_bit, int end_bit);

}  // namespace spmul::general::device
