// How Hopper's kernels load and multiply a weight in the plain format. wgmma reads its values from shared memory.
#pragma once

#include "cuda/structured/formats/word_place.cuh"
#include "cuda/structured/sm90/pipeline.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// A large tile's weight is refilled just in time, so each of the producer's instructions delays the consumers. The
/// two halves of a tile come in one box where they can.
template <HopperTile Tile>
class WeightBoxes<Tile, TwoFour> {
  static constexpr int half_rows = Tile.features / 2, box_rows = Tile.warps().box_rows();
  static constexpr bool can_gate = Tile.warps().can_gate();

  static constexpr bool parts_values(bool is_gated) {
    return (can_gate && is_gated) || Tile.features > 256;  // A box has at most 256 rows.
  }
  static constexpr bool parts_metadata(bool is_gated) { return can_gate && (is_gated || box_rows == wgmma_m); }

 public:
  /// Blocks that share a tile's values fetch half each.
  static WeightMaps maps(const TwoFour& weight, const Config& config, bool is_gated) {
    using namespace metadata;
    const int element = size_of(weight.type);
    const std::int64_t pitch = weight.row_bytes() / element;
    const View values{
        weight.data, weight.type, weight.batches, weight.rows, pitch, weight.batch_bytes / element, pitch, 1};
    const TensorAxis along_k{weight.col_blocks(), weight.row_blocks() * block_bytes,
                             Tile.depth * metadata_blocks_per_slice(weight.type)};
    const TensorAxis batches{weight.batches, weight.batch_bytes, 1};
    const TensorAxis blocks{weight.row_blocks(), block_bytes,
                            parts_metadata(is_gated) ? 1 : Tile.features / block_rows};
    const TensorAxis halves{2 * weight.row_blocks(), block_bytes / 2, 2};
    return {
        map_matrix(values, parts_values(is_gated) || config.cluster_tokens > 1 ? half_rows : Tile.features,
                   Tile.depth * two_four.value_bytes),
        map_words(weight.words(0),
                  box_rows == wgmma_m ? std::array{TensorAxis{half_words, 4, quarter_words}, halves, along_k, batches}
                                      : std::array{TensorAxis{block_words, 4, block_words}, along_k, blocks, batches})};
  }

  __device__ __forceinline__ WeightBoxes(const Job& job, ClusterPlace place, int feature, int batch, int k_stage,
                                         int slice_cols)
      : is_gated_(job.up_rows != 0),
        half_(place.token),
        slice_cols_(slice_cols),
        feature_(feature),
        second_half_(can_gate ? job.second_half<half_rows>() : half_rows),
        values_{k_stage * Tile.depth * slice_cols / 2, feature + place.token * second_half_, batch},
        stage_blocks_(Tile.depth * metadata_blocks_per_slice(job.weight.type)),
        block_(k_stage * stage_blocks_) {}

  __device__ __forceinline__ void prefetch(const WeightMaps& maps) const {
    ptx::prefetch_box(maps.values, values_);
    ptx::prefetch_box(maps.encoded, metadata_at(feature_));
    if (can_gate && is_gated_) {
      if (half_ == 0) ptx::prefetch_box(maps.values, second_values());
      ptx::prefetch_box(maps.encoded, metadata_at(feature_ + second_half_));
    }
  }

  template <bool SharesValues>
  __device__ __forceinline__ void load(ptx::SharedAddress to, const WeightMaps& maps, ptx::Barrier& full,
                                       ptx::CachePolicy policy, int sharers) const {
    constexpr int half_bytes = Tile.value_bytes() / 2;
    const auto load_metadata = [&](int box, int row) {
      ptx::load_box(to + Tile.value_bytes() + box * stage_blocks_ * box_rows * metadata::block_groups / 2, maps.encoded,
                    metadata_at(row), full, policy);
    };
    ptx::fetch_box<SharesValues>(to + half_ * half_bytes, maps.values, values_, full, policy, sharers);
    if (!SharesValues && parts_values(is_gated_))
      ptx::load_box(to + half_bytes, maps.values, second_values(), full, policy);
    load_metadata(0, feature_);
    if (parts_metadata(is_gated_)) load_metadata(1, feature_ + second_half_);
    if (Tile.gates_anywhere() && second_half_ % half_rows != 0) load_metadata(2, feature_ + second_half_ + half_rows);
  }

