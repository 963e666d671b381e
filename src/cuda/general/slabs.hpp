// A dense factor, some columns at a time, and in the order that a kernel needs.
#pragma once

#include "core/general/csr.hpp"

namespace spmul::general::device {

/// The columns of a wide product are taken in slabs whose scratch is about this large.
inline constexpr std::int64_t slab_bytes = 256 << 20;

inline View columns_of(View view, std::int64_t first, std::int64_t count) {
  if (view.is_present()) view.data = static_cast<std::byte*>(view.data) + first * view.col_stride * size_of(view.type);
  view.cols = count;
  return view;
}

inline Scaling columns_of(Scaling scaling, std::int64_t first, std::int64_t count) {
  scaling.out = columns_of(scaling.out, first, count);
  scaling.c = columns_of(scaling.c, first, count);
  return scaling;
}

/// A row-major copy of `from` in `memory`, with each row padded to whole packs by zeros.
View repack(const Context& context, const View& from, void* memory);

}  // namespace spmul::general::device
