// 32 bytes of a dense row, which compress to one 16-byte vector of values and to whole bytes of one metadata word.
#pragma once

#include "core/structured/group_rules.hpp"
#include "core/view.hpp"
#include "cuda/structured/cells.cuh"

namespace spmul::cuda {

template <class T, int Size>
struct alignas(16) Strip {
  static constexpr int cols = 32 / sizeof(T), groups = cols / Size;
  using Nibbles =
      std::conditional_t<groups == 2, std::uint8_t, std::conditional_t<groups == 4, std::uint16_t, std::uint32_t>>;

  struct alignas(16) Kept {
    T values[groups][Size / 2];
  };

  T values[groups][Size];

  static Cells cells_of(const View& weight) { return {weight.batches, weight.rows, ceil_div(weight.cols, cols)}; }

  /// What lies outside the matrix reads as zero.
  __device__ __forceinline__ static Strip load(const View& weight, std::int64_t batch, std::int64_t row,
                                               std::int64_t index) {
    Strip strip{};
    const std::int64_t col = index * cols;
    if (row >= weight.rows || col >= weight.cols) return strip;
    const T* from = &weight.at<T>(batch, row, col);
    if (is_vector(weight, from, col)) return *reinterpret_cast<const Strip*>(from);
    const int count = static_cast<int>(weight.cols - col);
#pragma unroll
    for (int i = 0; i < cols; ++i, from += weight.col_stride) {
      if (i < count) strip.values[i / Size][i % Size] = *from;
    }
    return strip;
  }

  __device__ __forceinline__ void store(const View& weight, std::int64_t batch, std::int64_t row,
                                        std::int64_t index) const {
    const std::int64_t col = index * cols;
    T* to = &weight.at<T>(batch, row, col);
    if (is_vector(weight, to, col)) {
      *reinterpret_cast<Strip*>(to) = *this;
      return;
    }
    const int count = static_cast<int>(weight.cols - col);
#pragma unroll
    for (int i = 0; i < cols; ++i, to += weight.col_stride) {
      if (i < count) *to = values[i / Size][i % Size];
    }
  }

  __device__ __forceinline__ static Kept& kept_in(const PackedView& packed, std::int64_t batch, std::int64_t row,
                                                  std::int64_t index) {
    return packed.values<Kept>(batch, row)[index];
  }

  __device__ __forceinline__ static Nibbles& nibbles_in(const PackedView& packed, std::int64_t batch, std::int64_t row,
                                                        std::int64_t index) {
    std::uint32_t* word = packed.words(batch) + packed.word_of(row, index * groups);
    return reinterpret_cast<Nibbles*>(word)[packed.shift_of(row, index * groups) / (4 * groups)];
  }

 private:
  __device__ __forceinline__ static bool is_vector(const View& weight, const T* first, std::int64_t col) {
    return weight.col_stride == 1 && col + cols <= weight.cols && is_aligned(first, 16);
  }
};

}  // namespace spmul::cuda
