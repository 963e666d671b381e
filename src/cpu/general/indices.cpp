// Good indices are the rule, so vector loops only ask whether there is a bad one, and a plain loop then finds it.
#include "cpu/general/indices.hpp"

#include <atomic>

#include "cpu/general/ranges.hpp"
#include "cpu/general/targets.hpp"

namespace spmul::cpu {

using namespace general;

namespace {

/// Unsigned, so that an index below the base is too large.
template <class Index>
void find_highest(const Index* indices, Range range, int base, std::uint64_t& highest) {
  using Unsigned = std::make_unsigned_t<Index>;
  Unsigned found = 0;
  for (std::int64_t i = range.begin; i < range.end; ++i) {
    found = std::max<Unsigned>(found, static_cast<Unsigned>(indices[i]) - base);
  }
  highest = found;
}

template <class Index>
void count_falls(const Index* pointers, Range range, int& falls) {
  int found = 0;
  for (std::int64_t i = range.begin; i < range.end; ++i) found += pointers[i + 1] < pointers[i] ? 1 : 0;
  falls = found;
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

bool are_below(const Indices& indices, std::int64_t count, std::uint64_t size) {
  return visit_indices(indices, [&]<class Index>(const Index* data) {
    return all_parts(count, [&]<class Target>(Range range) {
      std::uint64_t highest = 0;
      Target::template run<find_highest<Index>, const Index*, Range, int, std::uint64_t&>(data, range, indices.base,
                                                                                          highest);
      return highest < size;
    });
  });
}

bool are_pointers(const ForeignArrays& arrays) {
  if (arrays.is_bad_major(0) || arrays.is_bad_major(arrays.rows)) return false;
  return visit_indices(arrays.major, [&]<class Index>(const Index* data) {
    return all_parts(arrays.rows, [&]<class Target>(Range range) {
      int falls = 0;
      Target::template run<count_falls<Index>, const Index*, Range, int&>(data, range, falls);
      return falls == 0;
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
