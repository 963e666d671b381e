// How the mma.sp kernel loads and multiplies a quantized weight.
#pragma once

#include "cuda/structured/formats/quantized.cuh"
#include "cuda/structured/sm80/warp_tile.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// A stage takes one run of bytes from each row of superblocks, and the runs divide the threads.
template <MmaTile Tile>
class WeightCopier<Tile, Quantized> {
  static constexpr int run_threads = MmaTile::threads / (Tile.features / Superblock::rows), step = 16 * run_threads;
  static constexpr int most_bytes = Tile.k_warps() * Superblock{8, 4}.bytes();

 public:
  __device__ __forceinline__ WeightCopier(const Quantized& weight, Origin origin, int k_stage)
      : run_bytes_(Tile.k_warps() * weight.layout().bytes()) {
    // A run below the weight's last repeats it.
    const int row = min(origin.feature + run() * Superblock::rows, static_cast<int>(weight.rows) - 1);
    from_ = reinterpret_cast<const std::byte*>(weight.superblock_at(origin.batch, row, 0)) +
            std::int64_t{k_stage} * run_bytes_ + byte();
  }

  __device__ __forceinline__ void prefetch() const { ptx::prefetch_to_l2(from_); }

  template <bool IsWhole>
  __device__ __forceinline__ void copy_and_advance(ptx::SharedAddress stage, const Quantized& weight, int k_stage) {
    const ptx::SharedAddress to = stage + Tile.values_end() + run() * run_bytes_ + byte();
#pragma unroll
    for (int i = 0; i < most_bytes; i += step) {
      if (byte() + i >= run_bytes_) break;
      if constexpr (IsWhole) {
        ptx::copy_async(to + i, from_ + i);
      } else {
        const std::int64_t bytes = (weight.superblocks_across() - k_stage * Tile.k_warps()) * weight.layout().bytes();
        ptx::copy_async(to + i, from_ + i, byte() + i < bytes);
      }
    }
    from_ += run_bytes_;
  }

 private:
  __device__ __forceinline__ static int run() { return threadIdx.x / run_threads; }
  __device__ __forceinline__ static int byte() { return threadIdx.x % run_threads * 16; }

  const std::byte* from_;
  int run_bytes_;
};

template <MmaTile Tile>
class WarpProduct<Tile, Quantized> {
 public:
  WarpTile<Tile> tile;

  template <class Visit>
  __device__ __forceinline__ void visit_multiply(const PackedView& weight, Visit visit) {
    visit_levels(weight, [&]<Type Element, int Bits>() {
      visit.template operator()<std::uint16_t>(
          [&](ptx::SharedAddress stage) { add_superblock<Element, Bits>(stage, Quantized{weight}.layout().scales); });
    });
  }

 private:
  template <Type Element, int Bits>
  __device__ __forceinline__ void add_superblock(ptx::SharedAddress stage, int scales) {
    const Superblock layout{Bits, scales};
#pragma unroll
    for (int row = 0; row < tile.rows; ++row) {
      const unsigned feature = tile.feature + 16 * row, index = feature / layout.rows * Tile.k_warps() + tile.k_share;
      const LevelFragments<Element, Bits> levels(stage + Tile.values_end() + index * layout.bytes(), scales,
                                                 feature % layout.rows * 2 + tile.lane);
      unrolled<superblock_steps>([&](auto step) {
        std::uint32_t a[4], b[4];
        levels.unpack(step, a);
#pragma unroll
        for (int col = 0; col < tile.cols; ++col) {
          ptx::load_matrices(b, tile.x_row(stage, col, superblock_steps * tile.k_share + step));
          ptx::sparse_mma<Element, step % 2>(tile.sums[row][col], a, b, levels.word(step));
        }
      });
    }
  }
};

}  // namespace spmul::cuda
