// Checking a weight's pattern, compressing it and expanding it again.
#include "cuda/structured/formats/quantized.hpp"
#include "cuda/structured/kernels.hpp"
#include "cuda/structured/strip.cuh"

namespace spmul::cuda {
namespace {

/// The values of a group that a nibble names. An index would put the group in local memory.
template <class T, int Size>
__device__ __forceinline__ void select_kept(const T (&group)[Size], std::uint32_t nibble, T (&kept)[Size / 2]) {
  const std::uint32_t first = nibble & 3, second = nibble >> 2;
  std::uint32_t words[sizeof(group) / 4], result[2];
  memcpy(words, group, sizeof(group));
  if constexpr (Size == 2) {
    result[0] = first == 0 ? words[0] : words[1];
  } else if constexpr (sizeof(T) == 4) {
    result[0] = first == 0 ? words[0] : (first == 1 ? words[1] : words[2]);
    result[1] = second == 1 ? words[1] : (second == 2 ? words[2] : words[3]);
  } else if constexpr (sizeof(T) == 2) {
    result[0] = __byte_perm(words[0], words[1], 0x22 * first + 0x2200 * second + 0x1010);
  } else {
    result[0] = __byte_perm(words[0], 0, first + 0x10 * second);
  }
  memcpy(static_cast<void*>(kept), result, sizeof(kept));
}

template <class T, int Size>
__device__ __forceinline__ void report_bad_group(const Strip<T, Size>& strip, const View& weight, std::int64_t batch,
                                                 std::int64_t row, std::int64_t index, PatternStatus status) {
  int first = -1;
#pragma unroll
  for (int group = strip.groups - 1; group >= 0; --group) {
    if (has_too_many<Size>(nonzero_mask(strip.values[group]))) first = group;
  }
  if (first < 0) return;
  // In a dense weight every thread gets here, and looking first spares most of them the atomic. As an unsigned number,
  // no_bad_group is the largest.
  auto* lowest = reinterpret_cast<unsigned long long*>(status.first_group);
  const unsigned long long position = (batch * weight.rows + row) * weight.cols + index * strip.cols + first * Size;
  if (lowest == nullptr) {
    if (status.is_bad != nullptr && __ldcg(status.is_bad) == 0) *status.is_bad = 1;
  } else if (position < __ldcg(lowest)) {
    const bool is_first = atomicMin(lowest, position) == static_cast<unsigned long long>(no_bad_group);
    if (is_first && status.is_bad != nullptr) *status.is_bad = 1;
  }
}

template <class T, int Size>
__global__ void check_strips(const Cells cells, const View weight, const PatternStatus status) {
  cells.for_each([&](unsigned batch, unsigned row, unsigned index) {
    report_bad_group(Strip<T, Size>::load(weight, batch, row, index), weight, batch, row, index, status);
  });
}

/// The cells cover the metadata's padding too, where a strip of zeros gives the padding's nibbles.
template <class T, int Size>
__global__ void compress_strips(const Cells cells, const View weight, const PackedView packed,
                                const PatternStatus status, const std::int64_t* veto) {
  using Dense = Strip<T, Size>;
  if (veto != nullptr && *veto != no_bad_group) return;
  cells.for_each([&](unsigned batch, unsigned row, unsigned index) {
    const Dense strip = Dense::load(weight, batch, row, index);
    if (veto == nullptr) report_bad_group(strip, weight, batch, row, index, status);

    typename Dense::Kept kept;
    std::uint32_t nibbles = 0;
#pragma unroll
    for (int group = 0; group < Dense::groups; ++group) {
      const std::uint32_t nibble = nibble_of<Size>(nonzero_mask(strip.values[group]));
      nibbles |= nibble << 4 * group;
      select_kept(strip.values[group], nibble, kept.values[group]);
    }
    Dense::nibbles_in(packed, batch, row, index) = nibbles;
    if (row < weight.rows && index * Dense::cols < weight.cols) Dense::kept_in(packed, batch, row, index) = kept;
  });
}

template <class T, int Size>
__global__ void expand_strips(const Cells cells, const PackedView packed, const View weight) {
  using Dense = Strip<T, Size>;
  cells.for_each([&](unsigned batch, unsigned row, unsigned index) {
    const typename Dense::Kept kept = Dense::kept_in(packed, batch, row, index);
    const std::uint32_t nibbles = Dense::nibbles_in(packed, batch, row, index);
    Dense strip;
#pragma unroll
    for (int group = 0; group < Dense::groups; ++group) {
      expand_group(kept.values[group], nibbles >> 4 * group & 0xF, strip.values[group]);
    }
    strip.store(weight, batch, row, index);
  });
}

}  // namespace

void launch_check(Queue queue, const View& weight, Pattern pattern, PatternStatus status) {
  visit_group(weight.type, pattern, [&]<class T, int Size>() {
    Strip<T, Size>::cells_of(weight).launch(queue, check_strips<T, Size>, weight, status);
  });
}

void launch_compress(Queue queue, const View& weight, const PackedView& packed, PatternStatus status,
                     const std::int64_t* veto) {
  if (packed.is_quantized()) {
    if (status.is_bad != nullptr || status.first_group != nullptr) launch_check(queue, weight, packed.pattern, status);
    return launch_quantize(queue, weight, packed, veto);
  }
  visit_group(weight.type, packed.pattern, [&]<class T, int Size>() {
    const Cells cells{weight.batches, packed.row_blocks() * metadata::block_rows,
                      packed.col_blocks() * metadata::block_groups / Strip<T, Size>::groups, veto != nullptr};
    cells.launch(queue, compress_strips<T, Size>, weight, packed, status, veto);
  });
}

void launch_expand(Queue queue, const PackedView& packed, const View& weight) {
  if (packed.is_quantized()) return launch_dequantize(queue, packed, weight);
  visit_group(weight.type, packed.pattern, [&]<class T, int Size>() {
    Strip<T, Size>::cells_of(weight).launch(queue, expand_strips<T, Size>, packed, weight);
  });
}

}  // namespace spmul::cuda
