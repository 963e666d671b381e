#include "core/error.hpp"

#include <array>

std::ostream& operator<<(std::ostream& out, spmul_device device) {
  return device.kind == SPMUL_CPU ? out << "cpu" : out << "cuda:" << device.index;
}

namespace spmul {

std::ostream& operator<<(std::ostream& out, Type type) {
  static constexpr std::array names{"bool",   "int8",   "int16",  "int32",     "int64",     "uint8",
                                    "uint16", "uint32", "uint64", "fp8_e4m3",  "fp8_e5m2",  "fp16",
                                    "bf16",   "fp32",   "fp64",   "complex64", "complex128"};
  const auto code = static_cast<spmul_type>(type);
  return size_of(type) > 0 ? out << names.at(code - SPMUL_BOOL) : out << "unknown (" << code << ")";
}

std::ostream& operator<<(std::ostream& out, Pattern pattern) {
  return out << (pattern == Pattern::one_of_two ? "1:2" : "2:4");
}

}  // namespace spmul
