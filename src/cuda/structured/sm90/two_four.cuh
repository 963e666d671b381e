// How Hopper's kernels load and multiply a weight in the plain format. wgmma reads its values from shared memory.
#pragma once

#include "cuda/structured/sm90/pipeline.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

template <HopperTile Tile>
class WeightBoxes<Tile, TwoFour> {
  static constexpr int boxes = ceil_div(Tile.features, 256);  // A box has at most 256 rows.

 public:
  /// Blocks that share a tile's values fetch half each.
  static WeightMaps maps(const TwoFour& weight, const Config& config) {
    using namespace metadata;
    const int element = size_of(weight.type);
    const std::int64_t pitch = weight.row_bytes() / element;
    const View values{
        weight.data, weight.type, weight.batches, weight.rows, pitch, weight.batch_bytes / element, pitch, 1};
    return {
        map_matrix(values, Tile.features / std::max(boxes, config.cluster_tokens), Tile.depth * two_four.value_bytes),
        map_words(weight.words(0),
                  {{{half_words, 4, Tile.features == wgmma_m ? quarter_words : half_words},
                    {2 * weight.row_blocks(), block_bytes / 2, 2 * ceil_div(Tile.features, block_rows)},
                    {weight.col_blocks(), weight.row_blocks() * block_bytes,
                     Tile.depth * metadata_blocks_per_slice(weight.type)},
                    {weight.batches, weight.batch_bytes, 1}}})};
  }

  __device__ __forceinline__ WeightBoxes(const TwoFour& weight, ClusterPlace place, int feature, int batch, int k_stage,
                                         int slice_cols)
      : half_(place.token),
        slice_cols_(slice_cols),
        values_{k_stage * Tile.depth * slice_cols / 2, feature + place.token * (Tile.features / 2), batch},
        stage_blocks_(Tile.depth * metadata_blocks_per_slice(weight.type)),
        metadata_{feature / wgmma_m % 2 * metadata::quarter_words, feature / metadata::block_rows * 2,
                  k_stage * stage_blocks_, batch} {}

  __device__ __forceinline__ void prefetch(const WeightMaps& maps) const {
    ptx::prefetch_box(maps.values, values_);
    ptx::prefetch_box(maps.encoded, metadata_);
  }

  template <bool SharesValues>
  __device__ __forceinline__ void load(ptx::SharedAddress to, const WeightMaps& maps, ptx::Barrier& full,
                                       ptx::CachePolicy policy, int sharers) const {
    constexpr int half_bytes = Tile.value_bytes() / 2;
    ptx::fetch_box<SharesValues>(to + half_ * half_bytes, maps.values, values_, full, policy, sharers);
    if constexpr (!SharesValues && boxes == 2) {
      const ptx::Corner second{values_.inner, values_.outer + Tile.features / 2, values_.batch};
      ptx::load_box(to + half_bytes, maps.values, second, full, policy);
    }
    ptx::load_box(to + Tile.value_bytes(), maps.encoded, metadata_, full, policy);
  }

  __device__ __forceinline__ void advance() {
    values_.inner += Tile.depth * slice_cols_ / 2;
    metadata_.z += stage_blocks_;
  }

 private:
  int half_, slice_cols_;
  ptx::Corner values_;
  int stage_blocks_;
  int4 metadata_;
};

/// A kernel holds a main loop for each element type and picks one at run time. The loops are short, and they share the
/// rest of the kernel, which is not.
template <HopperTile Tile>
class Consumer<Tile, TwoFour> {
  /// A tile's part of the metadata for 16 groups along k.
  static constexpr int block_bytes = Tile.features * metadata::block_groups / 2;

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ Consumer(const HopperJob& launch, ClusterPlace place, int warp)
      : launch_(launch), first_peer_(place.first_peer), first_m_tile_(warp / 4 * Tile.m_tiles()) {
    const int word = metadata::word_of_lane(TwoFour{launch.job.weight}.is_eight_bit(), warp % 4 * 16, threadIdx.x % 32);
    // A tile of 64 features holds only its own words of each half block.
    const int half = Tile.features == wgmma_m ? metadata::quarter_words : metadata::half_words;
    metadata_offset_ = 4 * (word / metadata::half_words * half + word % metadata::half_words);
  }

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
  /// Each stage's instructions drain before the next's start, since the hardware may read a metadata register until its
  /// instruction retires. The other warpgroup, or another block, keeps the tensor cores busy meanwhile.
  template <Type Element, bool Transposed = false>
  __device__ __forceinline__ void run(int stages) {
#pragma unroll 1
    for (int done = 0; done < stages; ++done) {
      unrolled<Tile.substages()>(
          [&](auto substage) { consume<Element, Transposed, 0, substage>(done != 0 || substage != 0); });
    }
  }

