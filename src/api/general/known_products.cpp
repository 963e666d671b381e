#include "api/general/known_products.hpp"

namespace spmul::api {

KnownProducts::Slots KnownProducts::copy() const {
  const std::scoped_lock lock(mutex_);
  return newest_first_;
}

std::shared_ptr<const KnownProduct> KnownProducts::find(const KnownProduct::Factor& a,
                                                        const KnownProduct::Factor& b) const {
  for (const auto& known : copy()) {
    if (known && known->a == a && known->b == b) return known;
  }
  return nullptr;
}

void KnownProducts::keep(const std::shared_ptr<const KnownProduct>& product) {
  Slots slots{product};
  const std::scoped_lock lock(mutex_);
  std::size_t count = 1;
  for (const auto& known : newest_first_) {
    const bool is_of_use = known && known != product && !known->a.pattern.expired() && !known->b.pattern.expired();
    if (is_of_use && count < slots.size()) slots[count++] = known;
  }
  newest_first_.swap(slots);
}

std::size_t KnownProducts::bytes() const {
  std::size_t total = 0;
  for (const auto& known : copy()) {
    if (known) total += known->pattern->bytes() + (known->plan ? known->plan->bytes() : 0);
  }
  return total;
}

}  // namespace spmul::api
