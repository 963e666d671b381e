#pragma once

#include <utility>

namespace spmul::cuda {

/// Calls body(std::integral_constant<int, i>) for each i below Count: a loop whose index can be a template argument.
template <int Count, class Body>
__device__ __forceinline__ void unrolled(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>) {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

}  // namespace spmul::cuda
