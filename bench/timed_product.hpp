// A line of what time_configs writes and fit_rates reads.
#pragma once

#include <algorithm>
#include <iostream>

#include "core/error.hpp"
#include "cuda/structured/dispatch/choice.hpp"

namespace spmul::cuda {

/// A product with row-major operands and no epilogue. The type "int4" is bf16 with 4-bit levels.
struct Case {
  std::string type;
  std::int64_t features = 0, k = 0, tokens = 0;

  /// Its operands have no memory yet.
  [[nodiscard]] Product product() const {
    const bool has_levels = type == "int4";
    constexpr std::array types{Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2};
    const auto* found = std::ranges::find(types, has_levels ? "bf16" : type, [](Type each) { return concat(each); });
    require(found != types.end(), "there is no type ", type);
    const Pattern pattern = *found == Type::fp32 ? Pattern::one_of_two : Pattern::two_of_four;
    return {.weight = {*found, pattern, features, k, has_levels ? 4 : 0, has_levels ? 128 : 0},
            .x = {nullptr, *found, 1, tokens, k, 0, k, 1},
            .out = {nullptr, size_of(*found) == 1 ? Type::bf16 : *found, 1, tokens, features, 0, features, 1},
            .fast = true};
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
