// From the arguments of the 2:4 functions to the forms that back ends see.
#pragma once

#include "api/boundary.hpp"
#include "api/operand.hpp"
#include "cpu/structured/backend.hpp"

namespace spmul::api {

inline const StructuredBackend& structured_backend(Device device) {
  return device.kind == SPMUL_CUDA ? cuda::structured_backend() : cpu::structured_backend();
}

struct PackedOperand : Footprint {
  PackedView view;
};

/// Checks the shape and the format alone, and gives a view with no data.
PackedView check_packed_layout(const spmul_packed* weight, const char* name);
PackedOperand check_packed(const spmul_packed* weight, const char* name);

/// Throws Status::pattern for a bad group as a back end numbers it, and writes its position if asked.
[[noreturn]] void fail_at_group(const char* name, const PackedView& packed, std::int64_t first,
                                spmul_position* position);

/// Where the weight stands: D = W B on the left, D = x W^T on the right.
enum class Side { left, right };

struct ProductCall {
  Queue queue;
  Product product;
  Request request;
};

spmul_multiply_options read_multiply_options(const spmul_multiply_options* options);
ProductCall check_product(Side side, const spmul_packed* weight, const spmul_dense* input, const spmul_dense* d,
                          const spmul_multiply_options* options);

}  // namespace spmul::api
