#pragma once

#include "core/general/backend.hpp"

namespace spmul::cpu {

const general::Backend& general_backend();

}  // namespace spmul::cpu
