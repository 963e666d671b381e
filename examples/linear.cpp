// Packs an int8 weight once and multiplies two batches of tokens by it, with a scale for each feature, on the CPU.
// On a GPU, give each view device memory and spmul::gpu(), and the options a stream.
#include <cstdint>
#include <iostream>
#include <spmul/spmul.hpp>
#include <vector>

namespace {

template <class T>
spmul::Dense view(const std::vector<T>& values, spmul::Type type, std::int64_t rows, std::int64_t cols) {
  return spmul::Dense::row_major(values.data(), values.size() * sizeof(T), type, rows, cols);
}

void run() {
  using spmul::Type;
  constexpr std::int64_t features = 32, inputs = 64;
  std::vector<std::int8_t> weight_values(features * inputs, 3);
  const std::vector<float> scales(features, 0.5F);
  const spmul::Dense weight = view(weight_values, Type::int8, features, inputs);

  spmul::Packed packed{.type = Type::int8, .rows = features, .cols = inputs};
  std::vector<std::byte> storage(spmul::packed_bytes(packed));
  packed.data = storage.data();
  packed.bytes = storage.size();
  spmul::prune(weight, weight);
  spmul::compress(weight, packed);

  for (const std::int64_t tokens : {1, 17}) {
    const std::vector<std::int8_t> x(tokens * inputs, 2);
    std::vector<float> y(tokens * features);
    spmul::linear(view(x, Type::int8, tokens, inputs), packed, view(y, Type::fp32, tokens, features),
                  {.col_scale = view(scales, Type::fp32, 1, features)});
    std::cout << "tokens: " << tokens << ", last output: " << y.back() << '\n';
  }
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
