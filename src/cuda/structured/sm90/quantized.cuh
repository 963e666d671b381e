// How Hopper's kernels load and multiply a quantized weight. Consumers unpack it, and wgmma reads it from registers.
#pragma once

#include "cuda/structured/formats/quantized.cuh"
#include "cuda/structured/sm90/pipeline.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// A stage takes one run of bytes from each row of superblocks. A box's axis is short, so a run is cut into lines.
template <HopperTile Tile>
class WeightBoxes<Tile, Quantized> {
  static constexpr int line_bytes = 128;

  static constexpr int stage_lines(const Quantized& weight) {
    return Tile.depth / quantized.unit_slices * (weight.layout().bytes() / line_bytes);
  }

 public:
  static WeightMaps maps(const Quantized& weight, const Config& /*config*/) {
    const std::int64_t row_bytes = weight.superblocks_across() * weight.layout().bytes();
    return {.encoded =
                map_words(weight.data, {{{line_bytes / 4, 4, line_bytes / 4},
                                         {row_bytes / line_bytes, line_bytes, stage_lines(weight)},
                                         {weight.superblocks_down(), row_bytes, Tile.features / Superblock::rows},
                                         {weight.batches, weight.batch_bytes, 1}}})};
  }

  __device__ __forceinline__ WeightBoxes(const Quantized& weight, ClusterPlace, int feature, int batch, int k_stage,
                                         int)
      : lines_(stage_lines(weight)), corner_{0, k_stage * lines_, feature / Superblock::rows, batch} {}

  __device__ __forceinline__ void prefetch(const WeightMaps& maps) const { ptx::prefetch_box(maps.encoded, corner_); }
  template <bool SharesValues>
  __device__ __forceinline__ void load(ptx::SharedAddress to, const WeightMaps& maps, ptx::Barrier& full,
                                       ptx::CachePolicy policy, int /*sharers*/) const {
    ptx::load_box(to, maps.encoded, corner_, full, policy);
  }
  __device__ __forceinline__ void advance() { corner_.y += lines_; }

 private:
  int lines_;
  int4 corner_;
};

template <HopperTile Tile>
class Consumer<Tile, Quantized> {
  static constexpr int across = Tile.depth / quantized.unit_slices;  // An m-tile's superblocks in a stage.

 public:
  __device__ __forceinline__ Consumer(const HopperJob& launch, ClusterPlace place, int warp)
      : launch_(launch), first_peer_(place.first_peer), first_m_tile_(warp / 4 * Tile.m_tiles()) {}

  __device__ __forceinline__ void multiply(int stages) {
    visit_levels(launch_.job.weight, [&]<Type Element, int Bits>() {
#pragma unroll 1
      for (int done = 0; done < stages; ++done) consume<Element, Bits>(done != 0);
    });
  }

 private:
  /// Each superblock is unpacked while the one before it is being multiplied. Within a stage, ptxas keeps their
  /// registers apart.
  template <Type Element, int Bits>
  __device__ __forceinline__ void consume(bool accumulate) {
    const Superblock layout{Bits, Quantized{launch_.job.weight}.layout().scales};
    const ptx::SharedAddress weight = pipeline_.weight(launch_);
    const std::uint64_t x = ptx::matrix_descriptor(pipeline_.x());
    pipeline_.full(0).wait(pipeline_.phase());
    unrolled<across * Tile.m_tiles()>([&](auto unit) {
      constexpr int m = unit / across, col = unit % across;
      const LevelFragments<Element, Bits> levels(weight + (first_m_tile_ * across + unit) * layout.bytes(),
                                                 layout.scales, threadIdx.x % 128);
      std::uint32_t operands[superblock_steps][4], words[] = {levels.word(0), levels.word(2)};
#pragma unroll
      for (int step = 0; step < superblock_steps; ++step) {
        levels.unpack(step, operands[step]);
        for (std::uint32_t& operand : operands[step]) ptx::materialize(operand);
      }
      for (std::uint32_t& word : words) ptx::materialize(word);
      ptx::wgmma_fence();
      unrolled<superblock_steps>([&](auto step) {
        constexpr int slice = col * quantized.unit_slices + step / 2;
        ptx::sparse_wgmma<Element, Tile.tokens, m * Tile.tokens / 2, step % 2>(
            operands[step], ptx::advanced(x, slice * Tile.tokens * slice_bytes + step % 2 * 64), words[step / 2],
            accumulate || col > 0 || step > 0);
      });
      ptx::wgmma_commit();
    });
    ptx::wgmma_wait<0>();
    pipeline_.release(launch_, first_peer_);
  }

  const HopperJob& launch_;
  int first_peer_, first_m_tile_;
  PipelineState<Tile> pipeline_;
};

}  // namespace spmul::cuda
