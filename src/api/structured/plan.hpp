#pragma once

#include <string>

#include "core/structured/product.hpp"

namespace spmul::api {

/// What a spmul_plan holds.
struct PlanFields {
  std::int32_t release = 0;
  /// These tell the model of card. Both are 0 for the CPU.
  std::int32_t card_name_hash = 0, multiprocessors = 0;
  Config config;

  static PlanFields of(const Config& config, Device device);
  static PlanFields from(const spmul_plan& plan);
  [[nodiscard]] spmul_plan plan() const;

  /// Says why the plan is not for this release and device, or is empty if it is.
  [[nodiscard]] std::string mismatch(Device device) const;
};

}  // namespace spmul::api
