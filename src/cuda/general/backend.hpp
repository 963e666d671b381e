#pragma once

#include "core/general/backend.hpp"

namespace spmul::cuda {

const general::Backend& general_backend();

}  // namespace spmul::cuda
