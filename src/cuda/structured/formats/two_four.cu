// Packing a weight in the plain format, and expanding it again.
#include "cuda/structured/weights/row_vector.cuh"

namespace spmul::cuda {
namespace {

/// Picks the values of a group that a nibble names. Indexing would put the group in local memory, so narrow types use
/// __byte_perm, whose selector has a hexadecimal digit for each byte of the result.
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

/// What a RowVector compresses to, and where that and its nibbles lie.
template <class T, int Size>
struct alignas(16) Kept {
  static constexpr int groups = RowVector<T, Size>::groups;
  using Nibbles =
      std::conditional_t<groups == 2, std::uint8_t, std::conditional_t<groups == 4, std::uint16_t, std::uint32_t>>;

  T values[groups][Size / 2];

  __device__ __forceinline__ static Nibbles& nibbles_in(const TwoFour& packed, std::int64_t batch, std::int64_t row,
                                                        std::int64_t index) {
    std::uint32_t* word = packed.words(batch) + packed.word_of(row, index * groups);
    return reinterpret_cast<Nibbles*>(word)[packed.shift_of(row, index * groups) / (4 * groups)];
  }
};

/// The grid covers the metadata's padding too, where a vector of zeros gives the padding's nibbles.
template <class T, int Size>
__global__ void compress_vectors(const RowGrid grid, const View weight, const TwoFour packed,
                                 const PatternStatus status, const std::int64_t* checked) {
  using Dense = RowVector<T, Size>;
  if (checked != nullptr && *checked != no_bad_group) return;
  grid.for_each([&](unsigned batch, unsigned row, unsigned index) {
    const Dense vector = Dense::load(weight, batch, row, index);
    if (checked == nullptr) report_bad_group(vector, weight, batch, row, index, status);

    Kept<T, Size> kept;
    std::uint32_t nibbles = 0;
#pragma unroll
    for (int group = 0; group < Dense::groups; ++group) {
      const std::uint32_t nibble = nibble_of<Size>(nonzero_mask(vector.values[group]));
      nibbles |= nibble << 4 * group;
      select_kept(vector.values[group], nibble, kept.values[group]);
    }
    Kept<T, Size>::nibbles_in(packed, batch, row, index) = nibbles;
    if (row < weight.rows && index * Dense::cols < weight.cols) packed.values<Kept<T, Size>>(batch, row)[index] = kept;
  });
}

template <class T, int Size>
__global__ void expand_vectors(const RowGrid grid, const TwoFour packed, const View weight) {
  using Dense = RowVector<T, Size>;
  grid.for_each([&](unsigned batch, unsigned row, unsigned index) {
    const auto kept = packed.values<Kept<T, Size>>(batch, row)[index];
    const std::uint32_t nibbles = Kept<T, Size>::nibbles_in(packed, batch, row, index);
    Dense vector;
#pragma unroll
    for (int group = 0; group < Dense::groups; ++group) {
      expand_group(kept.values[group], nibbles >> 4 * group & 0xF, vector.values[group]);
    }
    vector.store(weight, batch, row, index);
  });
}

}  // namespace

void launch_compress(Queue queue, const View& weight, const TwoFour& packed, PatternStatus status,
                     const std::int64_t* checked) {
  packed.visit_elements([&]<class T, int Size>() {
    const RowGrid grid{weight.batches, packed.row_blocks() * metadata::block_rows,
                       packed.col_blocks() * metadata::block_groups / RowVector<T, Size>::groups, checked != nullptr};
    grid.launch(queue, compress_vectors<T, Size>, weight, packed, status, checked);
  });
}

void launch_expand(Queue queue, const TwoFour& packed, const View& weight) {
  packed.visit_elements([&]<class T, int Size>() {
    RowVector<T, Size>::grid_of(weight).launch(queue, expand_vectors<T, Size>, packed, weight);
  });
}

}  // namespace spmul::cuda
