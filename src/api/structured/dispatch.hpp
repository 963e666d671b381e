#pragma once

#include "cpu/structured/backend.hpp"
#include "cuda/backend.hpp"

namespace spmul::api {

inline const StructuredBackend& structured_backend(Device device) {
  return device.kind == SPMUL_CUDA ? cuda::structured_backend() : cpu::structured_backend();
}

}  // namespace spmul::api
