#include "api/general/engine.hpp"

#include "cpu/general/backend.hpp"
#include "cuda/backend.hpp"

namespace spmul::api {

using namespace general;

Engine Engine::on(Queue queue, const Allocator& offered) {
  const Backend& backend = queue.device.kind == SPMUL_CUDA ? cuda::general_backend() : cpu::general_backend();
  return {backend, {queue, backend.allocator(offered)}};
}

void Engine::cast(const View& from, const View& to, bool conjugate) const {
  if (!to.is_empty()) backend.combine(context, Combination::cast(from, to, conjugate));
}

}  // namespace spmul::api