  __device__ __forceinline__ void advance() {
    values_.inner += Tile.depth * slice_cols_ / 2;
    block_ += stage_blocks_;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ ptx::Corner second_values() const {
    return {values_.inner, feature_ + second_half_, values_.batch};
  }

  /// The corner of the box that holds a row's metadata.
  [[nodiscard]] __device__ __forceinline__ int4 metadata_at(unsigned row) const {
    const int block = row / metadata::block_rows, quarter = row / wgmma_m % 2;
    return box_rows == wgmma_m ? int4{quarter * metadata::quarter_words, 2 * block, block_, values_.batch}
                               : int4{0, block_, block, values_.batch};
  }

  bool is_gated_;
  int half_, slice_cols_, feature_, second_half_;
  ptx::Corner values_;
  int stage_blocks_, block_;
};

/// A kernel holds a main loop for each element type and picks one at run time. The loops are short, and they share the
/// rest of the kernel, which is not.
template <HopperTile Tile>
class Consumer<Tile, TwoFour> {
  static constexpr int substage_slices = Tile.depth / Tile.substages();
  /// A stage's metadata lies in bands of rows, and a band in blocks of 16 groups along k.
  static constexpr int band_rows = std::min(Tile.warps().box_rows(), metadata::block_rows);
  static constexpr int block_bytes = band_rows * metadata::block_groups / 2;
  __device__ static constexpr int band_bytes(Type type) {
    return Tile.depth * metadata_blocks_per_slice(type) * block_bytes;
  }
  static_assert(Tile.depth * two_four.value_bytes == slice_bytes, "a row of values is one swizzled row");

  /// An m-tile's metadata for a substage.
  template <Type Element>
  using Words = std::uint32_t[substage_slices * metadata_blocks_per_slice(Element)];

 public:
  /// `warp` counts the block's consumer warps.
  __device__ __forceinline__ Consumer(const HopperJob& launch, ClusterPlace place, int warp)
      : launch_(launch), first_peer_(place.first_peer), warp_(warp) {}

