#pragma once

#include <vector>

#include "cpu/structured/backend.hpp"

namespace spmul::test {

/// All of the present instruction set that can take the weight, whatever the token count.
inline std::vector<cpu::TileKernel> kernels_for(const PackedView& weight) {
  const cpu::Kernels& kernels = cpu::kernels_of(cpu::instruction_set());
  const cpu::OwnKernels own = visit_format(weight, [](const auto& format) { return cpu::own_kernels(format); });
  // The rest of this set is that of avx512.
  if (own.panels != nullptr && cpu::may_use_amx()) {
    if (own.in_amx) return {own.panels->in_amx, *own.in_amx};
    return {own.panels->in_amx};
  }
  std::vector<cpu::TileKernel> all{kernels.wide(weight.type)};
  if (own.panels != nullptr) all.push_back(own.panels->in_dots);
  if (own.in_dots) all.push_back(*own.in_dots);
  if (own.in_floats) {
    all.push_back(*own.in_floats);
  } else if (kernels.narrow != nullptr) {
    all.push_back(kernels.narrow(weight.type));
    if (const cpu::TileKernel* dot = cpu::dot_kernel(weight.type)) all.push_back(*dot);
  }
  return all;
}

}  // namespace spmul::test
