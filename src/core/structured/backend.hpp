#pragma once

#include <string>
#include <vector>

#include "core/structured/product.hpp"
#include "core/structured/row_quantization.hpp"
#include "core/structured/two_way_packing.hpp"

namespace spmul {

/// What PatternStatus::first_group holds for a pruned weight.
inline constexpr std::int64_t no_bad_group = -1;

struct TunedConfig {
  Config config;
  spmul_timing microseconds{};
};

/// The 2:4 operations of one kind of device. Arguments have been checked. Weights may be empty, but not a product's
/// output. A bad group is reported as (batch * rows + row) * cols + its first column.
class StructuredBackend {
 public:
  virtual ~StructuredBackend() = default;

  virtual void prune(Queue queue, const View& weight, const View& pruned, Pattern pattern,
                     PruneMethod method) const = 0;
  virtual void check_async(Queue queue, const View& weight, Pattern pattern, PatternStatus status) const = 0;
  virtual void compress_async(Queue queue, const View& weight, const PackedView& packed,
                              PatternStatus status) const = 0;
  virtual void to_dense(Queue queue, const PackedView& packed, const View& weight) const = 0;
  virtual void quantize_rows(Queue queue, const RowQuantization& call) const = 0;
  virtual void pack_both_ways(Queue queue, const TwoWayPacking& call) const = 0;
  virtual void apply_mask(Queue queue, const View& weight, const View& mask, const View& masked) const = 0;

  /// Waits, and returns the first bad group.
  [[nodiscard]] virtual std::int64_t check(Queue queue, const View& weight, Pattern pattern) const = 0;
  /// As check; `packed` is written only if there is no bad group.
  [[nodiscard]] virtual std::int64_t compress(Queue queue, const View& weight, const PackedView& packed) const = 0;

  virtual void multiply(Queue queue, const Product& product, const Request& request) const = 0;
  [[nodiscard]] virtual std::string explain(Queue queue, const Product& product, const Request& request) const = 0;

  // A back end with nothing to choose keeps the rest as they are.
  [[nodiscard]] virtual std::int64_t workspace_bytes(Queue /*queue*/, const Product& /*product*/) const { return 0; }
  /// Lists the default first.
  [[nodiscard]] virtual std::vector<Config> configs(Queue /*queue*/, const Product& /*product*/,
                                                    const Request& /*request*/) const {
    return {Config{}};
  }
  [[nodiscard]] virtual TunedConfig tune(Queue /*queue*/, const Product& /*product*/,
                                         const Request& /*request*/) const {
    return {};
  }
};

}  // namespace spmul
