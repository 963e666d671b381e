// The multiply and the search.
#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "mark.hpp"
#include "native.hpp"
#include "operands.hpp"

using namespace spmul::dropin;

namespace {

/// What the caller of a multiply or a search passes, beside the handle and the plan.
struct Arguments {
  const void *alpha, *a, *b, *beta, *c;
  void* d;
  cudaStream_t* streams;
  std::int32_t stream_count;
};

const void* aligned(const void* data, const char* name) {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(required(data, name)) % 16;
  require_supported(offset == 0, name, " lies ", offset, " bytes past a multiple of 16; expected an aligned address");
  return data;
}

float read_float(const void* address) {
  float value = 0;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

spmul_activation activation_of(const Epilogue& epilogue) {
  spmul_activation activation = spmul_multiply_defaults().activation;
  if (epilogue.gelu != 0) {
    activation.kind = SPMUL_GELU_TANH;
    activation.scale = epilogue.gelu_scaling;
  } else if (epilogue.relu != 0) {
    activation.kind = SPMUL_RELU;
    activation.threshold = epilogue.relu_threshold;
    activation.upper_bound = epilogue.relu_upper_bound;
  }
  return activation;
}

/// A product as spmul_linear takes it: with the weight on the right. So for a structured A, everything is transposed.
class Linear {
 public:
  Linear(const Handle& handle, const Matmul& matmul, const Arguments& given)
      : device_(handle.device), is_transposed_(matmul.a.is_structured) {
    aligned(given.a, "a");
    aligned(given.b, "b");
    weight_ = packed_operand(matmul.weight(), is_transposed_ ? given.a : given.b, device_);
    x_ = is_transposed_ ? oriented(matmul.b, given.b) : oriented(matmul.a, given.a);
    d_ = oriented(matmul.d, aligned(given.d, "d"));
    const bool has_batches = weight_.batches > 1 || x_.batches > 1;
    require(!has_batches || d_.batches > 1, "d has a BATCH_STRIDE of 0, so its batches would overwrite one another");

    require(given.stream_count >= 0, "stream_count is ", given.stream_count, "; expected at least 0");
    if (given.stream_count > 0) options_.stream = *required(given.streams, "streams");
    options_.fast = 1;  // cuSPARSELt computes fp32 in TF32, and sums fp8 in the short accumulator.
    options_.activation = activation_of(matmul.epilogue);
    set_alpha(matmul.epilogue, required(given.alpha, "alpha"));
    set_beta(matmul, given.beta, given.c);
    set_bias(matmul);
    weight_ = given_weight_.emplace(weight_, !matmul.weight().is_row_major, handle.writer, options_.stream).readable();
  }

  Linear(const Linear&) = delete;  // The options point into the object.
  Linear& operator=(const Linear&) = delete;

  void use(const spmul_plan& plan) {
    plan_ = plan;
    options_.plan = &plan_;
  }

  void run(const char* function) const {
    if (is_logged(Topic::trace)) {
      std::array<char, 1024> text{};
      check(native().explain(&x_, &weight_, &d_, &options_, text.data(), text.size()));
      log(Topic::trace, function, text.data());
    }
    check(native().linear(&x_, &weight_, &d_, &options_));
    given_weight_->guard(d_);  // NOLINT(bugprone-unchecked-optional-access): the constructor fills it.
  }

  /// As many as have a configuration id.
  [[nodiscard]] std::vector<spmul_plan> plans() const {
    std::vector<spmul_plan> plans(config_id_count - first_plan_id);
    std::size_t count = 0;
    check(native().list_plans(&x_, &weight_, &d_, &options_, plans.data(), plans.size(), &count));
    plans.resize(std::min(count, plans.size()));
    return plans;
  }

  [[nodiscard]] spmul_plan fastest_plan() const {
    spmul_plan best{};
    check(native().tune(&x_, &weight_, &d_, &options_, &best, nullptr));
    return best;
  }

  [[nodiscard]] bool suits_device(const spmul_plan& plan) const {
    return native().check_plan(&plan, device_) == SPMUL_SUCCESS;
  }

  [[nodiscard]] bool reads_c() const { return options_.c != nullptr; }
  [[nodiscard]] bool accumulates_in_place() const { return reads_c() && c_.data == d_.data; }

 private:
  [[nodiscard]] spmul_dense oriented(const Matrix& matrix, const void* data) const {
    return dense_operand(is_transposed_ ? matrix.transposed() : matrix, data, device_);
  }

  /// Keeps `operand` in `storage`, unless it has no data.
  static const spmul_dense* keep(spmul_dense& storage, const spmul_dense& operand) {
    storage = operand;
    return operand.data == nullptr ? nullptr : &storage;
  }

  /// Biases and vectors have a value for each row of a structured A, or each column of a structured B.
  [[nodiscard]] spmul_dense by_feature(const void* data, spmul_type type = SPMUL_FP32) const {
    return {const_cast<void*>(data), unknown_bytes, type, device_, 1, weight_.rows, 0, 1};
  }

  [[nodiscard]] spmul_dense scalar(const void* data) const {
    return {const_cast<void*>(data), sizeof(float), SPMUL_FP32, device_, 1, 1};
  }

  void set_alpha(const Epilogue& epilogue, const void* alpha) {
    const bool is_vector = epilogue.alpha_is_vector != 0;
    options_.alpha = is_vector ? 1 : read_float(alpha);
    options_.row_scale = keep(row_scale_, scalar(epilogue.scale(scaled_a)));
    options_.col_scale = keep(col_scale_, is_vector ? by_feature(alpha) : scalar(epilogue.scale(scaled_b)));
  }

  void set_beta(const Matmul& matmul, const void* beta, const void* c) {
    const Epilogue& epilogue = matmul.epilogue;
    const bool is_vector = epilogue.beta_is_vector != 0;
    if (epilogue.alpha_is_vector != 0 && !is_vector) return;  // NVIDIA's library ignores a scalar beta here.
    required(beta, "beta");
    options_.beta = is_vector ? 1 : read_float(beta);
    if (options_.beta == 0) return;
    options_.beta_scale = keep(beta_scale_, is_vector ? by_feature(beta) : scalar(epilogue.scale(scaled_c)));
    options_.c = keep(c_, oriented(matmul.c, aligned(c, "c")));
  }

  void set_bias(const Matmul& matmul) {
    const bool is_integer = matmul.c.type == SPMUL_INT8 || matmul.c.type == SPMUL_INT32;
    options_.bias = keep(bias_, by_feature(matmul.epilogue.bias, is_integer ? spmul_type{SPMUL_FP32} : matmul.c.type));
    bias_.batch_stride = matmul.epilogue.bias_stride;
    bias_.batches = bias_.batch_stride == 0 ? 1 : matmul.d.batches;
  }

  spmul_device device_;
  bool is_transposed_;
  std::optional<GivenWeight> given_weight_;
  spmul_packed weight_{};
  spmul_dense x_{}, d_{}, c_{}, bias_{}, row_scale_{}, col_scale_{}, beta_scale_{};
  spmul_plan plan_{};
  spmul_multiply_options options_ = spmul_multiply_defaults();
};

/// A plan that was made with a bias takes the one that its descriptor has now. Nothing else of a plan can change.
Matmul current_product(const Plan& plan) {
  Matmul product = plan.matmul;
  if (product.epilogue.bias == nullptr) return product;
  const std::optional<Matmul> now = try_load<Matmul>(plan.descriptor);
  if (now && now->serial == product.serial && now->bias_seal == now->seal()) product.epilogue.bias = now->epilogue.bias;
  return product;
}

/// An id past the end of the list means the default, as the ids before its start do.
std::optional<spmul_plan> plan_of_config(std::int32_t id, const Matmul& matmul, const Linear& linear) {
  if (id < first_plan_id) return std::nullopt;

  // Listing takes longer than a launch, and PyTorch makes a new plan for every call, so each thread remembers.
  using Key = std::tuple<std::int32_t, Matrix, Matrix, Matrix, bool>;
  thread_local std::array<std::pair<Key, spmul_plan>, 16> recent{};
  thread_local std::size_t oldest = 0;
  const Key key{id, matmul.a, matmul.b, matmul.d, linear.reads_c()};
  for (const auto& [known, plan] : recent) {
    if (known == key && linear.suits_device(plan)) return plan;
  }
  const std::vector<spmul_plan> plans = linear.plans();
  const std::size_t index = id - first_plan_id;
  const spmul_plan& plan = plans[index < plans.size() ? index : 0];
  recent[oldest++ % recent.size()] = {key, plan};
  return plan;
}

/// The list starts with the default, whose id of 0 spares later calls the listing.
std::int32_t config_id_of(const spmul_plan& plan, const std::vector<spmul_plan>& plans) {
  const auto found = std::ranges::find_if(
      plans, [&](const spmul_plan& other) { return std::ranges::equal(other.opaque, plan.opaque); });
  if (found == plans.begin() || found == plans.end()) return 0;
  return first_plan_id + static_cast<std::int32_t>(found - plans.begin());
}

/// Leaves the memory alone if the selection has since been destroyed or replaced.
void report_to_selection(const Plan& plan) {
  std::optional<Selection> selection = try_load<Selection>(plan.selection);
  if (!selection || selection->serial != plan.selection_serial) return;
  selection->config_id = plan.config_id;
  store(*selection, plan.selection);
}

}  // namespace

cusparseStatus_t cusparseLtMatmul(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                  const void* alpha, const void* a, const void* b, const void* beta, const void* c,
                                  void* d, void* /*workspace*/, cudaStream_t* streams, int32_t stream_count) {
  return guarded(__func__, [&] {
    const auto settings = load<Handle>(handle, "handle");
    const auto record = load<Plan>(plan, "plan");
    Linear linear(settings, current_product(record), {alpha, a, b, beta, c, d, streams, stream_count});
    const auto chosen = record.searched ? record.searched : plan_of_config(record.config_id, record.matmul, linear);
    if (chosen) linear.use(*chosen);
    linear.run("cusparseLtMatmul");
  });
}

cusparseStatus_t cusparseLtMatmulSearch(const cusparseLtHandle_t* handle, cusparseLtMatmulPlan_t* plan,
                                        const void* alpha, const void* a, const void* b, const void* beta,
                                        const void* c, void* d, void* /*workspace*/, cudaStream_t* streams,
                                        int32_t stream_count) {
  return guarded(__func__, [&] {
    const auto settings = load<Handle>(handle, "handle");
    auto record = load<Plan>(plan, "plan");
    Linear linear(settings, current_product(record), {alpha, a, b, beta, c, d, streams, stream_count});
    const spmul_plan fastest = linear.fastest_plan();
    record.searched = fastest;
    record.config_id = config_id_of(fastest, linear.plans());
    store(record, plan);
    report_to_selection(record);
    linear.use(fastest);
    if (!linear.accumulates_in_place()) linear.run("cusparseLtMatmulSearch");
  });
}
