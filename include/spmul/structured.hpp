// Structured (2:4) sparsity in C++. structured.h gives the meaning of each call; here a failure throws spmul::Error.
#pragma once

#include <array>
#include <limits>
#include <vector>

#include "spmul/base.hpp"
#include "spmul/structured.h"

namespace spmul {

enum class Pattern : spmul_pattern { two_of_four = SPMUL_PATTERN_2_4, one_of_two = SPMUL_PATTERN_1_2 };
enum class PruneMethod : spmul_prune_method { strip = SPMUL_PRUNE_STRIP, tile = SPMUL_PRUNE_TILE };

enum class Kernel : spmul_kernel {
  automatic = SPMUL_KERNEL_AUTO,
  narrow = SPMUL_KERNEL_NARROW,
  wide = SPMUL_KERNEL_WIDE,
  mma = SPMUL_KERNEL_MMA,
};

using Position = spmul_position;
using PatternStatus = spmul_pattern_status;
using Plan = spmul_plan;

class PatternError : public Error {
 public:
  PatternError(const std::string& message, Position position) : Error(Status::pattern, message), position_(position) {}
  [[nodiscard]] Position position() const noexcept { return position_; }

 private:
  Position position_;
};

/// A view of a compressed weight in the caller's memory; spmul_packed describes the fields.
struct Packed {
  const void* data = nullptr;  ///< Written through by compress.
  std::size_t bytes = 0;
  Type type{};
  Device device = host;
  std::int64_t rows = 0, cols = 0;
  Pattern pattern = Pattern::two_of_four;
  std::int64_t batches = 1, batch_bytes = 0;
  std::int32_t bits = 0, group_size = 0;
};

struct PruneOptions {
  Pattern pattern = Pattern::two_of_four;
  PruneMethod method = PruneMethod::strip;
  Stream stream = nullptr;
};

struct Activation {
  enum Kind : spmul_activation_kind {
    identity = SPMUL_IDENTITY,
    relu = SPMUL_RELU,
    gelu = SPMUL_GELU,
    gelu_tanh = SPMUL_GELU_TANH,
    silu = SPMUL_SILU,
    abs = SPMUL_ABS,
    leaky_relu = SPMUL_LEAKY_RELU,
    sigmoid = SPMUL_SIGMOID,
    tanh = SPMUL_TANH,
  };

