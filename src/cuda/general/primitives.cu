#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cuda/general/primitives.hpp"
#include "cuda/runtime.hpp"

namespace spmul::general::device {
namespace {

/// CUB's functions are called twice: first to ask how much scratch they need.
template <class Call>
void with_scratch(const Context& context, const char* action, Call call) {
  std::size_t bytes = 0;
  cuda::check(call(nullptr, bytes), action);
  const Scratch<std::byte> scratch(context, static_cast<std::int64_t>(bytes));
  cuda::check(call(scratch.data(), bytes), action);
}

}  // namespace

void counts_to_offsets(const Context& context, std::int64_t* counts, std::int64_t count) {
  fill_bytes(context, counts + count, 0, sizeof(std::int64_t));
  with_scratch(context, "adding up counts", [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, counts, count + 1, cuda::stream_of(context.queue));
  });
}

void sort_pairs(const Context& context, Scratch<std::uint64_t>& keys, Scratch<std::int32_t>& payload, int count,
                int first_bit, int end_bit) {
  if (count < 2 || first_bit == end_bit) return;
  Scratch<std::uint64_t> other_keys(context, count);
  Scratch<std::int32_t> other_payload(context, count);
  cub::DoubleBuffer both_keys(keys.data(), other_keys.data());
  cub::DoubleBuffer both_payloads(payload.data(), other_payload.data());
  with_scratch(context, "sorting entries", [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, both_keys, both_payloads, count, first_bit, end_bit,
                                           cuda::stream_of(context.queue));
  });
  if (both_keys.Current() != keys.data()) std::swap(keys, other_keys);
  if (both_payloads.Current() != payload.data()) std::swap(payload, other_payload);
}

}  // namespace spmul::general::device
