// How the mma.sp kernel loads and multiplies a weight in the plain format.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/structured/sm80/warp_tile.cuh"

namespace spmul::cuda {

/// A stage's metadata is a patch of 32 rows for each block along k and each 32 features. Each thread copies 16 bytes.
template <MmaTile Tile>
class MetadataCopier {
  static constexpr int patch_rows = 32, patch_words = 64, patches = Tile.features / patch_rows;
  static_assert(2 * Tile.depth() * patches * patch_words / 4 <= MmaTile::threads);

 public:
  __device__ __forceinline__ MetadataCopier(const TwoFour& weight, Origin origin, int k_stage) {
    const int patch = threadIdx.x / (patch_words / 4), word = threadIdx.x % (patch_words / 4) * 4;
    stage_blocks_ = Tile.depth() * metadata_blocks_per_slice(weight.type);
    const int block = k_stage * stage_blocks_ + patch / patches, row = origin.feature + patch % patches * patch_rows;
    from_ = weight.words(origin.batch) + weight.word_of(row, std::int64_t{block} * metadata::block_groups) +
            (weight.is_eight_bit() ? word : word / 32 * metadata::half_words + word % 32);
    step_ = weight.block_start(0, stage_blocks_);
    blocks_left_ = static_cast<int>(weight.col_blocks()) - block;
    has_work_ = patch / patches < stage_blocks_;
  }

  __device__ __forceinline__ void copy_and_advance(ptx::SharedAddress to) {
    if (has_work_) ptx::copy_async(to + 16 * threadIdx.x, from_, blocks_left_ > 0);
    from_ += step_;
    blocks_left_ -= stage_blocks_;
  }

  /// Where a lane finds its word for the 16 rows from `feature`, in bytes.
  __device__ __forceinline__ static int offset_of(bool eight_bit, int block, int feature, int lane) {
    const int word = metadata::word_of_lane(eight_bit, feature % patch_rows, lane);
    return 4 * ((block * patches + feature / patch_rows) * patch_words + word / metadata::half_words * 32 +
                word % metadata::half_words);
  }

 private:
  const std::uint32_t* from_;
  std::int64_t step_;
  int stage_blocks_, blocks_left_;
  bool has_work_;
};

template <MmaTile Tile>
class WeightCopier<Tile, TwoFour> {
  static constexpr int row_bytes = Tile.value_pitch();

 public:
  __device__ __forceinline__ WeightCopier(const TwoFour& weight, Origin origin, int k_stage)
      : values_(weight.values(origin.batch, origin.feature), weight.row_bytes(), weight.rows - origin.feature, k_stage),
        metadata_(weight, origin, k_stage) {}

  __device__ __forceinline__ void prefetch() const { values_.prefetch(); }

  template <bool IsWhole>
  __device__ __forceinline__ void copy_and_advance(ptx::SharedAddress stage, const TwoFour& weight, int k_stage) {
    if constexpr (IsWhole) {
      values_.copy_whole(stage + Tile.values_start());
    } else {
      values_.copy_part(stage + Tile.values_start(), weight.row_bytes() - std::int64_t{k_stage} * row_bytes);
    }
    values_.advance();
    metadata_.copy_and_advance(stage + Tile.values_end());
  }

 private:
  RowCopier<Tile.features, row_bytes> values_;
  MetadataCopier<Tile> metadata_;
};

template <MmaTile Tile>
class WarpProduct<Tile, TwoFour> {
  static constexpr int rows = WarpTile<Tile>::rows, cols = WarpTile<Tile>::cols;

 public:
  WarpTile<Tile> tile;

  template <class Visit>
  __device__ __forceinline__ void visit_multiply(const PackedView& weight, Visit visit) {
    visit_weight_type(weight.type, [&]<class T>() {
      visit.template operator()<BitsOf<T>>([&](ptx::SharedAddress stage) { add_slice<weight_type_of<T>>(stage); });
    });
  }