  Kind kind = identity;
  float threshold = 0, upper_bound = std::numeric_limits<float>::infinity(), slope = 1, scale = 1;
};

struct MultiplyOptions {
  float alpha = 1, beta = 0;
  std::optional<Dense> c{}, bias{}, row_scale{}, col_scale{}, beta_scale{};
  Activation activation{};
  bool fast = false;
  Kernel kernel = Kernel::automatic;
  std::optional<Plan> plan{};
  Stream stream = nullptr;
  std::optional<Dense> residual{}, ends{};
  bool gated = false, residual_is_factor = false;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
};

struct Tuned {
  Plan plan{};
  spmul_timing microseconds{};
};

namespace detail {

inline Argument<spmul_packed> to_c(const Packed& w) noexcept {
  return {spmul_packed{const_cast<void*>(w.data), w.bytes, static_cast<spmul_type>(w.type), w.device,
                       static_cast<spmul_pattern>(w.pattern), w.rows, w.cols, w.batches, w.batch_bytes, w.bits,
                       w.group_size}};
}

inline Argument<spmul_prune_options> to_c(const PruneOptions& o) noexcept {
  return {spmul_prune_options{sizeof(spmul_prune_options), o.stream, static_cast<spmul_pattern>(o.pattern),
                              static_cast<spmul_prune_method>(o.method)}};
}

/// Calls `function` with the C forms of a product's options, which point at one another and so cannot be returned.
template <class Function>
void with_c_options(const MultiplyOptions& o, Function function) {
  const auto c = to_c(o.c), bias = to_c(o.bias), row_scale = to_c(o.row_scale), col_scale = to_c(o.col_scale),
             beta_scale = to_c(o.beta_scale), residual = to_c(o.residual), ends = to_c(o.ends);
  const Activation& a = o.activation;
  const spmul_multiply_options options{sizeof(options),
                                       o.stream,
                                       o.alpha,
                                       o.beta,
                                       c,
                                       bias,
                                       row_scale,
                                       col_scale,
                                       beta_scale,
                                       {a.kind, a.threshold, a.upper_bound, a.slope, a.scale},
                                       o.fast,
                                       static_cast<spmul_kernel>(o.kernel),
                                       o.plan ? &*o.plan : nullptr,
                                       residual,
                                       ends,
                                       o.workspace,
                                       o.workspace_bytes,
                                       o.gated,
                                       o.residual_is_factor};
  check(function(&options));
}

}  // namespace detail

inline std::size_t packed_bytes(const Packed& weight) {
  std::size_t bytes = 0;
  detail::check(spmul_packed_bytes(detail::to_c(weight), &bytes));
  return bytes;
}

inline void prune(const Dense& weight, const Dense& pruned, const PruneOptions& options = {}) {
  detail::check(spmul_prune(detail::to_c(weight), detail::to_c(pruned), detail::to_c(options)));
}

inline bool is_pruned(const Dense& weight, const PruneOptions& options = {}) {
  std::int32_t result = 0;
  detail::check(spmul_is_pruned(detail::to_c(weight), &result, detail::to_c(options)));
  return result != 0;
}

inline void check_async(const Dense& weight, PatternStatus status, const PruneOptions& options = {}) {
  detail::check(spmul_check_async(detail::to_c(weight), status, detail::to_c(options)));
}

/// Throws PatternError for a weight that is not pruned.
inline void compress(const Dense& weight, const Packed& packed, Stream stream = nullptr) {
  Position bad_group{};
  const spmul_status status = spmul_compress(detail::to_c(weight), detail::to_c(packed), &bad_group, stream);
  if (status == SPMUL_ERROR_PATTERN) throw PatternError(spmul_last_error(), bad_group);
  detail::check(status);
}

inline void compress_async(const Dense& weight, const Packed& packed, PatternStatus status, Stream stream = nullptr) {
  detail::check(spmul_compress_async(detail::to_c(weight), detail::to_c(packed), status, stream));
}

inline void to_dense(const Packed& packed, const Dense& weight, Stream stream = nullptr) {
  detail::check(spmul_to_dense(detail::to_c(packed), detail::to_c(weight), stream));
}

inline void linear(const Dense& x, const Packed& weight, const Dense& d, const MultiplyOptions& options = {}) {
  detail::with_c_options(
      options, [&](auto* o) { return spmul_linear(detail::to_c(x), detail::to_c(weight), detail::to_c(d), o); });
}

inline void matmul(const Packed& weight, const Dense& b, const Dense& d, const MultiplyOptions& options = {}) {
  detail::with_c_options(
      options, [&](auto* o) { return spmul_matmul(detail::to_c(weight), detail::to_c(b), detail::to_c(d), o); });
}

inline void grouped_linear(const Dense& x, const Packed& weight, const Dense& ends, const Dense& d,
                           const MultiplyOptions& options = {}) {
  detail::with_c_options(options, [&](auto* o) {
    return spmul_grouped_linear(detail::to_c(x), detail::to_c(weight), detail::to_c(ends), detail::to_c(d), o);
  });
}

inline std::size_t workspace_bytes(const Dense& x, const Packed& weight, const Dense& d,
                                   const MultiplyOptions& options = {}) {
  std::size_t bytes = 0;
  detail::with_c_options(options, [&](auto* o) {
    return spmul_workspace_bytes(detail::to_c(x), detail::to_c(weight), detail::to_c(d), o, &bytes);
  });
  return bytes;
}

inline std::string explain(const Dense& x, const Packed& weight, const Dense& d, const MultiplyOptions& options = {}) {
  std::array<char, 1024> text{};
  detail::with_c_options(options, [&](auto* o) {
    return spmul_explain(detail::to_c(x), detail::to_c(weight), detail::to_c(d), o, text.data(), text.size());
  });
  return text.data();
}

inline std::vector<Plan> list_plans(const Dense& x, const Packed& weight, const Dense& d,
                                    const MultiplyOptions& options = {}) {
  std::vector<Plan> plans;
  std::size_t count = 0;
  do {
    plans.resize(count);
    detail::with_c_options(options, [&](auto* o) {
      return spmul_list_plans(detail::to_c(x), detail::to_c(weight), detail::to_c(d), o, plans.data(), plans.size(),
                              &count);
    });
  } while (count != plans.size());
  return plans;
}

inline Tuned tune(const Dense& x, const Packed& weight, const Dense& d, const MultiplyOptions& options = {}) {
  Tuned tuned;
  detail::with_c_options(options, [&](auto* o) {
    return spmul_tune(detail::to_c(x), detail::to_c(weight), detail::to_c(d), o, &tuned.plan, &tuned.microseconds);
  });
  return tuned;
}

inline void check_plan(const Plan& plan, Device device) { detail::check(spmul_check_plan(&plan, device)); }

inline std::string plan_to_json(const Plan& plan) {
  std::array<char, SPMUL_PLAN_JSON_BYTES> json{};
  detail::check(spmul_plan_to_json(&plan, json.data()));
  return json.data();
}

inline Plan plan_from_json(const std::string& json) {
  Plan plan{};
  detail::check(spmul_plan_from_json(json.c_str(), &plan));
  return plan;
}

}  // namespace spmul
