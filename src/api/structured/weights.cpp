// The C functions that prune, check, compress and expand 2:4 weights.
#include "api/structured/checks.hpp"

namespace spmul::api {
namespace {

Pattern check_pattern(spmul_pattern pattern, Type type, const char* name) {
  if (!is_weight_type(type)) {
    fail(Status::type, name, " has type ", type, "; expected fp16, bf16, fp32, int8, fp8_e4m3 or fp8_e5m2");
  }
  require(pattern == SPMUL_PATTERN_2_4 || pattern == SPMUL_PATTERN_1_2, "pattern is ", pattern,
          "; expected SPMUL_PATTERN_2_4 or SPMUL_PATTERN_1_2");
  if (pattern == SPMUL_PATTERN_1_2 && type != Type::fp32) {
    fail(Status::type, name, " has type ", type, ", but the 1:2 pattern is for fp32 alone; use 2:4");
  }
  return static_cast<Pattern>(pattern);
}

/// Returns how many columns share a scale, or 0 for a weight that is not quantized. The shape has been checked.
int check_quantization(const spmul_packed& w, const char* name) {
  require(w.bits == 0 || w.bits == 4 || w.bits == 8, name, ".bits is ", w.bits, "; expected 0, 4 or 8");
  if (w.bits == 0) {
    require(w.group_size == 0, name, ".group_size is ", w.group_size, ", but its bits are 0; expected 4 or 8 bits");
    return 0;
  }
  if (const auto type = static_cast<Type>(w.type); type != Type::fp16 && type != Type::bf16) {
    fail(Status::type, name, " has type ", type, "; expected fp16 or bf16 for ", w.bits, "-bit levels");
  }
  require(w.group_size == 32 || w.group_size == 64 || (w.group_size >= 0 && w.group_size % Superblock::cols == 0), name,
          ".group_size is ", w.group_size, "; expected 32, 64, a multiple of 128, or 0 for one scale a row");
  if (w.group_size != 0) return w.group_size;
  return static_cast<int>(round_up(std::max<std::int64_t>(w.cols, 1), Superblock::cols));
}

/// A dense weight with the options of a prune or a check.
struct Inspection {
  DenseOperand weight;
  Queue queue;
  Pattern pattern;
  spmul_prune_method method;
};

Inspection check_inspection(const spmul_dense* weight, const spmul_prune_options* options) {
  const spmul_prune_options given = read_options(options, {});
  const DenseOperand operand = check_input(weight, "weight");
  return {
      operand, {operand.device, given.stream}, check_pattern(given.pattern, operand.view.type, "weight"), given.method};
}

template <class Other>
void require_alike(const DenseOperand& weight, const Other& other) {
  require_type(other, other.view.type == weight.view.type, "the weight's, ", weight.view.type);
  require(shape_of(other.view) == shape_of(weight.view), other.name, " is ", shape_of(other.view),
          "; expected the weight's shape, ", shape_of(weight.view));
  require_same_device(other, weight);
}

PackedOperand check_counterpart(const spmul_packed* packed, const DenseOperand& weight) {
  const PackedOperand operand = check_packed(packed, "packed");
  require_alike(weight, operand);
  require_disjoint(operand, weight);
  return operand;
}

void check_status(spmul_pattern_status status) {
  require(is_aligned(status.is_bad, sizeof(int32_t)) && is_aligned(status.first_group, sizeof(int64_t)),
          "status points at misaligned memory");
}

}  // namespace

PackedView check_packed_layout(const spmul_packed* weight, const char* name) {
  const spmul_packed& w = required(weight, name);
  const auto type = static_cast<Type>(w.type);
  const Pattern pattern = check_pattern(w.pattern, type, name);
  const auto [batches, rows, cols] = check_shape(w.batches, w.rows, w.cols, name);
  PackedView view{type, pattern, rows, cols, w.bits, check_quantization(w, name)};
  const std::int64_t bytes = packed_extent(view);
  view.batches = batches;
  if (batches > 1) {
    view.batch_bytes = w.batch_bytes == 0 ? bytes : w.batch_bytes;
    require(view.batch_bytes >= bytes && view.batch_bytes % 16 == 0, name, ".batch_bytes is ", w.batch_bytes,
            "; expected 0, or a multiple of 16 that is at least ", bytes);
    require(Wide{view.batch_bytes} * batches <= largest_extent, name, " spans more than 2^56 bytes");
  }
  return view;
}

PackedOperand check_packed(const spmul_packed* weight, const char* name) {
  const PackedView layout = check_packed_layout(weight, name);
  PackedOperand operand{{name, check_device(weight->device, name)}, layout};
  if (layout.rows == 0 || layout.cols == 0) {
    operand.view.batch_bytes = 0;
    return operand;
  }
  check_buffer(weight->data, weight->bytes, packed_extent(layout), 16, name);
  operand.view.data = static_cast<std::byte*>(weight->data);
  operand.begin = reinterpret_cast<std::uintptr_t>(weight->data);
  operand.end = operand.begin + packed_extent(layout);
  return operand;
}

void fail_at_group(const char* name, const PackedView& packed, std::int64_t first, spmul_position* position) {
  const Position at{first / packed.cols / packed.rows, first / packed.cols % packed.rows, first % packed.cols};
  if (position != nullptr) *position = at;
  const int size = group_size_of(packed.pattern);
  fail(Status::pattern, name, " is not ", packed.pattern, ": the group at ",
       packed.batches > 1 ? concat("batch ", at.batch, ", ") : "", "row ", at.row, ", column ", at.column,
       " has more than ", size / 2, " of ", size, " values nonzero; prune it first");
}

}  // namespace spmul::api

