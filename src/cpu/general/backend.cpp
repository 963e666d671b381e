#include "cpu/general/backend.hpp"

#include "reference/general/backend.hpp"

namespace spmul::cpu {

const general::Backend& general_backend() {
  static const reference::GeneralBackend backend;
  return backend;
}

}  // namespace spmul::cpu
