// How the mma.sp kernel loads and multiplies a weight in the plain format.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/structured/formats/word_place.cuh"
#include "cuda/structured/sm80/warp_tile.cuh"

namespace spmul::cuda {

/// A box of a stage's metadata has a patch of 32 rows for each block along k and each 32 features. Each thread copies
/// 16 bytes, and those of the second box copy any third too.
template <MmaTile Tile>
class MetadataCopier {
  static constexpr int box_rows = Tile.warps().box_rows(), patch_rows = 32, patch_words = 64,
                       patches = box_rows / patch_rows;
  static_assert(2 * Tile.depth() * Tile.features / patch_rows * patch_words / 4 <= MmaTile::threads);

 public:
  static constexpr int block_bytes = 4 * patches * patch_words;  ///< From one block along k to the next, in a box.
  __device__ static constexpr int box_bytes(Type type) {
    return Tile.depth() * metadata_blocks_per_slice(type) * block_bytes;
  }

  __device__ __forceinline__ MetadataCopier(const Job& job, Origin origin) {
    const TwoFour weight{job.weight};
    const unsigned patch = threadIdx.x / (patch_words / 4), word = threadIdx.x % (patch_words / 4) * 4;
    const unsigned box = patch / patches / stage_blocks(weight), second_half = job.second_half<box_rows>();
    block_ = patch / patches % stage_blocks(weight);
    copies_ = box < Tile.features / box_rows ? 1 : 0;
    if (Tile.gates_anywhere() && box == 1 && second_half % box_rows != 0) copies_ *= 2;
    // A patch below the weight's last repeats it.
    const auto word_of = [&](std::int64_t row) {
      return weight.word_of(min(row, weight.row_blocks() * metadata::block_rows - patch_rows), 0);
    };
    const std::int64_t row =
        origin.feature + patch % patches * patch_rows + (box == 1 ? second_half / box_rows * box_rows : 0);
    from_ = weight.words(origin.batch) + word_of(row) +
            (weight.is_eight_bit() ? word : word / 32 * metadata::half_words + word % 32);
    to_third_ = static_cast<int>(word_of(row + box_rows) - word_of(row));
    col_blocks_ = static_cast<int>(weight.col_blocks());
    block_step_ = static_cast<unsigned>(weight.block_start(0, 1));
  }

  __device__ __forceinline__ void copy(ptx::SharedAddress to, const TwoFour& weight, int k_stage) const {
    // A block of 2:4 fp32 describes two slices, and each gets a copy.
    const int block = (k_stage * stage_blocks(weight) + block_) >>
                      (Tile.splits_fp32 && weight.pattern == Pattern::two_of_four ? 1 : 0);
    const std::uint32_t* from = from_ + std::int64_t{block} * block_step_;
    const bool exists = block < col_blocks_;
    to += 16 * threadIdx.x;
    if (copies_ > 0) ptx::copy_async(to, from, exists);
    if (Tile.gates_anywhere() && copies_ > 1)
      ptx::copy_async(to + stage_blocks(weight) * block_bytes, from + to_third_, exists);
  }

  /// Where a lane finds its word in a stage's first block, for the 16 rows from `first_row`.
  __device__ __forceinline__ static WordPlace place_of(Type type, unsigned first_row, unsigned lane) {
    return {size_of(type) == 1, first_row, lane, [&](unsigned row, unsigned group) {
              const unsigned word = metadata::word_of(size_of(type) == 1, row % patch_rows, group);
              return Tile.values_end() + row / box_rows * box_bytes(type) +
                     4 * (row % box_rows / patch_rows * patch_words + word / metadata::half_words * 32 +
                          word % metadata::half_words);
            }};
  }

 private:
  __device__ __forceinline__ static int stage_blocks(const TwoFour& weight) {
    return Tile.depth() * metadata_blocks_per_slice(weight.type);
  }

  const std::uint32_t* from_;
  int block_, copies_, to_third_, col_blocks_;
  unsigned block_step_;
};

template <MmaTile Tile>
class WeightCopier<Tile, TwoFour> {
  static constexpr int row_bytes = Tile.value_pitch(), box_rows = Tile.warps().box_rows();
  using Values = RowCopier<box_rows, row_bytes>;

 public:
  __device__ __forceinline__ WeightCopier(const Job& job, Origin origin, int k_stage)
      : first_(values_from(job, origin, 0, k_stage)),
        second_(values_from(job, origin, job.second_half<box_rows>(), k_stage)),
        metadata_(job, origin) {}

  __device__ __forceinline__ void prefetch() const {
    first_.prefetch();
    if constexpr (Tile.warps().can_gate()) second_.prefetch();
  }

