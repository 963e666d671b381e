// From the arguments of a 2:4 multiply to the one form that back ends see.
#pragma once

#include "core/structured/product.hpp"

namespace spmul::api {

/// Where the weight stands: D = W B on the left, D = x W^T on the right.
enum class Side { left, right };

struct ProductCall {
  Queue queue;
  Product product;
  Request request;
};

ProductCall check_product(Side side, const spmul_packed* weight, const spmul_dense* input, const spmul_dense* d,
                          const spmul_multiply_options* options);

}  // namespace spmul::api
