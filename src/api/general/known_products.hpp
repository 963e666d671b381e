// The patterns of a matrix's last few products with other sparse matrices.
#pragma once

#include <array>

#include "api/general/pattern.hpp"

namespace spmul::api {

struct KnownProduct {
  /// One side of a pattern, which this does not keep alive.
  struct Factor {
    std::weak_ptr<Pattern> pattern;
    bool side;

    bool operator==(const Factor& other) const {
      return side == other.side && !pattern.owner_before(other.pattern) && !other.pattern.owner_before(pattern);
    }
  };

  Factor a, b;
  std::shared_ptr<Pattern> pattern;
  std::unique_ptr<general::Analysis> plan;
};

/// Matrices hold this, and patterns do not. Otherwise the first of a chain of powers would keep all the others alive.
class KnownProducts {
 public:
  /// Null if it is not known.
  [[nodiscard]] std::shared_ptr<const KnownProduct> find(const KnownProduct::Factor& a,
                                                         const KnownProduct::Factor& b) const;

  /// Makes it the newest. That drops the oldest, and any whose factor has gone.
  void keep(const std::shared_ptr<const KnownProduct>& product);

  [[nodiscard]] std::size_t bytes() const;

 private:
  /// A multigrid level or a graph layer multiplies each matrix by two or three others.
  using Slots = std::array<std::shared_ptr<const KnownProduct>, 4>;

  /// Freeing memory may wait, for the GPU or an interpreter's lock, so that is left to a copy outside the mutex.
  [[nodiscard]] Slots copy() const;

  mutable general::ForkSafeMutex mutex_;
  Slots newest_first_;
};

}  // namespace spmul::api
