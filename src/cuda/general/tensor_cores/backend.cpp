#include "cuda/general/tensor_cores/backend.hpp"

#include "cuda/general/slabs.hpp"
#include "cuda/general/tensor_cores/choice.hpp"
#include "cuda/general/tensor_cores/kernel.hpp"
#include "cuda/general/tensor_cores/pack.hpp"
#include "cuda/runtime.hpp"

namespace spmul::general::device::bitmap {
namespace {

/// Only a Hopper card is asked for more than its plain properties, since hardware_of refuses an old one.
Verdict judge_on(Queue queue, const Problem& problem) {
  if (cuda::card(queue.device.index).compute_capability != 90) return {Verdict::other_card};
  const cuda::DeviceScope scope(queue);
  return judge(problem, cuda::hardware_of(queue.device.index));
}

/// TMA wants each column of b contiguous and aligned. Any other b is copied.
void multiply_tiles(const Context& context, const Csr& a, const Tiles& tiles, const View& b, const Scaling& scaling) {
  const cuda::Hardware& hardware = cuda::hardware_of(context.queue.device.index);
  const Problem problem = Problem::of(a, b, !tiles.are_complete);
  const Config config = fastest_config(problem, hardware);
  if (problem.has_aligned_tokens) return launch_product(context.queue, {a, tiles, b.transposed(), scaling}, config);

  const std::int64_t token_bytes = round_up(b.rows * value_bytes, 16);
  const std::int64_t slab = std::min(b.cols, round_up(ceil_div(slab_bytes, token_bytes), config.tokens));
  const Scratch<std::byte> copy(context, slab * token_bytes);
  for (std::int64_t first = 0; first < b.cols; first += slab) {
    const std::int64_t count = std::min(slab, b.cols - first);
    const View x = repack(context, columns_of(b, first, count).transposed(), copy.data());
    launch_product(context.queue, {a, tiles, x, columns_of(scaling, first, count)}, config);
  }
}

class BitmapBackend final : public PackedBackend {
 public:
  [[nodiscard]] Choice choose(Queue queue, const Csr& a, const View& b, bool values_may_change) const override {
    const Verdict verdict = judge_on(queue, Problem::of(a, b, values_may_change));
    return {verdict.deserves_form() && !values_may_change, verdict.reason == Verdict::faster};
  }

  [[nodiscard]] std::string explain(Queue queue, const Csr& a, const View& b, bool values_may_change) const override {
    return describe(judge_on(queue, Problem::of(a, b, values_may_change)), values_may_change);
  }

  [[nodiscard]] std::unique_ptr<Analysis> pack(const Context& context, const Csr& a) const override {
    const cuda::DeviceScope scope(context.queue);
    return std::make_unique<OwnedTiles>(pack_to_keep(context, a, unit_for(a)));
  }

  void multiply(const Context& context, const Csr& a, const Analysis* form, const View& b,
                const Scaling& scaling) const override {
    const cuda::DeviceScope scope(context.queue);
    if (form != nullptr) return multiply_tiles(context, a, static_cast<const OwnedTiles*>(form)->view, b, scaling);
    multiply_tiles(context, a, pack_for_one_product(context, a, unit_for(a)).view, b, scaling);
  }
};

}  // namespace

const PackedBackend& backend() {
  static const BitmapBackend instance;
  return instance;
}

}  // namespace spmul::general::device::bitmap
