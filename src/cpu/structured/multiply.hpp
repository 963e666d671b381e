// Chooses a kernel for a 2:4 product, and shares its tiles among the threads.
#pragma once

#include <string>

#include "cpu/structured/kernels.hpp"

namespace spmul::cpu {

/// The kernel that multiplies a type without widening it, if instruction_set() and this processor have one.
const TileKernel* dot_kernel(Type type);

/// The fastest kernel of instruction_set() that this processor runs.
TileKernel choose_kernel(const Product& product);

void multiply(const Product& product, const TileKernel& kernel);
std::string explain(const Product& product);

}  // namespace spmul::cpu
