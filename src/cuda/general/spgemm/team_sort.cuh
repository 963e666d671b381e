// A bitonic sort in shared memory. A thread takes 8 keys through three of the network's stages in registers, since
// shared memory's bandwidth would bound one stage at a time.
#pragma once

#include "cuda/general/spgemm/team.cuh"

namespace spmul::general::device {

template <class Threads>
class TeamSort {
 public:
  /// `memory` holds 9/8 of the next power of two from `count`.
  __device__ TeamSort(unsigned* memory, int count)
      : memory_(memory), count_(count), bits_(max(held_bits, ceil_log2(count))) {}

  /// The padding spreads each of the strides below over the banks.
  __device__ unsigned& operator[](unsigned i) const { return memory_[i + i / held]; }

  /// The keys must have been written before the team last met.
  __device__ void sort() const {
    exchange(0, held_bits, [&](unsigned (&keys)[held]) {
#pragma unroll
      for (int round = 0; round < held; ++round) {
#pragma unroll
        for (int j = round % 2; j + 1 < held; j += 2) order(keys[j], keys[j + 1]);
      }
    });
    for (int run_bits = held_bits + 1; run_bits <= bits_; ++run_bits) {
      // The last exchange may repeat a stage or two, which changes nothing.
      for (int unmerged = run_bits; unmerged > 0; unmerged -= held_bits) {
        exchange(max(0, unmerged - held_bits), run_bits, [&](unsigned (&keys)[held]) {
#pragma unroll
          for (int stride = held / 2; stride > 0; stride /= 2) {
#pragma unroll
            for (int j = 0; j < held; ++j) {
              if ((j & stride) == 0) order(keys[j], keys[j + stride]);
            }
          }
        });
      }
    }
  }

 private:
  static constexpr int held_bits = 3, held = 1 << held_bits;

  __device__ static void order(unsigned& low, unsigned& high) {
    const unsigned least = min(low, high);
    high = max(low, high);
    low = least;
  }

  /// Applies `network` to each 8 keys whose indices differ only in the three bits from `low_bit`. Every other run of
  /// 2^run_bits keys is to fall, so its keys are complemented on the way.
  template <class Network>
  __device__ void exchange(int low_bit, int run_bits, Network network) const {
    for (int group = Threads::rank(); group < 1 << (bits_ - held_bits); group += Threads::size) {
      const int first = (group >> low_bit << (low_bit + held_bits)) | (group & ((1 << low_bit) - 1));
      const unsigned flip = (first >> run_bits & 1) != 0 ? ~0U : 0;
      unsigned keys[held];
#pragma unroll
      for (int j = 0; j < held; ++j) {
        const int i = first + (j << low_bit);
        const bool is_unwritten = run_bits == held_bits && i >= count_;
        keys[j] = (is_unwritten ? ~0U : (*this)[i]) ^ flip;
      }
      network(keys);
#pragma unroll
      for (int j = 0; j < held; ++j) (*this)[first + (j << low_bit)] = keys[j] ^ flip;
    }
    Threads::sync();
  }

  unsigned* memory_;
  int count_, bits_;
};

}  // namespace spmul::general::device