 private:
  template <Type Element>
  __device__ __forceinline__ void add_slice(ptx::SharedAddress stage) {
    if constexpr (is_fp8(Element)) {
      add_widened_slice<Element == Type::fp8_e4m3 ? __NV_E4M3 : __NV_E5M2>(stage);
    } else {
      add_step<Element, 0>(stage);
      add_step<Element, 1>(stage);
    }
  }

  [[nodiscard]] __device__ __forceinline__ unsigned value_at(int fragment, unsigned row, unsigned byte) const {
    return Tile.values_start() + (tile.feature + 16 * fragment) * Tile.value_pitch() +
           swizzled(Tile.value_pitch(), row, byte);
  }

  __device__ __forceinline__ std::uint32_t load_word(ptx::SharedAddress stage, bool eight_bit, int block,
                                                     int row) const {
    const int offset = MetadataCopier<Tile>::offset_of(eight_bit, block, tile.feature + 16 * row, tile.lane);
    return legal_word(ptx::load_shared(stage + Tile.values_end() + offset));
  }

  template <Type Element, int Step>
  __device__ __forceinline__ void add_step(ptx::SharedAddress stage) {
    constexpr bool is_eight_bit = size_of(Element) == 1;
    const int step = 2 * tile.k_share + Step;
    const auto load = [](std::uint32_t (&to)[4], ptx::SharedAddress row) {
      ptx::load_matrices(to, row);
      if constexpr (Element == Type::fp32) {
        for (std::uint32_t& bits : to) bits = ptx::round_to_tf32(bits);
      }
    };

    std::uint32_t a[rows][4], words[rows];
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      load(a[row], stage + value_at(row, tile.lane % 16, 32 * step + tile.lane / 16 * 16));
      words[row] = load_word(stage, is_eight_bit, is_eight_bit ? step : tile.k_share, row);
    }
#pragma unroll
    for (int col = 0; col < cols; ++col) {
      std::uint32_t b[4];
      load(b, tile.x_row(stage, col, step));
#pragma unroll
      for (int row = 0; row < rows; ++row)
        ptx::sparse_mma<Element, is_eight_bit ? 0 : Step>(tile.sums[row][col], a[row], b, words[row]);
    }
  }

  /// fp8 is widened to fp16, exactly. Of the cards that run this kernel, Ampere and Hopper have no fp8 form of the
  /// instruction, and Ada's has a short accumulator.
  template <__nv_fp8_interpretation_t Format>
  __device__ __forceinline__ void add_widened_slice(ptx::SharedAddress stage) {
    const int quad = tile.lane / 4, quad_lane = tile.lane % 4;
    const auto load_pair = [](ptx::SharedAddress address) {
      return ptx::widen_pair<Format>(ptx::load_shared_half(address));
    };
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int k = tile.k_share * slice_bytes + quarter * 32;
      std::uint32_t a[rows][4], words[rows];
#pragma unroll
      for (int row = 0; row < rows; ++row) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          a[row][i] = load_pair(stage + value_at(row, quad + i % 2 * 8, k / 2 + i / 2 * 8 + 2 * quad_lane));
        // Two lanes hold 8 groups of a row each, and the 16-bit instruction wants 4 groups of both rows in each.
        const std::uint32_t own = load_word(stage, true, 2 * tile.k_share + quarter / 2, row);
        const int holder = quarter % 2 * 2;
        words[row] = __byte_perm(__shfl_sync(~0U, own, holder, 4), __shfl_sync(~0U, own, holder + 1, 4),
                                 quad_lane % 2 == 0 ? 0x5410 : 0x7632);
      }
#pragma unroll
      for (int col = 0; col < cols; ++col) {
        std::uint32_t b[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) b[i] = load_pair(stage + tile.x_at(col, quad, k + 8 * i + 2 * quad_lane));
#pragma unroll
        for (int row = 0; row < rows; ++row) ptx::sparse_mma<Type::fp16, 0>(tile.sums[row][col], a[row], b, words[row]);
      }
    }
  }
};

}  // namespace spmul::cuda
