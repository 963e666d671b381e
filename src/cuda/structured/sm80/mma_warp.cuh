// A warp's share of the mma.sp kernel's tile: some features, some tokens and one slice or record of each stage.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/structured/formats/quantized.cuh"
#include "cuda/structured/sm80/mma_loader.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

template <MmaTile Tile>
class WarpProduct {
  static constexpr WarpGrid warps = Tile.warps();
  static constexpr int cols = warps.patch_tokens() / 8;

 public:
  // The sums, as WarpSums takes them.
  static constexpr int row_step = 16, rows = warps.patch_features() / row_step, tokens = warps.patch_tokens();

  template <int Index>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t get() const {
    return sums_[Index / 4 / cols][Index / 4 % cols][Index % 4];
  }
  template <int Index>
  __device__ __forceinline__ void set(std::uint32_t bits) {
    sums_[Index / 4 / cols][Index / 4 % cols][Index % 4] = bits;
  }

  template <Type Element>
  __device__ __forceinline__ void add_slice(ptx::SharedAddress stage) {
    if constexpr (is_fp8(Element)) {
      add_widened_slice<Element == Type::fp8_e4m3 ? __NV_E4M3 : __NV_E5M2>(stage);
    } else {
      add_step<Element, 0>(stage);
      add_step<Element, 1>(stage);
    }
  }

  template <Type Element, int Bits>
  __device__ __forceinline__ void add_record(ptx::SharedAddress stage, int scales) {
    const RecordLayout layout{Bits, scales};
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const unsigned feature = feature_ + 16 * row, record = feature / layout.rows * Tile.k_warps() + slice_;
      const RecordShare<Element, Bits> share(stage + Tile.metadata_start() + record * layout.bytes(), scales,
                                             feature % layout.rows * 2 + lane_);
      unrolled<record_steps>([&](auto step) {
        std::uint32_t a[4], b[4];
        share.unpack(step, a);
#pragma unroll
        for (int col = 0; col < cols; ++col) {
          ptx::load_matrices(b, x_row(stage, col, record_steps * slice_ + step));
          ptx::sparse_mma<Element, step % 2>(sums_[row][col], a, b, share.word(step));
        }
      });
    }
  }

 private:
  /// Offsets in a stage, for a row of one of this warp's fragments.
  [[nodiscard]] __device__ __forceinline__ unsigned x_at(int col, unsigned row, unsigned byte) const {
    return (token_ + 8 * col) * Tile.x_pitch() + swizzled(Tile.x_pitch(), row, byte);
  }
  [[nodiscard]] __device__ __forceinline__ unsigned value_at(int fragment, unsigned row, unsigned byte) const {
    return Tile.values_start() + (feature_ + 16 * fragment) * Tile.value_pitch() +
           swizzled(Tile.value_pitch(), row, byte);
  }

  /// This lane's row for ldmatrix.
  [[nodiscard]] __device__ __forceinline__ ptx::SharedAddress x_row(ptx::SharedAddress stage, int col, int step) const {
    return stage + x_at(col, lane_ % 8, 64 * step + lane_ / 8 * 16);
  }

  __device__ __forceinline__ std::uint32_t load_word(ptx::SharedAddress stage, bool eight_bit, int block,
                                                     int row) const {
    const int offset = MetadataCopier<Tile>::offset_of(eight_bit, block, feature_ + 16 * row, lane_);
    return metadata::legal_word(ptx::load_shared(stage + Tile.metadata_start() + offset));
  }

  template <Type Element, int Step>
  __device__ __forceinline__ void add_step(ptx::SharedAddress stage) {
    constexpr bool is_eight_bit = size_of(Element) == 1;
    const int step = 2 * slice_ + Step;
    const auto load = [](std::uint32_t (&to)[4], ptx::SharedAddress row) {
      ptx::load_matrices(to, row);
      if constexpr (Element == Type::fp32) {
        for (std::uint32_t& bits : to) bits = ptx::round_to_tf32(bits);
      }
    };

    std::uint32_t a[rows][4], words[rows];
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      load(a[row], stage + value_at(row, lane_ % 16, 32 * step + lane_ / 16 * 16));
      words[row] = load_word(stage, is_eight_bit, is_eight_bit ? step : slice_, row);
    }
#pragma unroll
    for (int col = 0; col < cols; ++col) {
      std::uint32_t b[4];
      load(b, x_row(stage, col, step));
#pragma unroll
      for (int row = 0; row < rows; ++row)
        ptx::sparse_mma<Element, is_eight_bit ? 0 : Step>(sums_[row][col], a[row], b, words[row]);
    }
  }

  /// fp8 is widened to fp16, exactly. Of the cards that run this kernel, Ampere and Hopper have no fp8 form of the
  /// instruction, and Ada's has a short accumulator.
  template <__nv_fp8_interpretation_t Format>
  __device__ __forceinline__ void add_widened_slice(ptx::SharedAddress stage) {
    const int quad = lane_ / 4, quad_lane = lane_ % 4;
    const auto load_pair = [](ptx::SharedAddress address) {
      return ptx::widen_pair<Format>(ptx::load_shared_half(address));
    };
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int k = slice_ * slice_bytes + quarter * 32;
      std::uint32_t a[rows][4], words[rows];
#pragma unroll
      for (int row = 0; row < rows; ++row) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[row][i] = load_pair(stage + value_at(row, quad + i % 2 * 8, k / 2 + i / 2 * 8 + 2 * quad_lane));
        // Two lanes hold 8 groups of a row each, and the 16-bit instruction wants 4 groups of both rows in each.
        const std::uint32_t own = load_word(stage, true, 2 * slice_ + quarter / 2, row);
        const int holder = quarter % 2 * 2;
        words[row] = __byte_perm(__shfl_sync(~0U, own, holder, 4), __shfl_sync(~0U, own, holder + 1, 4),
                                 quad_lane % 2 == 0 ? 0x5410 : 0x7632);
      }
#pragma unroll
      for (int col = 0; col < cols; ++col) {
        std::uint32_t b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) b[i] = load_pair(stage + x_at(col, quad, k + 8 * i + 2 * quad_lane));
#pragma unroll
        for (int row = 0; row < rows; ++row) ptx::sparse_mma<Type::fp16, 0>(sums_[row][col], a[row], b, words[row]);
      }
    }
  }

  unsigned lane_ = threadIdx.x % 32, warp_ = threadIdx.x / 32;
  unsigned feature_ = Tile.warps().row_of(warp_) * (row_step * rows), token_ = Tile.warps().column_of(warp_) * tokens;
  unsigned slice_ = Tile.warps().share_of(warp_);
  std::uint32_t sums_[rows][cols][4]{};
};

}  // namespace spmul::cuda