  __device__ __forceinline__ void multiply(int stages) {
    // These are found again for each tile, since the epilogue needs their registers.
    const int first_row = 16 * Tile.warps().row_of(warp_);
    first_words_ = place_of(launch_.job, first_row);
    if constexpr (Tile.gates_anywhere())
      second_words_ = place_of(launch_.job, first_row + band_rows + launch_.job.up_rows % band_rows);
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

  __device__ __forceinline__ void skip(int stages) { pipeline_.skip(stages, launch_.config.stages); }

 private:
  __device__ __forceinline__ static WordPlace place_of(const Job& job, int first_row) {
    const bool eight_bit = TwoFour{job.weight}.is_eight_bit();
    return {eight_bit, static_cast<unsigned>(first_row), ptx::lane_here(), [&](unsigned row, unsigned group) {
              const unsigned word = metadata::word_of(eight_bit, row % band_rows, group);
              // A band of 64 rows holds only its own words of each half block.
              const unsigned half = band_rows == wgmma_m ? metadata::quarter_words : metadata::half_words;
              return row / band_rows * band_bytes(job.weight.type) +
                     4 * (word / metadata::half_words * half + word % metadata::half_words);
            }};
  }

  template <Type Element, bool Transposed = false>
  __device__ __forceinline__ void run(int stages) {
    if constexpr (Tile.takes_turns()) {
      run_overlapped<Element, Transposed>(stages);
    } else {
      run_draining<Element, Transposed>(stages);
    }
  }

  /// Each substage's instructions drain before the next's start. The other warpgroup, or another block, keeps the
  /// tensor cores busy meanwhile.
  template <Type Element, bool Transposed>
  __device__ __forceinline__ void run_draining(int stages) {
#pragma unroll 1
    for (int done = 0; done < stages; ++done) {
      unrolled<Tile.substages()>([&](auto substage) {
        Words<Element> words[Tile.m_tiles()];
        start_substage<Element, Transposed, substage>(words, done != 0 || substage != 0);
        ptx::wgmma_wait<0>();
        pipeline_.release_and_advance(launch_, first_peer_, substage);
      });
    }
  }

  /// In its turn a warpgroup has the tensor cores to itself, so it starts each substage before it waits for the last.
  /// It passes the turn on as soon as all its instructions are queued.
  template <Type Element, bool Transposed>
  __device__ __forceinline__ void run_overlapped(int stages) {
    static_assert(Tile.substages() == 2);
    PipelineState<Tile> last = pipeline_;
    Words<Element> first[Tile.m_tiles()], second[Tile.m_tiles()]{};
    bool accumulate = false;
#pragma unroll 1
    do {
      start_substage<Element, Transposed, 0>(first, accumulate);
      ptx::wgmma_wait<1>();
      // No metadata is 0, so this asks whether there was a last stage. Its words were in flight until now. Unless they
      // are defined before the loop and read here, ptxas keeps their registers for the whole kernel.
      std::uint32_t any = 0;
      for (const auto& words : second) {
        for (const std::uint32_t word : words) any |= word;
      }
      if (any != 0) last.release(launch_, first_peer_, 1);
      start_substage<Element, Transposed, 1>(second, true);
      ptx::wgmma_wait<1>();
      pipeline_.release(launch_, first_peer_, 0);
      last = pipeline_;
      pipeline_.advance(launch_.config.stages);
      accumulate = true;
    } while (--stages > 0);
    if (ptx::lane_here() == 0) shared_header<Tile>().turn[1 - warp_ / 4].arrive();
    ptx::wgmma_wait<0>();
    last.release(launch_, first_peer_, 1);
  }

  /// Hopper's fp8 accumulator keeps about 14 bits, so each stage sums from zero and is then added in fp32. The m-tiles
  /// take turns at one set of partial sums, which leaves registers for a large tile.
  template <Type Element>
  __device__ __forceinline__ void run_promoted(int stages) {
    constexpr int partial = Tile.accumulators(), count = Tile.tokens / 2;
    ptx::clear_accumulators(std::make_integer_sequence<int, Tile.accumulators()>{});
#pragma unroll 1
    for (; stages > 0; --stages) {
      Words<Element> words[Tile.m_tiles()][Tile.substages()];
      unrolled<Tile.substages()>([&](auto substage) {
        pipeline_.full(substage).wait(pipeline_.phase());
        unrolled<Tile.m_tiles()>(
            [&](auto m) { load_words<Element, decltype(substage)::value, m>(words[m][substage]); });
      });
      unrolled<Tile.m_tiles()>([&](auto m) {
        constexpr int own = decltype(m)::value, steps = 2 * substage_slices;
        ptx::wgmma_fence();
        unrolled<2 * Tile.depth>(
            [&](auto step) { start_step<Element, false, step, own, partial>(words[own][step / steps], step > 0); });
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        if constexpr (own == Tile.m_tiles() - 1) {
          unrolled<Tile.substages()>(
              [&](auto substage) { pipeline_.release_and_advance(launch_, first_peer_, substage); });
        }
        ptx::add_accumulators<own * count, partial>(std::make_integer_sequence<int, count>{});
      });
    }
  }

  /// Waits for a substage, and starts its instructions as one group.
  template <Type Element, bool Transposed, int Substage>
  __device__ __forceinline__ void start_substage(Words<Element> (&words)[Tile.m_tiles()], bool accumulate) {
    pipeline_.full(Substage).wait(pipeline_.phase());
    unrolled<Tile.m_tiles()>([&](auto m) { load_words<Element, Substage, m>(words[m]); });
    ptx::wgmma_fence();
    unrolled<2 * substage_slices>([&](auto step) {
      unrolled<Tile.m_tiles()>([&](auto m) {
        constexpr int own = decltype(step)::value;
        start_step<Element, Transposed, 2 * substage_slices * Substage + own, m, m * Tile.tokens / 2>(
            words[m], accumulate || own > 0);
      });
    });
    ptx::wgmma_commit();
  }

  /// Multiplies a step of m-tile M into the accumulators from `First` on. A step is half a slice: 32 bytes of values,
  /// and 64 bytes or, transposed, 32 rows of x.
  template <Type Element, bool Transposed, int Step, int M, int First>
  __device__ __forceinline__ void start_step(const Words<Element>& words, bool accumulate) const {
    constexpr int m_tile_bytes = wgmma_m * slice_bytes, own = Step % (2 * substage_slices);
    constexpr int steps_per_word = 2 / metadata_blocks_per_slice(Element);  // The selector picks the lanes for each.
    constexpr int x_offset = Step / 2 * Tile.tokens * slice_bytes + Step % 2 * (Transposed ? 32 * slice_bytes : 64);
    const std::uint64_t x = ptx::matrix_descriptor(pipeline_.x(), Transposed ? slab_tokens * slice_bytes : 16);
    const std::uint64_t values =
        ptx::matrix_descriptor(pipeline_.weight(launch_) + (Tile.consumers() > 1 ? warp_ / 4 * m_tile_bytes : 0));
    ptx::sparse_wgmma<Element, Transposed, Tile.tokens, First, own % steps_per_word>(
        ptx::advanced(values, M * Tile.consumers() * m_tile_bytes + 32 * Step), ptx::advanced(x, x_offset),
        words[own / steps_per_word], accumulate);
  }

  template <Type Element, int Substage, int M>
  __device__ __forceinline__ void load_words(Words<Element>& words) const {
    constexpr int blocks = substage_slices * metadata_blocks_per_slice(Element);
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      const ptx::SharedAddress start =
          pipeline_.weight(launch_) + Tile.value_bytes() + (Substage * blocks + block) * block_bytes;
      words[block] = Tile.gates_anywhere() && M == 1 ? second_words_.load_halves(start)
                                                     : first_words_.load_whole(start + M * band_bytes(Element));
    }
  }

  const HopperJob& launch_;
  int first_peer_;
  unsigned warp_;
  WordPlace first_words_, second_words_;  ///< The second is for the second half of a tile that gates anywhere.
  PipelineState<Tile> pipeline_;
};

}  // namespace spmul::cuda
