// Times the configurations of 2:4 products on the GPU, beside the cost model's estimates.
//
// Each line of input is: type features k tokens kernel count, as in "bf16 4096 4096 16 auto 40". The `count`
// configurations with the lowest estimates are timed, the default first, and printed as CSV.
#include <algorithm>
#include <iostream>
#include <memory>
#include <random>

#include "core/error.hpp"
#include "cuda/structured/hardware.hpp"
#include "cuda/structured/tune.hpp"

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

Type type_named(const std::string& name) {
  for (const Type type : {Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2}) {
    if (concat(type) == name) return type;
  }
  fail(Status::argument, "there is no type ", name);
}

Kernel kernel_named(const std::string& name) {
  constexpr std::array names{"auto", "narrow", "wide", "mma"};
  const auto* found = std::ranges::find(names, name);
  require(found != names.end(), "there is no kernel ", name);
  return static_cast<Kernel>(found - names.begin());
}

void time_product(Type type, std::int64_t features, std::int64_t k, std::int64_t tokens, Kernel kernel,
                  std::size_t count) {
  const Queue queue{gpu(resolve_device(SPMUL_CURRENT_DEVICE))};
  const Hardware& hardware = hardware_of(queue.device.index);
  const PackedLayout layout{type, type == Type::fp32 ? Pattern::one_of_two : Pattern::two_of_four, features, k};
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
  std::vector<float> times = time_candidates(queue, product, candidates, hardware, 1, 300);
  if (const char* top = getenv("TOP")) {  // EXPERIMENT
    for (std::size_t i = 0; i < times.size(); ++i) {
      const Config& c = candidates[i].config;
      printf("%s,%ld,%ld,%ld,%d,%d,%d,%d,%d,%d,%d,%d,%.2f,%.2f,1\n", concat(type).c_str(), features, k, tokens,
             (int)c.family, c.tile_features, c.tile_tokens, c.split, c.stages, c.cluster_features, c.cluster_tokens,
             c.variant, candidates[i].microseconds, times[i]);
      candidates[i].microseconds = times[i];
    }
    std::ranges::sort(candidates, {}, &Candidate::microseconds);
    candidates.resize(std::min<std::size_t>(candidates.size(), atoi(top)));
    std::istringstream list(getenv("VARIANTS") ? getenv("VARIANTS") : "");
    const auto base = candidates;
    for (int v; list >> v;)
      for (Candidate c : base) {
        c.config.variant |= v;
        candidates.push_back(c);
      }
    times = time_candidates(queue, product, candidates, hardware, getenv("ROUNDS") ? atoi(getenv("ROUNDS")) : 1,
                            atof(getenv("ROUND")));
  }
  for (std::size_t i = 0; i < times.size(); ++i) {
    const Config& c = candidates[i].config;
    std::cout << type << ',' << features << ',' << k << ',' << tokens << ',' << static_cast<int>(c.family) << ','
              << c.tile_features << ',' << c.tile_tokens << ',' << c.split << ',' << c.stages << ','
              << c.cluster_features << ',' << c.cluster_tokens << ',' << c.variant << ',' << candidates[i].microseconds
              << ',' << times[i] << ",2\n";
  }
  std::cout.flush();
}

}  // namespace

int main() {
  std::cout << "type,features,k,tokens,family,tile_features,tile_tokens,split,stages,cluster_features,cluster_tokens,"
               "variant,estimate,microseconds,pass\n";
  std::string type, kernel;
  std::int64_t features = 0, k = 0, tokens = 0;
  std::size_t count = 0;
  try {
    const Hardware& h = hardware_of(resolve_device(0));  // EXPERIMENT
    for (int c : h.resident_clusters) std::cerr << c << ' ';
    std::cerr << h.name << ' ' << h.l2_bytes << ' ' << h.memory_bytes_per_microsecond << ' ' << h.shared_bytes_per_block
              << ' ' << h.shared_bytes_per_multiprocessor << '\n';
    while (std::cin >> type >> features >> k >> tokens >> kernel >> count) {
      time_product(type_named(type), features, k, tokens, kernel_named(kernel), count);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
