#pragma once

#include <string>

#include "core/structured/product.hpp"

namespace spmul::api {

/// What a spmul_plan holds.
struct PlanRecord {
  std::int32_t release = 0;
  /// The model of card; both are 0 for the CPU.
  std::int32_t card_name_hash = 0, multiprocessors = 0;
  Config config;

  static PlanRecord of(const Config& config, Device device);
  static PlanRecord from(const spmul_plan& plan);
  [[nodiscard]] spmul_plan plan() const;

  /// Why the plan is not for this release and device; empty if it is.
  [[nodiscard]] std::string mismatch(Device device) const;
};

}  // namespace spmul::api