  /// Hopper's fp8 accumulator keeps about 14 bits, so each stage sums from zero and is then added in fp32.
  template <Type Element>
  __device__ __forceinline__ void run_promoted(int stages) {
    unrolled<Tile.accumulators()>([](auto i) { ptx::set_accumulator<i>(0); });
#pragma unroll 1
    for (; stages > 0; --stages) {
      unrolled<Tile.substages()>([&](auto substage) {
        consume<Element, false, Tile.accumulators(), substage>(false);
        unrolled<Tile.accumulators()>([](auto i) { ptx::add_accumulator<i, Tile.accumulators() + i>(); });
      });
    }
  }

  /// Multiplies the next substage into the accumulators from `First` on.
  template <Type Element, bool Transposed, int First, int Substage>
  __device__ __forceinline__ void consume(bool accumulate) {
    static_assert(Tile.depth * two_four.value_bytes == slice_bytes, "a row of values is one swizzled row");
    constexpr int slices = Tile.depth / Tile.substages(), blocks = slices * metadata_blocks_per_slice(Element);
    constexpr int steps_per_block = 2 * slices / blocks;  // The selector picks the lanes that describe each.
    constexpr int m_tile_bytes = wgmma_m * slice_bytes;

    const ptx::SharedAddress weight = pipeline_.weight(launch_);
    const std::uint64_t x = ptx::matrix_descriptor(pipeline_.x(), Transposed ? slab_tokens * slice_bytes : 16);
    const std::uint64_t values = ptx::matrix_descriptor(weight + first_m_tile_ * m_tile_bytes);
    std::uint32_t words[blocks][Tile.m_tiles()];
    pipeline_.full(Substage).wait(pipeline_.phase());
    load_metadata(weight + Tile.value_bytes() + Substage * blocks * block_bytes, words);

    ptx::wgmma_fence();
    unrolled<2 * slices>([&](auto step) {
      unrolled<Tile.m_tiles()>([&](auto m) {
        // A step is half a slice: 32 bytes of values, and 64 bytes or, transposed, 32 rows of x.
        constexpr int own = decltype(step)::value, in_stage = 2 * slices * Substage + own;
        constexpr int x_offset =
            in_stage / 2 * Tile.tokens * slice_bytes + own % 2 * (Transposed ? 32 * slice_bytes : 64);
        ptx::sparse_wgmma<Element, Transposed, Tile.tokens, First + m * Tile.tokens / 2, own % steps_per_block>(
            ptx::advanced(values, m * m_tile_bytes + 32 * in_stage), ptx::advanced(x, x_offset),
            words[own / steps_per_block][m], accumulate || own > 0);
      });
    });
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pipeline_.release(launch_, first_peer_, Substage);
  }

  template <int Blocks>
  __device__ __forceinline__ void load_metadata(ptx::SharedAddress start,
                                                std::uint32_t (&words)[Blocks][Tile.m_tiles()]) const {
#pragma unroll
    for (int m = 0; m < Tile.m_tiles(); ++m) {
      const unsigned in_tile = first_m_tile_ + m;
      const ptx::SharedAddress word =
          start + metadata_offset_ + 4 * (in_tile / 2 * metadata::block_words + in_tile % 2 * metadata::quarter_words);
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        words[block][m] = legal_word(ptx::load_shared(word + block * block_bytes));
      }
    }
  }

  const HopperJob& launch_;
  int first_peer_, first_m_tile_;
  std::uint32_t metadata_offset_;
  PipelineState<Tile> pipeline_;
};

}  // namespace spmul::cuda
