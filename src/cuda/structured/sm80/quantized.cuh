// How the mma.sp kernel loads and multiplies a quantized weight.
#pragma once

#include "cuda/structured/formats/quantized.cuh"
#include "cuda/structured/sm80/warp_tile.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// A stage takes one run of bytes from each row of superblocks, and the runs divide the threads. Those of the second
/// run copy any third too.
template <MmaTile Tile>
class WeightCopier<Tile, Quantized> {
  static constexpr int run_threads = MmaTile::threads / (Tile.features / Superblock::rows), step = 16 * run_threads;
  static constexpr int most_bytes = Tile.k_warps() * Superblock{8, 4}.bytes();

 public:
  __device__ __forceinline__ WeightCopier(const Job& job, Origin origin, int k_stage)
      : run_bytes_(Tile.k_warps() * Quantized{job.weight}.layout().bytes()) {
    const Quantized weight{job.weight};
    // A run below the weight's last repeats it.
    const auto run_at = [&](int row) {
      return reinterpret_cast<const std::byte*>(
          weight.superblock_at(origin.batch, min(row, static_cast<int>(weight.rows) - 1), 0));
    };
    const int row = origin.feature + run() * job.second_half<Superblock::rows>();
    from_ = run_at(row) + std::int64_t{k_stage} * run_bytes_ + byte();
    to_third_ = row % Superblock::rows != 0 ? run_at(row + Superblock::rows) - run_at(row) : -1;
  }

  __device__ __forceinline__ void prefetch() const { ptx::prefetch_to_l2(from_); }

  template <bool IsWhole>
  __device__ __forceinline__ void copy_and_advance(ptx::SharedAddress stage, const Job& job, int k_stage) {
    const Quantized weight{job.weight};
    const auto copy = [&](ptx::SharedAddress to, const std::byte* from) {
#pragma unroll
      for (int i = 0; i < most_bytes; i += step) {
        if (byte() + i >= run_bytes_) break;
        if constexpr (IsWhole) {
          ptx::copy_async(to + i, from + i);
        } else {
          const std::int64_t bytes = (weight.superblocks_across() - k_stage * Tile.k_warps()) * weight.layout().bytes();
          ptx::copy_async(to + i, from + i, byte() + i < bytes);
        }
      }
    };
    const ptx::SharedAddress to = stage + Tile.values_end() + run() * run_bytes_ + byte();
    copy(to, from_);
    if (Tile.warps().can_gate() && to_third_ >= 0) copy(to + run_bytes_, from_ + to_third_);
    from_ += run_bytes_;
  }

 private:
  __device__ __forceinline__ static int run() { return threadIdx.x / run_threads; }
  __device__ __forceinline__ static int byte() { return threadIdx.x % run_threads * 16; }

  const std::byte* from_;
  std::int64_t to_third_;  ///< Negative if this thread has no third run.
  int run_bytes_;
};

template <MmaTile Tile>
class WarpProduct<Tile, Quantized> {
 public:
  WarpTile<Tile> tile;

  template <class Visit>
  __device__ __forceinline__ void visit_multiply(const Job& job, int /*k_stage*/, Visit visit) {
    visit_levels(job.weight, [&]<Type Element, int Bits>() {
      visit.template operator()<std::uint16_t>(
          [&](ptx::SharedAddress stage) { add_superblock<Element, Bits>(stage, job); });
    });
  }

 private:
  template <Type Element, int Bits>
  __device__ __forceinline__ void add_superblock(ptx::SharedAddress stage, const Job& job) {
    const Superblock layout{Bits, Quantized{job.weight}.layout().scales};
#pragma unroll
    for (int row = 0; row < tile.rows; ++row) {
      const auto levels = LevelFragments<Element, Bits>::from_rows(
          stage + Tile.values_end() + tile.k_share * layout.bytes(), Tile.k_warps() * layout.bytes(), layout.scales,
          tile.encoded_row(job, row), row == 0 || job.up_rows % 16 == 0);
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
