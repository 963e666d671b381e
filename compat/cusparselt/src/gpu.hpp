// The drop-in's own work on a GPU. No call waits for the stream, and all may be captured in a graph.
#pragma once

#include "compressed.hpp"
#include "spmul/base.h"

namespace spmul::dropin::gpu {

void mark(const Compressed& weights, spmul_stream stream);

/// Whether memory is mapped at the end of the weights, for as many bytes as pad their metadata.
bool padding_exists(const Compressed& weights);

/// A copy in spmul's order with no mark, in memory that `release` gives back.
Compressed copy(const Compressed& weights, Writer writer, spmul_stream stream);
void release(const Compressed& copied, spmul_stream stream) noexcept;

/// Follows a multiply. Unless every weight has the mark, it sets each byte of `result` to `fill`.
void guard(const Compressed& weights, const spmul_dense& result, int element_bytes, std::uint8_t fill,
           int compute_capability, spmul_stream stream);

/// Whether a guard of this process has filled a result since the last call.
bool has_refused() noexcept;

}  // namespace spmul::dropin::gpu