using namespace spmul;
using namespace spmul::api;

spmul_status spmul_packed_bytes(const spmul_packed* weight, size_t* bytes) {
  return guarded(__func__, [&] { required(bytes, "bytes") = packed_extent(check_packed_layout(weight, "weight")); });
}

spmul_status spmul_prune(const spmul_dense* weight, const spmul_dense* pruned, const spmul_prune_options* options) {
  return guarded(__func__, [&] {
    const auto [input, queue, pattern, method] = check_inspection(weight, options);
    require(method == SPMUL_PRUNE_STRIP || method == SPMUL_PRUNE_TILE, "method is ", method,
            "; expected SPMUL_PRUNE_STRIP or SPMUL_PRUNE_TILE");
    const DenseOperand output = check_output(pruned, "pruned");
    require_alike(input, output);
    require_same_or_disjoint(output, input);
    structured_backend(queue.device).prune(queue, input.view, output.view, pattern, static_cast<PruneMethod>(method));
  });
}

spmul_status spmul_is_pruned(const spmul_dense* weight, int32_t* result, const spmul_prune_options* options) {
  return guarded(__func__, [&] {
    int32_t& answer = required(result, "result");
    const Inspection call = check_inspection(weight, options);
    answer = structured_backend(call.queue.device).check(call.queue, call.weight.view, call.pattern) == no_bad_group;
  });
}

spmul_status spmul_check_async(const spmul_dense* weight, spmul_pattern_status status,
                               const spmul_prune_options* options) {
  return guarded(__func__, [&] {
    const Inspection call = check_inspection(weight, options);
    check_status(status);
    structured_backend(call.queue.device).check_async(call.queue, call.weight.view, call.pattern, status);
  });
}

spmul_status spmul_compress(const spmul_dense* weight, const spmul_packed* packed, spmul_position* bad_group,
                            spmul_stream stream) {
  return guarded(__func__, [&] {
    const DenseOperand input = check_input(weight, "weight");
    const PackedView output = check_counterpart(packed, input).view;
    const std::int64_t first = structured_backend(input.device).compress({input.device, stream}, input.view, output);
    if (first != no_bad_group) fail_at_group("weight", output, first, bad_group);
  });
}

spmul_status spmul_compress_async(const spmul_dense* weight, const spmul_packed* packed, spmul_pattern_status status,
                                  spmul_stream stream) {
  return guarded(__func__, [&] {
    const DenseOperand input = check_input(weight, "weight");
    const PackedView output = check_counterpart(packed, input).view;
    check_status(status);
    structured_backend(input.device).compress_async({input.device, stream}, input.view, output, status);
  });
}

spmul_status spmul_to_dense(const spmul_packed* packed, const spmul_dense* weight, spmul_stream stream) {
  return guarded(__func__, [&] {
    const DenseOperand output = check_output(weight, "weight");
    const PackedView input = check_counterpart(packed, output).view;
    structured_backend(output.device).to_dense({output.device, stream}, input, output.view);
  });
}
