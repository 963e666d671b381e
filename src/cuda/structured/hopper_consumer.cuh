// A warpgroup of a Hopper kernel that multiplies what the ring holds.
//
// The weight is the instruction's A, and the tokens are its N. A kernel holds a main loop for each element type and
// picks one at run time: the loops are short, and they share the rest of the kernel, which is not.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/structured/hopper_ring.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class Consumer {
 public:
  /// Band b's accumulators start at b * Tile.tokens / 2. Promotion's partial sums follow them all.
  static constexpr int registers = Tile.accumulators() * (Tile.can_promote() ? 2 : 1);

  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ Consumer(const HopperJob& launch, ClusterPlace place, int warp)
      : launch_(launch), first_peer_(place.first_peer), first_band_(warp / 4 * Tile.bands()) {
    const int word = metadata::word_of_lane(launch.job.weight.is_eight_bit(), warp % 4 * 16, threadIdx.x % 32);
    // A tile of one band holds only that band's share of each half block.
    const int half = Tile.features == metadata::band_rows ? metadata::band_words : metadata::half_words;
    metadata_offset_ = 4 * (word / metadata::half_words * half + word % metadata::half_words);
  }

  [[nodiscard]] __device__ __forceinline__ int first_feature() const { return first_band_ * metadata::band_rows; }

  /// Leaves the sums over the next `stages` stages in the accumulators. There must be at least one.
  __device__ __forceinline__ void multiply(int stages) {
    if constexpr (Tile.can_transpose()) {
      if (launch_.tokens_contiguous_in_x) {
        return launch_.job.weight.type == Type::bf16 ? run<Type::bf16, true>(stages) : run<Type::fp16, true>(stages);
      }
    }
    if constexpr (Tile.can_promote()) {
      if (launch_.job.promotes) {
        return launch_.job.weight.type == Type::fp8_e4m3 ? run_promoted<Type::fp8_e4m3>(stages)
                                                         : run_promoted<Type::fp8_e5m2>(stages);
      }
    }
    switch (launch_.job.weight.type) {
      case Type::bf16: return run<Type::bf16>(stages);
      case Type::fp16: return run<Type::fp16>(stages);
      case Type::int8: return run<Type::int8>(stages);
      case Type::fp8_e4m3: return run<Type::fp8_e4m3>(stages);
      case Type::fp8_e5m2: return run<Type::fp8_e5m2>(stages);
      default: return run<Type::fp32>(stages);
    }
  }

 private:
  /// Keeps one stage's instructions in flight while it prepares the next. The hardware may read a metadata register
  /// until its instruction retires, so the loop is unrolled by two, which gives neighbouring stages their own.
  template <Type Element, bool Transposed = false>
  __device__ __forceinline__ void run(int stages) {
    if constexpr ((Tile.variant & 2) != 0) {
#pragma unroll 1
      for (int done = 0; done < stages; ++done) {
        const int stage = issue<Element, Transposed, 0>(done != 0);
        ptx::wgmma_wait<0>();
        release(stage);
      }
      return;
    }
    int in_flight = issue<Element, Transposed, 0>(false);
    const auto overlap = [&] {
      const int next = issue<Element, Transposed, 0>(true);
      ptx::wgmma_wait<1>();
      release(in_flight);
      in_flight = next;
    };
#pragma unroll 1
    for (int left = stages - 1; left > 0; left -= 2) {
      overlap();
      if (left == 1) break;
      overlap();
    }
    ptx::wgmma_wait<0>();
    release(in_flight);
  }

  /// Hopper's fp8 accumulator keeps about 14 bits, so each stage sums from zero and is then added in fp32.
  template <Type Element>
  __device__ __forceinline__ void run_promoted(int stages) {
    unrolled<Tile.accumulators()>([](auto i) { ptx::clear_accumulator<i>(); });
#pragma unroll 1
    for (; stages > 0; --stages) {
      const int stage = issue<Element, false, Tile.accumulators()>(false);
      ptx::wgmma_wait<0>();
      release(stage);
      unrolled<Tile.accumulators()>([](auto i) { ptx::add_accumulator<i, Tile.accumulators() + i>(); });
    }
  }

  /// Waits for the next stage, starts its instructions as one group, and returns its index.
  template <Type Element, bool Transposed, int First>
  __device__ __forceinline__ int issue(bool accumulate) {
    constexpr int blocks = Tile.depth * metadata_blocks_per_slice(Element);
    constexpr int steps_per_block = 2 * Tile.depth / blocks;  // The selector picks the lanes that describe each.
    constexpr int value_row_bytes = Tile.depth * slice_value_bytes;
    constexpr int band_bytes = metadata::band_rows * value_row_bytes;

    SharedHeader<Tile>& shared = shared_header<Tile>();
    const int stage = cursor_.stage;
    const ptx::SharedAddress start = ptx::shared_address(shared.stages()) + stage * Tile.stage_bytes(Element);
    const std::uint64_t x = ptx::matrix_descriptor<slice_bytes>(start, Transposed ? 64 * slice_bytes : 16);
    const std::uint64_t values =
        ptx::matrix_descriptor<value_row_bytes>(start + Tile.x_bytes() + first_band_ * band_bytes);
    shared.full[stage].wait(cursor_.lap);
    cursor_.advance(launch_.config.stages);

    std::uint32_t words[blocks][Tile.bands()];
#pragma unroll
    for (int band = 0; band < Tile.bands(); ++band) {
      const unsigned in_tile = first_band_ + band;
      const ptx::SharedAddress word = start + Tile.x_bytes() + Tile.value_bytes() + metadata_offset_ +
                                      4 * (in_tile / 2 * metadata::block_words + in_tile % 2 * metadata::band_words);
#pragma unroll
      for (int block = 0; block < blocks; ++block) {
        const std::uint32_t loaded = ptx::load_shared(word + block * Tile.metadata_block_bytes());
        // Outside the weight TMA fills in zeros, which are not legal metadata.
        words[block][band] = loaded != 0 ? loaded : metadata::padding_word;
      }
    }

    ptx::wgmma_fence();
    unrolled<2 * Tile.depth>([&](auto step) {
      constexpr int x_offset = step / 2 * Tile.tokens * slice_bytes + step % 2 * (Transposed ? 32 * slice_bytes : 64);
      unrolled<Tile.bands()>([&](auto band) {
        constexpr int s = decltype(step)::value;
        ptx::sparse_wgmma<Element, Transposed, Tile.tokens, First + band * Tile.tokens / 2, s % steps_per_block>(
            ptx::advanced(values, band * band_bytes + 32 * s), ptx::advanced(x, x_offset),
            words[s / steps_per_block][band], accumulate || s > 0);
      });
    });
    ptx::wgmma_commit();
    return stage;
  }

  /// Tells every producer that writes to this block's stage.
  __device__ __forceinline__ void release(int stage) const {
    if (const int lane = threadIdx.x % 32; lane < launch_.cluster_tiles()) {
      shared_header<Tile>().empty[stage].arrive_in_block(first_peer_ + lane);
    }
  }

  const HopperJob& launch_;
  int first_peer_, first_band_;
  std::uint32_t metadata_offset_;
  Cursor cursor_;
};

}  // namespace spmul::cuda
