// Packing a weight in the plain format, and expanding it again.
#include "cuda/structured/formats/two_four.cuh"
#include "cuda/structured/weights/row_vector.cuh"

namespace spmul::cuda {
namespace {

/// What a RowVector compresses to, and where that and its nibbles lie.
template <class T, int Size>
struct alignas(16) Kept {
  static constexpr int groups = RowVector<T, Size>::groups;
  using Nibbles =
      std::conditional_t<groups == 2, std::uint8_t, std::conditional_t<groups == 4, std::uint16_t, std::uint32_t>>;

  T values[groups][Size / 2];

  __device__ __forceinline__ static Nibbles& nibbles_in(const TwoFourAddresses& packed, unsigned batch, unsigned row,
                                                        unsigned index) {
    const int shift = metadata::shift_of(sizeof(T) == 1, row % 16, index * groups % 8);
    return reinterpret_cast<Nibbles*>(packed.word(sizeof(T) == 1, batch, row, index * groups))[shift / (4 * groups)];
  }
};

/// The grid covers the metadata's padding too, where a vector of zeros gives the padding's nibbles.
template <class T, int Size>
__global__ void compress_vectors(const RowGrid grid, const View weight, const TwoFourAddresses packed,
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
      std::uint32_t words[sizeof(vector.values[0]) / 4], picked[2];
      memcpy(words, vector.values[group], sizeof(words));
      select_kept<sizeof(T), Size>(words, nibble, picked);
      memcpy(static_cast<void*>(kept.values[group]), picked, sizeof(kept.values[0]));
    }
    Kept<T, Size>::nibbles_in(packed, batch, row, index) = nibbles;
    if (row < weight.rows && index * Dense::cols < weight.cols) {
      reinterpret_cast<Kept<T, Size>*>(packed.values(batch, row))[index] = kept;
    }
  });
}

template <class T, int Size>
__global__ void __launch_bounds__(PatchGrid::threads)
    expand_patches(const PatchGrid grid, const TwoFourAddresses packed, const View weight) {
  const Corner at = grid.corner();
  load_expanded<T, Size>(packed, at).store(weight, at);
}

}  // namespace

void launch_compress(Queue queue, const View& weight, const TwoFour& packed, PatternStatus status,
                     const std::int64_t* checked) {
  packed.visit_elements([&]<class T, int Size>() {
    const RowGrid grid{weight.batches, packed.row_blocks() * metadata::block_rows,
                       packed.col_blocks() * metadata::block_groups / RowVector<T, Size>::groups, checked != nullptr};
    grid.launch(queue, compress_vectors<T, Size>, weight, TwoFourAddresses(packed), status, checked);
  });
}

void launch_expand(Queue queue, const TwoFour& packed, const View& weight) {
  packed.visit_elements([&]<class T, int Size>() {
    PatchGrid::of(weight).launch(queue, expand_patches<T, Size>, TwoFourAddresses(packed), weight);
  });
}

}  // namespace spmul::cuda
