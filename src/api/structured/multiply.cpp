// The C functions that run, explain and tune a 2:4 product.
#include "api/structured/checks.hpp"
#include "api/structured/plan.hpp"
#include "core/log.hpp"

using namespace spmul;
using namespace spmul::api;

namespace {

std::string explanation(const ProductCall& call) {
  if (call.product.out.is_empty()) return "none: the result is empty";
  return structured_backend(call.queue.device).explain(call.queue, call.product, call.request);
}

void run(const ProductCall& call) {
  const auto& [queue, product, request] = call;
  if (logging::is_enabled(LogLevel::info)) {
    logging::write(LogLevel::info, product.weight.type, " weight ", shape_of(product.weight), " x ", product.tokens(),
                   " tokens on ", queue.device, ": ", explanation(call));
  }
  if (!product.out.is_empty()) structured_backend(queue.device).multiply(queue, product, request);
}

}  // namespace

spmul_status spmul_linear(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                          const spmul_multiply_options* options) {
  return guarded(__func__, [&] { run(check_product(Side::right, weight, x, d, options)); });
}

spmul_status spmul_matmul(const spmul_packed* weight, const spmul_dense* b, const spmul_dense* d,
                          const spmul_multiply_options* options) {
  return guarded(__func__, [&] { run(check_product(Side::left, weight, b, d, options)); });
}

spmul_status spmul_grouped_linear(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* ends,
                                  const spmul_dense* d, const spmul_multiply_options* options) {
  return guarded(__func__, [&] {
    spmul_multiply_options grouped = read_multiply_options(options);
    grouped.struct_size = sizeof(grouped);
    grouped.ends = &required(ends, "ends");
    run(check_product(Side::right, weight, x, d, &grouped));
  });
}

spmul_status spmul_workspace_bytes(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                                   const spmul_multiply_options* options, size_t* bytes) {
  return guarded(__func__, [&] {
    size_t& wanted = required(bytes, "bytes");
    const auto [queue, product, request] = check_product(Side::right, weight, x, d, options);
    wanted = product.out.is_empty() ? 0 : structured_backend(queue.device).workspace_bytes(queue, product);
  });
}

spmul_status spmul_explain(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                           const spmul_multiply_options* options, char* text, size_t capacity) {
  return guarded(__func__,
                 [&] { write_text(explanation(check_product(Side::right, weight, x, d, options)), text, capacity); });
}

spmul_status spmul_list_plans(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                              const spmul_multiply_options* options, spmul_plan* plans, size_t capacity,
                              size_t* count) {
  return guarded(__func__, [&] {
    size_t& found = required(count, "count");
    require(plans != nullptr || capacity == 0, "plans is null, but capacity is ", capacity);
    const auto [queue, product, request] = check_product(Side::right, weight, x, d, options);
    const std::vector<Config> configs = product.out.is_empty()
                                            ? std::vector<Config>(1)
                                            : structured_backend(queue.device).configs(queue, product, request);
    found = configs.size();
    for (size_t i = 0; i < std::min(capacity, found); ++i) plans[i] = PlanFields::of(configs[i], queue.device).plan();
  });
}

spmul_status spmul_tune(const spmul_dense* x, const spmul_packed* weight, const spmul_dense* d,
                        const spmul_multiply_options* options, spmul_plan* best, spmul_timing* timing) {
  return guarded(__func__, [&] {
    spmul_plan& plan = required(best, "best");
    const auto [queue, product, request] = check_product(Side::right, weight, x, d, options);
    const TunedConfig tuned =
        product.out.is_empty() ? TunedConfig{} : structured_backend(queue.device).tune(queue, product, request);
    plan = PlanFields::of(tuned.config, queue.device).plan();
    if (timing != nullptr) *timing = tuned.microseconds;
  });
}
