// The C functions that prune, check, compress and expand 2:4 weights.
#include "api/boundary.hpp"
#include "api/operand.hpp"
#include "api/structured/dispatch.hpp"

using namespace spmul;
using namespace spmul::api;

namespace {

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
  if (other.view.type != weight.view.type) {
    fail(Status::type, other.name, " has type ", other.view.type, "; expected the weight's, ", weight.view.type);
  }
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

[[noreturn]] void fail_at_group(const PackedView& packed, std::int64_t first, spmul_position* bad_group) {
  const Position at{first / packed.cols / packed.rows, first / packed.cols % packed.rows, first % packed.cols};
  if (bad_group != nullptr) *bad_group = at;
  fail(Status::pattern, "weight is not ", packed.pattern, ": the group at ",
       packed.batches > 1 ? concat("batch ", at.batch, ", ") : "", "row ", at.row, ", column ", at.column,
       " has more than ", packed.group_size() / 2, " of ", packed.group_size(), " values nonzero; prune it first");
}

}  // namespace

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
    if (first != no_bad_group) fail_at_group(output, first, bad_group);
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
