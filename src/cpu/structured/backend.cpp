#include "cpu/structured/backend.hpp"

namespace spmul::cpu {
namespace {

class Backend final : public StructuredBackend {
  void prune(Queue, const View& weight, const View& pruned, Pattern pattern, PruneMethod method) const override {
    cpu::prune(weight, pruned, pattern, method);
  }

  void check_async(Queue queue, const View& weight, Pattern pattern, PatternStatus status) const override {
    const std::int64_t first = check(queue, weight, pattern);
    if (status.is_bad != nullptr) *status.is_bad = first != no_bad_group ? 1 : 0;
    if (status.first_group != nullptr) *status.first_group = first;
  }

  void compress_async(Queue queue, const View& weight, const PackedView& packed, PatternStatus status) const override {
    check_async(queue, weight, packed.pattern, status);
    visit_format(packed, [&](const auto& format) { cpu::compress(weight, format); });
  }

  void to_dense(Queue, const PackedView& packed, const View& weight) const override {
    visit_format(packed, [&](const auto& format) { cpu::to_dense(format, weight); });
  }

  void quantize_rows(Queue, const RowQuantization& call) const override { cpu::quantize_rows(call); }

  void pack_both_ways(Queue, const TwoWayPacking& call) const override { cpu::pack_both_ways(call); }

  void apply_mask(Queue, const View& weight, const View& mask, const View& masked) const override {
    cpu::apply_mask(weight, mask, masked);
  }

  [[nodiscard]] std::int64_t check(Queue, const View& weight, Pattern pattern) const override {
    return cpu::first_bad_group(weight, pattern);
  }

  [[nodiscard]] std::int64_t compress(Queue queue, const View& weight, const PackedView& packed) const override {
    const std::int64_t first = check(queue, weight, packed.pattern);
    if (first == no_bad_group) visit_format(packed, [&](const auto& format) { cpu::compress(weight, format); });
    return first;
  }

  void multiply(Queue, const Product& product, const Request&) const override {
    product.is_grouped() ? multiply_groups(product) : cpu::multiply(product, choose_kernel(product));
  }

  [[nodiscard]] std::string explain(Queue, const Product& product, const Request&) const override {
    return cpu::explain(product);
  }
};

}  // namespace

const StructuredBackend& structured_backend() {
  static const Backend backend;
  return backend;
}

}  // namespace spmul::cpu
