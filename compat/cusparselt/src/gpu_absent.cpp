// Stands in for gpu.cu in a build without CUDA.
#include <stdexcept>

#include "gpu.hpp"

namespace spmul::dropin::gpu {
namespace {

[[noreturn]] void absent() { throw std::runtime_error("this drop-in was built without CUDA"); }

}  // namespace

void mark(const Compressed&, spmul_stream) { absent(); }
bool padding_exists(const Compressed&) { absent(); }
Compressed copy(const Compressed&, Writer, spmul_stream) { absent(); }
void release(const Compressed&, spmul_stream) noexcept {}
void guard(const Compressed&, const spmul_dense&, int, std::uint8_t, int, spmul_stream) { absent(); }
bool has_refused() noexcept { return false; }

}  // namespace spmul::dropin::gpu
