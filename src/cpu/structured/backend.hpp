#pragma once

#include "core/structured/backend.hpp"

namespace spmul::cpu {

const StructuredBackend& structured_backend();

/// The name of the instruction set whose kernels run.
const char* instruction_set_name();

}  // namespace spmul::cpu
