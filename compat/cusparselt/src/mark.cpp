#include "mark.hpp"

#include <unistd.h>

#include "failure.hpp"
#include "gpu.hpp"
#include "native.hpp"
#include "types.hpp"

namespace spmul::dropin {
namespace {

constexpr const char* unmarked =
    "the structured operand was not compressed by this library, so the order of its metadata is unknown. Compress it "
    "again, or set SPMUL_DROPIN_WRITER=nvidia if NVIDIA's library wrote it, or SPMUL_DROPIN_WRITER=pytorch if "
    "PyTorch's own kernel or an earlier release of this library did";

Compressed compressed_of(const spmul_packed& weights) {
  const bool is_fp32 = weights.type == SPMUL_FP32;
  return {.data = static_cast<std::uint8_t*>(weights.data),
          .rows = weights.rows,
          .groups = ceil_div(weights.cols, is_fp32 ? 2 : 4),
          .batches = weights.batches,
          .value_bytes = is_fp32 ? 2 : element(weights.type).bytes,
          .is_fp32 = is_fp32};
}

/// From Ampere to Hopper the sparse instructions take a group's positions in either order, except in TF32.
bool reads_exchanged_groups(int compute_capability, spmul_type type) {
  return compute_capability < 100 && type != SPMUL_FP32;
}

/// It stops at the first weight with no mark, since NVIDIA's buffers may be shorter than ours.
bool is_marked(const Compressed& weights) {
  for (std::int64_t batch = 0; batch < weights.batches; ++batch) {
    for (int part = 0; part < marked_rows * marked_groups; ++part) {
      if (!weights.batch(batch).has_part_of_mark(part)) return false;
    }
  }
  return true;
}

void log_refusal() {
  if (!gpu::has_refused()) return;
  log(Topic::error, "cusparseLtMatmul", concat("an earlier result was filled with NaN (0x80 if integer): ", unmarked));
}

/// A forked child may lack the page that the driver pinned for the guards' flag.
const struct LastLook {
  pid_t process = getpid();
  ~LastLook() {
    if (getpid() == process) log_refusal();
  }
} last_look;

}  // namespace

void mark(const spmul_packed& weights, spmul_stream stream) {
  const Compressed compressed = compressed_of(weights);
  // Only a dense descriptor can be smaller, and no multiply takes what that compresses.
  if (compressed.rows < marked_rows || compressed.groups < marked_groups) return;
  if (weights.device.kind == SPMUL_CUDA) return gpu::mark(compressed, stream);
  for (std::int64_t batch = 0; batch < compressed.batches; ++batch) {
    for (int row = 0; row < marked_rows; ++row) compressed.batch(batch).mark_row(row);
  }
}

GivenWeight::GivenWeight(const spmul_packed& given, bool was_column_major, Writer writer, spmul_stream stream)
    : readable_(given), given_(compressed_of(given)), writer_(writer), stream_(stream) {
  given_.was_column_major = was_column_major;
  if (given.device.kind == SPMUL_CPU) {
    copy_on_host();
    return;
  }
  compute_capability_ = compute_capability();
  if (compute_capability_ == 0) return;  // The multiply will say why there is no GPU.
  require_supported(writer != Writer::nvidia || compute_capability_ == 90,
                    "SPMUL_DROPIN_WRITER is nvidia, but the order of NVIDIA's buffers is known only for Hopper");
  // NVIDIA's library pads its metadata less. A multiply by its buffer, before the guard refuses that, must not fault.
  if (writer == Writer::unknown && !gpu::padding_exists(given_)) writer = Writer::nvidia;
  if (writer == Writer::nvidia || !reads_exchanged_groups(compute_capability_, given.type)) {
    gpu_copy_ = gpu::copy(given_, writer, stream);
    readable_.data = gpu_copy_.data;
  }
}

GivenWeight::~GivenWeight() {
  if (gpu_copy_.data != nullptr) gpu::release(gpu_copy_, stream_);
}

void GivenWeight::copy_on_host() {
  const Writer writer = is_marked(given_) ? Writer::pytorch : writer_;
  require(writer != Writer::unknown, unmarked);
  host_copy_.resize(given_.batches * given_.batch_bytes());
  Compressed copied = given_;
  readable_.data = copied.data = host_copy_.data();
  for (std::int64_t byte = 0; byte < copied.batches * copied.metadata_bytes(); ++byte) {
    copied.copy_groups(given_, writer == Writer::nvidia, byte);
  }
}

void GivenWeight::guard(const spmul_dense& result) const {
  if (writer_ != Writer::unknown || readable_.device.kind == SPMUL_CPU) return;
  // All ones is NaN in every floating type. 0x80 is the least int8, and four of them are near the least int32.
  const std::uint8_t fill = result.type == SPMUL_INT8 || result.type == SPMUL_INT32 ? 0x80 : 0xFF;
  gpu::guard(given_, result, element(result.type).bytes, fill, compute_capability_, stream_);
  log_refusal();
}

}  // namespace spmul::dropin
