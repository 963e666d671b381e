// The C functions that pack a weight under a mask, and transpose it.
#include "spmul/training.h"

#include "api/structured/checks.hpp"

namespace spmul::api {
namespace {

template <class Operand>
void require_float(const Operand& operand) {
  const Type type = operand.view.type;
  require_type(operand, type == Type::fp16 || type == Type::bf16 || type == Type::fp32, "fp16, bf16 or fp32");
}

template <class Operand>
void require_layout(const Operand& operand, Type type, const Shape& shape) {
  require_type(operand, operand.view.type == type, type);
  require_shape(operand, shape);
}

DenseOperand check_mask(const spmul_dense* given, const DenseOperand& weight) {
  require_float(weight);
  const DenseOperand mask = check_input(given, "mask");
  require_layout(mask, Type::boolean, shape_of(weight.view));
  require_same_device(mask, weight);
  return mask;
}

PackedOperand check_plain(const spmul_packed* weight, const char* name) {
  const PackedOperand operand = check_packed(weight, name);
  require_float(operand);
  const bool is_plain =
      visit_format(operand.view, []<class Format>(Format) { return std::is_same_v<Format, TwoFour>; });
  require(is_plain && operand.view.pattern == Pattern::two_of_four, name,
          " is quantized or 1:2; expected a 2:4 weight with no bits");
  return operand;
}

PackedOperand check_transposed(const spmul_packed* given, const PackedOperand& packed) {
  const PackedView& view = packed.view;
  if (given == nullptr) {
    return {
        {"transposed", packed.device},
        {.type = view.type, .pattern = view.pattern, .rows = view.cols, .cols = view.rows, .batches = view.batches}};
  }
  const PackedOperand transposed = check_plain(given, "transposed");
  require_layout(transposed, view.type, {view.batches, view.cols, view.rows});
  require_same_device(transposed, packed);
  require_disjoint(transposed, packed);
  return transposed;
}

Footprint check_overfull(const std::int32_t* overfull, const Footprint& packed, const Footprint& transposed) {
  require(overfull != nullptr && is_aligned(overfull, sizeof(*overfull)), "overfull is null or misaligned");
  const auto address = reinterpret_cast<std::uintptr_t>(overfull);
  const Footprint flags{"overfull", packed.device, address, address + sizeof(*overfull)};
  require_disjoint(flags, packed);
  require_disjoint(flags, transposed);
  return flags;
}

}  // namespace
}  // namespace spmul::api

using namespace spmul;
using namespace spmul::api;

spmul_status spmul_compress_masked(const spmul_dense* weight, const spmul_dense* mask, const spmul_packed* packed,
                                   const spmul_packed* transposed, int32_t* overfull, spmul_stream stream) {
  return guarded(__func__, [&] {
    const DenseOperand values = check_input(weight, "weight"), kept = check_mask(mask, values);
    const PackedOperand first = check_plain(packed, "packed");
    require_layout(first, values.view.type == Type::fp32 ? first.view.type : values.view.type, shape_of(values.view));
    require_same_device(first, values);
    const PackedOperand second = check_transposed(transposed, first);
    for (const Footprint& output :
         std::initializer_list<Footprint>{first, second, check_overfull(overfull, first, second)}) {
      require_disjoint(output, values);
      require_disjoint(output, kept);
    }
    const TwoWayPacking call{.weight = values.view,
                             .mask = kept.view,
                             .packed = {first.view},
                             .transposed = {second.view},
                             .overfull = overfull};
    structured_backend(values.device).pack_both_ways({values.device, stream}, call);
  });
}

spmul_status spmul_transpose(const spmul_packed* packed, const spmul_packed* transposed, int32_t* overfull,
                             spmul_stream stream) {
  return guarded(__func__, [&] {
    const PackedOperand input = check_plain(packed, "packed"), output = check_transposed(transposed, input);
    check_overfull(overfull, input, output);
    TwoWayPacking call{
        .source = {input.view}, .packed = {input.view}, .transposed = {output.view}, .overfull = overfull};
    call.packed.data = nullptr;
    structured_backend(input.device).pack_both_ways({input.device, stream}, call);
  });
}

spmul_status spmul_apply_mask(const spmul_dense* weight, const spmul_dense* mask, const spmul_dense* masked,
                              spmul_stream stream) {
  return guarded(__func__, [&] {
    const DenseOperand input = check_input(weight, "weight"), kept = check_mask(mask, input);
    const DenseOperand output = check_output(masked, "masked");
    require_layout(output, input.view.type, shape_of(input.view));
    require_same_device(output, input);
    require_same_or_disjoint(output, input);
    require_disjoint(output, kept);
    structured_backend(input.device).apply_mask({input.device, stream}, input.view, kept.view, output.view);
  });
}
