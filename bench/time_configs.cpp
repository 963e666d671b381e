// Times the configurations of 2:4 products on the GPU, beside the cost model's estimates.
//
// Each line of input is: type features k tokens kernel count rounds duration, as in "bf16 4096 4096 16 auto 40 1 200".
// The `count` configurations with the lowest estimates take turns of `duration` microseconds, the default first, and
// their medians are printed as CSV. The power limit takes some 20000 to show.
#include <algorithm>
#include <iostream>
#include <memory>
#include <random>

#include "core/error.hpp"
#include "cuda/structured/dispatch/hardware.hpp"
#include "cuda/structured/dispatch/tune.hpp"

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

PackedLayout layout_named(const std::string& name, std::int64_t features, std::int64_t k) {
  if (name == "int4") return {Type::bf16, Pattern::two_of_four, features, k, 4, 128};
  for (const Type type : {Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2}) {
    if (concat(type) == name)
      return {type, type == Type::fp32 ? Pattern::one_of_two : Pattern::two_of_four, features, k};
  }
  fail(Status::argument, "there is no type ", name);
}

Kernel kernel_named(const std::string& name) {
  constexpr std::array names{"auto", "narrow", "wide", "mma"};
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), "there is no kernel ", name);
  return static_cast<Kernel>(found - names.begin());
}

void time_product(const std::string& name, std::int64_t features, std::int64_t k, std::int64_t tokens, Kernel kernel,
                  std::size_t count, int rounds, double duration) {
  const Queue queue{gpu(resolve_device(SPMUL_CURRENT_DEVICE))};
  const Hardware& hardware = hardware_of(queue.device.index);
  const PackedLayout layout = layout_named(name, features, k);
  const Type type = layout.type;
  const Type out_type = size_of(type) == 1 ? Type::bf16 : type;
  const auto dense = random_elements(type, features * k), x = random_elements(type, tokens * k);
  const auto packed = allocate(layout.bytes()), out = allocate(tokens * features * size_of(out_type));
  const View weight{dense.get(), type, 1, features, k, 0, k, 1};
  const Product product{{layout, packed.get()},
                        {x.get(), type, 1, tokens, k, 0, k, 1},
                        {out.get(), out_type, 1, tokens, features, 0, features, 1},
                        {},
                        true};
  launch_prune(queue, weight, weight, layout.pattern, PruneMethod::strip);
  launch_compress(queue, weight, product.weight, {}, nullptr);

  std::vector<Candidate> candidates = rank_configs(Problem::of(product, kernel), hardware);
  candidates.resize(std::min(candidates.size(), count));
  const std::vector<float> times = time_candidates(queue, product, candidates, hardware, rounds, duration);
  for (std::size_t i = 0; i < times.size(); ++i) {
    const Config& c = candidates[i].config;
    std::cout << name << ',' << features << ',' << k << ',' << tokens << ',' << static_cast<int>(c.family) << ','
              << c.tile_features << ',' << c.tile_tokens << ',' << c.split << ',' << c.stages << ','
              << c.cluster_features << ',' << c.cluster_tokens << ',' << candidates[i].microseconds << ',' << times[i]
              << '\n';
  }
  std::cout.flush();
}

}  // namespace

int main() {
  std::cout << "type,features,k,tokens,family,tile_features,tile_tokens,split,stages,cluster_features,cluster_tokens,"
               "estimate,microseconds\n";
  std::string type, kernel;
  std::int64_t features = 0, k = 0, tokens = 0;
  std::size_t count = 0;
  int rounds = 0;
  double duration = 0;
  try {
    while (std::cin >> type >> features >> k >> tokens >> kernel >> count >> rounds >> duration) {
      time_product(type, features, k, tokens, kernel_named(kernel), count, std::max(rounds, 1), duration);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
