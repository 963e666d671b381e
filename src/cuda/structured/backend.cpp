#include "cuda/backend.hpp"

#include <unordered_map>

#include "core/log.hpp"
#include "cuda/structured/align_rows.hpp"
#include "cuda/structured/dispatch/tune.hpp"
#include "cuda/structured/weights/operations.hpp"

namespace spmul::cuda {
namespace {

Problem problem_of(Queue queue, const Product& product, Kernel asked) {
  return Problem::of(product, hardware_of(queue.device.index), asked);
}

std::int64_t wanted_workspace(Queue queue, const Product& product) {
  return input_of(product, hardware_of(queue.device.index)) == Problem::Input::irregular ? aligned_bytes(product.x) : 0;
}

/// The product that the kernels run, whose x is in the workspace if it gains by that.
Product with_workspace(Queue queue, Product product, const Request& request) {
  const std::int64_t wanted = request.workspace.empty() ? 0 : wanted_workspace(queue, product);
  if (wanted > 0 && wanted <= std::ssize(request.workspace))
    product.x = aligned_form(product.x, request.workspace.data());
  return product;
}

/// As with_workspace, and starts the copy.
Product prepare(Queue queue, const Product& given, const Request& request) {
  const Product product = with_workspace(queue, given, request);
  if (product.x.data != given.x.data) launch_align_rows(queue, given.x, product.x);
  return product;
}

/// Follows the plan if it can run. Choosing takes longer than a launch and a model repeats its shapes, so each thread
/// remembers its choices.
Choice choose(Queue queue, const Product& product, const Request& request) {
  struct Known {
    std::optional<Config> plan;
    Choice choice;
  };
  constexpr std::size_t most_choices = 8192;  // A server meets a new token count with most batches.
  constexpr std::uint64_t prime = 8191;
  thread_local std::unordered_multimap<std::uint64_t, Known> known;
  const Problem problem = problem_of(queue, product, request.kernel);
  const std::uint64_t hash = (problem.features * prime + problem.slices) * prime + problem.tokens;
  for (auto [at, end] = known.equal_range(hash); at != end; ++at) {
    if (at->second.plan == request.config && at->second.choice.problem == problem) return at->second.choice;
  }
  if (known.size() == most_choices) known.clear();
  const std::optional<Choice> planned = request.config ? choice_of(*request.config, problem) : std::nullopt;
  return known.emplace(hash, Known{request.config, planned ? *planned : rank_choices(problem).front()})->second.choice;
}

class GpuBackend final : public StructuredBackend {
 public:
  void prune(Queue queue, const View& weight, const View& pruned, Pattern pattern, PruneMethod method) const override {
    const DeviceScope scope(queue);
    launch_prune(queue, weight, pruned, pattern, method);
  }

  void check_async(Queue queue, const View& weight, Pattern pattern, PatternStatus status) const override {
    const DeviceScope scope(queue);
    reset_status(queue, status);
    launch_check(queue, weight, pattern, status);
  }

  void compress_async(Queue queue, const View& weight, const PackedView& packed, PatternStatus status) const override {
    const DeviceScope scope(queue);
    reset_status(queue, status);
    visit_format(packed, [&](const auto& format) { launch_compress(queue, weight, format, status, nullptr); });
  }

  void to_dense(Queue queue, const PackedView& packed, const View& weight) const override {
    const DeviceScope scope(queue);
    visit_format(packed, [&](const auto& format) { launch_expand(queue, format, weight); });
  }

  void quantize_rows(Queue queue, const RowQuantization& call) const override {
    const DeviceScope scope(queue);
    launch_quantize_rows(queue, call);
  }

  void pack_both_ways(Queue queue, const TwoWayPacking& call) const override {
    const DeviceScope scope(queue);
    reset_status(queue, {call.overfull, nullptr});
    launch_pack_both_ways(queue, call);
  }

  void apply_mask(Queue queue, const View& weight, const View& mask, const View& masked) const override {
    const DeviceScope scope(queue);
    launch_apply_mask(queue, weight, mask, masked);
  }

  [[nodiscard]] std::int64_t check(Queue queue, const View& weight, Pattern pattern) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, "is_pruned");
    return check_and_wait(queue, weight, pattern, nullptr);
  }

  [[nodiscard]] std::int64_t compress(Queue queue, const View& weight, const PackedView& packed) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, "compress");
    return check_and_wait(queue, weight, packed.pattern, &packed);
  }

  void multiply(Queue queue, const Product& given, const Request& request) const override {
    const DeviceScope scope(queue);
    const Product product = prepare(queue, given, request);
    const Choice choice = choose(queue, product, request);
    if (request.config && request.config != choice.config) {
      logging::write(LogLevel::warning, "the plan does not suit this product; using the default kernel");
    }
    launch_product(queue, product, choice);
  }

  [[nodiscard]] std::string explain(Queue queue, const Product& product, const Request& request) const override {
    const DeviceScope scope(queue);
    const Choice choice = choose(queue, with_workspace(queue, product, request), request);
    if (request.config == choice.config) return describe(choice.config) + ": the plan names it";
    return concat(describe(choice.config), ": ", request.config ? "the plan does not suit this product, and " : "",
                  reason_for(choice));
  }

  [[nodiscard]] std::int64_t workspace_bytes(Queue queue, const Product& product) const override {
    const DeviceScope scope(queue);
    return wanted_workspace(queue, product);
  }

  [[nodiscard]] std::vector<Config> configs(Queue queue, const Product& product,
                                            const Request& request) const override {
    const DeviceScope scope(queue);
    std::vector<Config> found;
    for (const Choice& choice :
         rank_choices(problem_of(queue, with_workspace(queue, product, request), request.kernel)))
      found.push_back(choice.config);
    return found;
  }

  [[nodiscard]] TunedConfig tune(Queue queue, const Product& given, const Request& request) const override {
    const DeviceScope scope(queue);
    require_not_capturing(queue, "tune");
    const Product product = prepare(queue, given, request);
    return find_fastest(queue, product, rank_choices(problem_of(queue, product, request.kernel)));
  }
};

}  // namespace

const StructuredBackend& structured_backend() {
  static const GpuBackend backend;
  return backend;
}

}  // namespace spmul::cuda
