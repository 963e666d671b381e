// Good indices are the rule, so vector loops only ask whether there is a bad one, and a plain loop then finds it.
#include "cpu/general/indices.hpp"

#include <atomic>

#include "cpu/general/ranges.hpp"
#include "cpu/general/targets.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

// Both loops gather sign bits, since AVX2 has no maximum of 64 bits. They subtract without sign, which may wrap.

template <class Index>
void find_if_inside(const Index* indices, Range range, int base, std::int64_t size, bool& are_inside) {
  using Unsigned = std::make_unsigned_t<Index>;
  const auto last = static_cast<Unsigned>(size - 1);
  Unsigned signs = 0;
#pragma GCC unroll 4
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    const Unsigned index = static_cast<Unsigned>(indices[i]) - base;
    signs |= index | (last - index);
  }
  are_inside = static_cast<Index>(signs) >= 0;
}

template <class Index>
void find_if_rising(const Index* pointers, Range range, bool& are_rising) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned signs = 0;
#pragma GCC unroll 4
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    const auto start = static_cast<Unsigned>(pointers[i]), end = static_cast<Unsigned>(pointers[i + 1]);
    signs |= end | (end - start);
  }
  are_rising = static_cast<Index>(signs) >= 0;
}

/// Whether is_good.template operator()<Target>(range) holds for each part of `count` items.
template <class IsGood>
bool all_parts(std::int64_t count, IsGood is_good) {
  std::atomic<bool> has_bad = false;
  for_each_range(count, 1, [&](Range range) {
    if (!visit_target([&]<class Target>() { return is_good.template operator()<Target>(range); })) has_bad = true;
  });
  return !has_bad;
}

bool are_below(const Indices& indices, std::int64_t count, std::int64_t size) {
  return visit_indices(indices, [&]<class Index>(const Index* data) {
    return all_parts(count, [&]<class Target>(Range range) {
      bool are_inside = false;
      Target::template run<find_if_inside<Index>, const Index*, Range, int, std::int64_t, bool&>(
          data, range, indices.base, size, are_inside);
      return are_inside;
    });
  });
}

bool are_pointers(const ForeignArrays& arrays) {
  if (arrays.is_bad_major(0) || arrays.is_bad_major(arrays.rows)) return false;
  return visit_indices(arrays.major, [&]<class Index>(const Index* data) {
    return all_parts(arrays.rows, [&]<class Target>(Range range) {
      bool are_rising = false;
      Target::template run<find_if_rising<Index>, const Index*, Range, bool&>(data, range, are_rising);
      return are_rising;
    });
  });
}

}  // namespace

void check_indices(const ForeignArrays& arrays) {
  if (!(arrays.is_compressed ? are_pointers(arrays) : are_below(arrays.major, arrays.entries, arrays.rows))) {
    for (std::int64_t at = 0; at < arrays.major_count(); ++at) {
      if (arrays.is_bad_major(at)) arrays.fail_major(at, arrays.major.raw(at), at > 0 ? arrays.major.raw(at - 1) : 0);
    }
  }
  if (are_below(arrays.minor, arrays.entries, arrays.cols)) return;
  for (std::int64_t at = 0; at < arrays.entries; ++at) {
    if (arrays.is_bad_minor(at)) arrays.fail_minor(at, arrays.minor.raw(at));
  }
}

}  // namespace spmul::cpu
