#include "cuda/backend.hpp"

#include <unordered_map>

#include "core/log.hpp"
#include "cuda/structured/dispatch/hardware.hpp"
#include "cuda/structured/dispatch/tune.hpp"
#include "cuda/structured/verdict.hpp"

namespace spmul::cuda {
namespace {

/// Ranking takes longer than a launch, and a model repeats its shapes, so each thread remembers its choices.
Config default_config(const Problem& problem, const Hardware& hardware) {
  struct Choice {
    const Hardware* hardware;
    Problem problem;
    Config config;
  };
  constexpr std::size_t most_choices = 8192;
  thread_local std::unordered_multimap<std::int64_t, Choice> known;
  const std::int64_t key = (problem.features * 8191 + problem.slices) * 8191 + problem.tokens;
  for (auto [at, end] = known.equal_range(key); at != end; ++at) {
    if (at->second.hardware == &hardware && at->second.problem == problem) return at->second.config;
  }
  if (known.size() == most_choices) known.clear();
  const Config config = rank_configs(problem, hardware).front().config;
  known.emplace(key, Choice{&hardware, problem, config});
  return config;
}

bool follows_plan(const Request& request, const Problem& problem, const Hardware& hardware) {
  return request.config && can_run(*request.config, problem, hardware);
}

void reset(Queue queue, PatternStatus status) {
  static_assert(no_bad_group == -1);
  if (status.is_bad != nullptr) {
    check(cudaMemsetAsync(status.is_bad, 0, sizeof(*status.is_bad), stream_of(queue)), "resetting a status");
  }
  if (status.first_group != nullptr) {
    check(cudaMemsetAsync(status.first_group, 0xFF, sizeof(*status.first_group), stream_of(queue)),
          "resetting a status");
  }
}

class GpuBackend final : public StructuredBackend {
 public:
  void prune(Queue queue, const View& weight, const View& pruned, Pattern pattern, PruneMethod method) const override {
    const DeviceScope scope(queue);
    launch_prune(queue, weight, pruned, pattern, method);
  }

  void check_async(Queue queue, const View& weight, Pattern pattern, PatternStatus status) const override {
    const DeviceScope scope(queue);
    reset(queue, status);
    launch_check(queue, weight, pattern, status);
  }

  void compress_async(Queue queue, const View& weight, const PackedView& packed, PatternStatus status) const override {
    const DeviceScope scope(queue);
    reset(queue, status);
    launch_compress(queue, weight, packed, status, nullptr);
  }

  void to_dense(Queue queue, const PackedView& packed, const View& weight) const override {
    const DeviceScope scope(queue);
    launch_expand(queue, packed, weight);
  }

  [[nodiscard]] std::int64_t check(Queue queue, const View& weight, Pattern pattern) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, "is_pruned");
    const Verdict verdict(queue);
    launch_check(queue, weight, pattern, verdict.status());
    return verdict.first_bad_group();
  }

  [[nodiscard]] std::int64_t compress(Queue queue, const View& weight, const PackedView& packed) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, "compress");
    const Verdict verdict(queue);
    launch_check(queue, weight, packed.pattern, verdict.status());
    launch_compress(queue, weight, packed, {}, verdict.status().first_group);
    return verdict.first_bad_group();
  }

  void multiply(Queue queue, const Product& product, const Request& request) const override {
    const DeviceScope scope(queue);
    const Hardware& hardware = hardware_of(queue.device.index);
    const Problem problem = Problem::of(product, request.kernel);
    if (follows_plan(request, problem, hardware)) return launch_product(queue, product, *request.config, hardware);
    if (request.config)
      logging::write(LogLevel::warning, "the plan does not suit this product; using the default kernel");
    launch_product(queue, product, default_config(problem, hardware), hardware);
  }

  [[nodiscard]] std::string explain(Queue queue, const Product& product, const Request& request) const override {
    const DeviceScope scope(queue);
    const Hardware& hardware = hardware_of(queue.device.index);
    const Problem problem = Problem::of(product, request.kernel);
    if (follows_plan(request, problem, hardware)) return describe(*request.config) + ": the plan names it";
    const Config config = default_config(problem, hardware);
    return concat(describe(config), ": ", request.config ? "the plan does not suit this product, and " : "",
                  reason_for(config, problem, hardware));
  }

  [[nodiscard]] std::vector<Config> configs(Queue queue, const Product& product, Kernel kernel) const override {
    const DeviceScope scope(queue);
    std::vector<Config> found;
    for (const Candidate& candidate : rank_configs(Problem::of(product, kernel), hardware_of(queue.device.index))) {
      found.push_back(candidate.config);
    }
    return found;
  }

  [[nodiscard]] TunedConfig tune(Queue queue, const Product& product, Kernel kernel) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, "tune");
    const Hardware& hardware = hardware_of(queue.device.index);
    return find_fastest(queue, product, rank_configs(Problem::of(product, kernel), hardware), hardware);
  }
};

}  // namespace

const StructuredBackend& structured_backend() {
  static const GpuBackend backend;
  return backend;
}

}  // namespace spmul::cuda
