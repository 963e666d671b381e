// A line of what time_configs writes and fit_rates reads.
#pragma once

#include <algorithm>
#include <iostream>

#include "core/error.hpp"
#include "cuda/structured/dispatch/choice.hpp"

namespace spmul::cuda {

/// A product with row-major operands. Its `type` is an element type, or "int4" for bf16 with 4-bit levels, and then any
/// of +bias, +gelu, +gated, +residual, +exact (which leaves out the option fast) and /groups, as in "bf16+gated/128".
struct Case {
  std::string type;
  std::int64_t features = 0, k = 0, tokens = 0;

  [[nodiscard]] bool has(const char* option) const { return type.find(option) != std::string::npos; }

  /// Its operands have no memory yet, and the optional ones only an address that marks them as present.
  [[nodiscard]] Product product() const {
    const std::string name = type.substr(0, type.find_first_of("+/"));
    const bool has_levels = name == "int4";
    constexpr std::array types{Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2};
    const auto* found = std::ranges::find(types, has_levels ? "bf16" : name, [](Type each) { return concat(each); });
    require(found != types.end(), "there is no type ", name);
    const Pattern pattern = *found == Type::fp32 && !has("+exact") ? Pattern::one_of_two : Pattern::two_of_four;
    const std::int64_t width = has("+gated") ? features / 2 : features;
    Product product{.weight = {*found, pattern, features, k, has_levels ? 4 : 0, has_levels ? 128 : 0},
                    .x = {nullptr, *found, 1, tokens, k, 0, k, 1},
                    .out = {nullptr, size_of(*found) == 1 ? Type::bf16 : *found, 1, tokens, width, 0, width, 1},
                    .fast = !has("+exact")};
    alignas(16) static std::byte present;
    Epilogue& epilogue = product.epilogue;
    if (has("+gelu")) epilogue.activation.kind = Activation::gelu_tanh;
    if (has("+gated")) epilogue = {.activation = {Activation::silu}, .up_rows = width};
    if (has("+bias")) epilogue.bias = {&present, product.out.type, 1, tokens, features, 0, 0, 1};
    if (has("+residual")) (epilogue.residual = product.out).data = &present;
    if (has("/")) {
      const std::int64_t groups = std::stoi(type.substr(type.find('/') + 1));
      product.weight.batch_bytes = packed_extent(product.weight);
      product.weight.batches = product.out.batches = groups;
      product.ends = {&present, Type::int32, 1, 1, groups, 0, 0, 1};
    }
    return product;
  }

  bool operator==(const Case&) const = default;
};

struct TimedProduct {
  Case of;
  Config config;
  double estimate = 0, microseconds = 0;
};

/// These two call field(value) for each column, so that one list serves for writing and for reading.
template <class Field>
void for_each_field(TimedProduct& line, Field field) {
  Config& c = line.config;
  auto family = static_cast<int>(c.family);
  field(line.of.type, line.of.features, line.of.k, line.of.tokens, family, c.tile_features, c.tile_tokens, c.split,
        c.stages, c.cluster_features, c.cluster_tokens, line.estimate, line.microseconds);
  c.family = static_cast<Family>(family);
}

template <class Field>
void for_each_field(Hardware& card, Field field) {
  field(card.compute_capability, card.multiprocessors, card.shared_bytes_per_block,
        card.shared_bytes_per_multiprocessor, card.l2_bytes, card.memory_bytes_per_microsecond);
  for (int& clusters : card.resident_clusters) field(clusters);
}

template <class Record>
void write_line(Record record) {
  for_each_field(record, [](const auto&... values) { ((std::cout << values << ' '), ...); });
  std::cout << '\n' << std::flush;
}

template <class Record>
bool read_line(Record& record) {
  for_each_field(record, [](auto&... values) { (std::cin >> ... >> values); });
  return !std::cin.fail();
}

}  // namespace spmul::cuda
