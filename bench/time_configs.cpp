// Times the configurations of 2:4 products on the GPU, beside the cost model's estimates, for fit_rates.
//
// Each line of input is: type features k tokens kernel count rounds duration, as in "bf16 4096 4096 16 auto 40 1 200".
// The `count` configurations with the lowest estimates take turns of `duration` microseconds, the default first. The
// power limit takes some 20000 to show. The output is a line for the card, then one for each configuration.
#include <memory>
#include <numeric>
#include <random>

#include "cuda/backend.hpp"
#include "cuda/runtime.hpp"
#include "cuda/structured/dispatch/tune.hpp"
#include "timed_product.hpp"

using namespace spmul;
using namespace spmul::cuda;

namespace {

std::shared_ptr<std::byte> allocate(std::int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating");
  return {static_cast<std::byte*>(data), cudaFree};
}

/// Normal values, since the power that a multiply draws, and so the clock, depends on its data.
std::shared_ptr<std::byte> random_elements(Type type, std::int64_t count) {
  const std::int64_t distinct = std::min<std::int64_t>(count, 100003), element = size_of(type);
  std::vector<std::byte> values(distinct * element);
  std::mt19937 engine(std::random_device{}());
  std::normal_distribution<float> normal(0, type == Type::int8 ? 30 : 1);
  for (std::int64_t i = 0; i < distinct; ++i) store_real(values.data(), type, i, normal(engine));
  auto memory = allocate(count * element);
  check(cudaMemcpy(memory.get(), values.data(), values.size(), cudaMemcpyDefault), "copying");
  for (std::int64_t done = distinct; done < count; done *= 2) {
    check(cudaMemcpy(memory.get() + done * element, memory.get(), std::min(done, count - done) * element,
                     cudaMemcpyDefault),
          "copying");
  }
  return memory;
}

/// Each token picks a group, and some groups are several times as popular as others.
std::shared_ptr<std::byte> random_ends(std::int64_t groups, std::int64_t tokens) {
  std::mt19937 engine(std::random_device{}());
  std::vector<double> popularity(groups);
  std::ranges::generate(popularity, [&] { return std::lognormal_distribution<>(0, 0.7)(engine); });
  std::discrete_distribution<> pick(popularity.begin(), popularity.end());
  std::vector<std::int32_t> ends(groups);
  for (std::int64_t token = 0; token < tokens; ++token) ++ends[pick(engine)];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  auto memory = allocate(4 * groups);
  check(cudaMemcpy(memory.get(), ends.data(), 4 * groups, cudaMemcpyDefault), "copying");
  return memory;
}

Kernel kernel_named(const std::string& name) {
  constexpr std::array names{"auto", "narrow", "wide", "mma"};
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), "there is no kernel ", name);
  return static_cast<Kernel>(found - names.begin());
}

void time_product(Queue queue, const Case& of, Kernel kernel, std::size_t count, int rounds, double duration) {
  Product product = of.product();
  const Type type = product.weight.type;
  const std::int64_t groups = product.batches();
  const auto dense = random_elements(type, groups * of.features * of.k), x = random_elements(type, of.tokens * of.k);
  const auto packed = allocate(packed_extent(product.weight));
  const auto out = random_elements(product.out.type, of.tokens * of.features), ends = random_ends(groups, of.tokens);
  if (product.is_grouped()) product.ends.data = ends.get();
  // Timing writes elsewhere, so the epilogue's operands can lie in the output.
  for (View* operand : {&product.epilogue.bias, &product.epilogue.residual}) {
    if (operand->is_present()) operand->data = out.get();
  }
  product.weight.data = packed.get();
  product.x.data = x.get();
  product.out.data = out.get();
  const View weight{dense.get(), type, groups, of.features, of.k, of.features * of.k, of.k, 1};
  structured_backend().prune(queue, weight, weight, product.weight.pattern, PruneMethod::strip);
  structured_backend().compress_async(queue, weight, product.weight, {});

  std::vector<Choice> choices = rank_choices(Problem::of(product, hardware_of(queue.device.index), kernel));
  choices.resize(std::min(choices.size(), count));
  const std::vector<float> times = time_choices(queue, product, choices, rounds, duration);
  for (std::size_t i = 0; i < times.size(); ++i) {
    write_line(TimedProduct{of, choices[i].config, choices[i].microseconds, times[i]});
  }
}

}  // namespace

int main() try {
  const Queue queue{gpu(resolve_device(SPMUL_CURRENT_DEVICE))};
  write_line(hardware_of(queue.device.index));
  Case of;
  std::string kernel;
  std::size_t count = 0;
  int rounds = 0;
  double duration = 0;
  while (std::cin >> of.type >> of.features >> of.k >> of.tokens >> kernel >> count >> rounds >> duration) {
    time_product(queue, of, kernel_named(kernel), count, std::max(rounds, 1), duration);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
