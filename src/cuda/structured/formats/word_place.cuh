// Where a lane finds its metadata for a sparse instruction, in a stage of a weight in the plain format.
#pragma once

#include "core/structured/formats/two_four.hpp"
#include "cuda/ptx/memory.cuh"

namespace spmul::cuda {

/// A word describes a row and the row 8 below. If a fragment does not start at a multiple of 16 rows, as a gated
/// weight's `up` may not, a lane's two rows lie in two words.
class WordPlace {
 public:
  WordPlace() = default;
  /// For the 16 rows from `first_row`. offset_of(row, group) gives the byte at which a word lies in the stage.
  template <class OffsetOf>
  __device__ __forceinline__ WordPlace(bool eight_bit, unsigned first_row, unsigned lane, OffsetOf offset_of) {
    const unsigned row = first_row + lane / 4, quad_lane = lane % 4;
    if (eight_bit) {
      low_ = offset_of(row + 8 * (quad_lane % 2), 8 * (quad_lane / 2));
      high_ = low_ + 2;
    } else {
      low_ = offset_of(row, 4 * quad_lane) + 2 * (row / 8 % 2);
      high_ = offset_of(row + 8, 4 * quad_lane) + 2 * (1 - row / 8 % 2);
    }
  }

  /// For a fragment that starts at a multiple of 16 rows.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_whole(ptx::SharedAddress start) const {
    return legal_word(ptx::load_shared(start + low_));
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_halves(ptx::SharedAddress start) const {
    return __byte_perm(legal_word(ptx::load_shared_element<2>(start + low_)),
                       legal_word(ptx::load_shared_element<2>(start + high_)), 0x5410);
  }

 private:
  unsigned low_, high_;
};

}  // namespace spmul::cuda
