// Products of a 16-bit matrix of any pattern on the tensor cores.
#pragma once

#include "core/general/packed_backend.hpp"

namespace spmul::general::device::bitmap {

const PackedBackend& backend();

}  // namespace spmul::general::device::bitmap