  template <bool IsWhole>
  __device__ __forceinline__ void copy_and_advance(ptx::SharedAddress stage, const Job& job, int k_stage) {
    const TwoFour weight{job.weight};
    const auto copy = [&](Values& values, ptx::SharedAddress box) {
      IsWhole ? values.copy_whole(box) : values.copy_part(box, weight.row_bytes() - std::int64_t{k_stage} * row_bytes);
      values.advance();
    };
    copy(first_, stage + Tile.values_start());
    if constexpr (Tile.warps().can_gate()) copy(second_, stage + Tile.values_start() + box_rows * row_bytes);
    metadata_.copy(stage + Tile.values_end(), weight, k_stage);
  }

 private:
  __device__ __forceinline__ static Values values_from(const Job& job, Origin origin, int below, int k_stage) {
    const TwoFour weight{job.weight};
    const int row = origin.feature + below;
    return {weight.values(origin.batch, row), weight.row_bytes(), weight.rows - row, k_stage};
  }

  Values first_, second_;
  MetadataCopier<Tile> metadata_;
};

/// A warp's rows of fragments, in a stage of a weight in the plain format.
template <MmaTile Tile>
class WarpWeight {
 public:
  /// `lane` is the one whose metadata this lane is to read.
  __device__ __forceinline__ WarpWeight(const Job& job, Type type, const WarpTile<Tile>& tile, unsigned lane)
      : first_(MetadataCopier<Tile>::place_of(type, tile.encoded_row(job, 0), lane)),
        second_(MetadataCopier<Tile>::place_of(type, tile.encoded_row(job, 1), lane)),
        feature_(tile.feature),
        box_bytes_(MetadataCopier<Tile>::box_bytes(type)) {}

  /// The offset in a stage of a byte of values, in a row of a fragment.
  [[nodiscard]] __device__ __forceinline__ unsigned value_at(int fragment, unsigned row, unsigned byte) const {
    return Tile.values_start() + (feature_ + fragment * WarpTile<Tile>::row_step) * Tile.value_pitch() +
           swizzled(Tile.value_pitch(), row, byte);
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_word(ptx::SharedAddress stage, int block,
                                                                   int fragment) const {
    stage += block * MetadataCopier<Tile>::block_bytes;
    if (Tile.gates_anywhere() && fragment == 1) return second_.load_halves(stage);
    return first_.load_whole(stage + fragment * box_bytes_);
  }

 private:
  WordPlace first_, second_;
  unsigned feature_, box_bytes_;
};

template <MmaTile Tile>
class WarpProduct<Tile, TwoFour> {
  static constexpr int rows = WarpTile<Tile>::rows, cols = WarpTile<Tile>::cols;

 public:
  WarpTile<Tile> tile;

  template <class Visit>
  __device__ __forceinline__ void visit_multiply(const Job& job, int /*k_stage*/, Visit visit) {
    visit_weight_type(job.weight.type, [&]<class T>() {
      const WarpWeight<Tile> weight(job, weight_type_of<T>, tile, tile.lane);
      visit.template operator()<BitsOf<T>>(
          [&](ptx::SharedAddress stage) { add_slice<weight_type_of<T>>(stage, weight); });
    });
  }

 private:
  template <Type Element>
  __device__ __forceinline__ void add_slice(ptx::SharedAddress stage, const WarpWeight<Tile>& weight) {
    if constexpr (is_fp8(Element)) {
      add_widened_slice<Element == Type::fp8_e4m3 ? __NV_E4M3 : __NV_E5M2>(stage, weight);
    } else {
      add_step<Element, 0>(stage, weight);
      add_step<Element, 1>(stage, weight);
    }
  }

  template <Type Element, int Step>
  __device__ __forceinline__ void add_step(ptx::SharedAddress stage, const WarpWeight<Tile>& weight) {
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
      load(a[row], stage + weight.value_at(row, tile.lane % 16, 32 * step + tile.lane / 16 * 16));
      words[row] = weight.load_word(stage, is_eight_bit ? step : tile.k_share, row);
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
  __device__ __forceinline__ void add_widened_slice(ptx::SharedAddress stage, const WarpWeight<Tile>& weight) {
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
          a[row][i] = load_pair(stage + weight.value_at(row, quad + i % 2 * 8, k / 2 + i / 2 * 8 + 2 * quad_lane));
        // Two lanes hold 8 groups of a row each, and the 16-bit instruction wants 4 groups of both rows in each.
        const std::uint32_t own = weight.load_word(stage, 2 * tile.k_share + quarter / 2, row);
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
