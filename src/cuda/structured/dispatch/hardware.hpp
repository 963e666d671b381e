#pragma once

#include "cuda/structured/dispatch/problem.hpp"

namespace spmul::cuda {

/// Read once for each GPU, which must be the current one. A card with no sparse tensor cores is an error.
const Hardware& hardware_of(int device);

}  // namespace spmul::cuda
