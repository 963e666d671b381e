// How Hopper's kernels load and multiply a quantized weight. Consumers unpack it, and wgmma reads it from registers.
#pragma once

#include "cuda/structured/formats/quantized.cuh"
#include "cuda/structured/sm90/pipeline.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// A stage takes one run of bytes from each row of superblocks. A box's axis is short, so a run is cut into lines.
template <HopperTile Tile>
class WeightBoxes<Tile, Quantized> {
  static constexpr int line_bytes = 128, box_rows = Tile.warps().box_rows();
  static constexpr bool can_gate = Tile.warps().can_gate();

  static constexpr int stage_lines(const Quantized& weight) {
    return Tile.depth / quantized.unit_slices * (weight.layout().bytes() / line_bytes);
  }

 public:
  static WeightMaps maps(const Quantized& weight, const Config& /*config*/, bool /*is_gated*/) {
    const std::int64_t row_bytes = weight.superblocks_across() * weight.layout().bytes();
    return {.encoded = map_words(weight.data, {{{line_bytes / 4, 4, line_bytes / 4},
                                                {row_bytes / line_bytes, line_bytes, stage_lines(weight)},
                                                {weight.superblocks_down(), row_bytes, box_rows / Superblock::rows},
                                                {weight.batches, weight.batch_bytes, 1}}})};
  }

  __device__ __forceinline__ WeightBoxes(const Job& job, ClusterPlace, int feature, int batch, int k_stage, int)
      : lines_(stage_lines({job.weight})),
        second_half_(job.second_half<box_rows>()),
        corner_{0, k_stage * lines_, feature / Superblock::rows, batch} {}

  __device__ __forceinline__ void prefetch(const WeightMaps& maps) const {
    for_each_box([&](int, int4 corner) { ptx::prefetch_box(maps.encoded, corner); });
  }
  template <bool SharesValues>
  __device__ __forceinline__ void load(ptx::SharedAddress to, const WeightMaps& maps, ptx::Barrier& full,
                                       ptx::CachePolicy policy, int /*sharers*/) const {
    const int box_bytes = box_rows / Superblock::rows * lines_ * line_bytes;
    for_each_box(
        [&](int box, int4 corner) { ptx::load_box(to + box * box_bytes, maps.encoded, corner, full, policy); });
  }
  __device__ __forceinline__ void advance() { corner_.y += lines_; }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_box(Visit visit) const {
    const auto down = [&](int boxes) {
      return int4{0, corner_.y, corner_.z + boxes * (box_rows / Superblock::rows), corner_.w};
    };
    visit(0, corner_);
    if constexpr (can_gate) {
      visit(1, down(second_half_ / box_rows));
      if (second_half_ % box_rows != 0) visit(2, down(second_half_ / box_rows + 1));
    }
  }

  int lines_, second_half_;
  int4 corner_;
};

template <HopperTile Tile>
class Consumer<Tile, Quantized> {
  static constexpr int across = Tile.depth / quantized.unit_slices;  // An m-tile's superblocks in a stage.

 public:
  __device__ __forceinline__ Consumer(const HopperJob& launch, ClusterPlace place, int warp)
      : launch_(launch), first_peer_(place.first_peer), warp_(warp) {}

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
      const unsigned offset = m == 1 && Tile.warps().can_gate() ? launch_.job.up_rows % Tile.warps().box_rows() : 0U;
      const auto levels = LevelFragments<Element, Bits>::from_rows(
          weight + col * layout.bytes(), across * layout.bytes(), layout.scales,
          16 * Tile.warps().row_of(warp_) + m * Tile.warps().row_step() + offset, offset % 16 == 0);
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
    pipeline_.release_and_advance(launch_, first_peer_);
  }

  const HopperJob& launch_;
  int first_peer_, warp_;
  PipelineState<Tile> pipeline_;
};

}  // namespace spmul::cuda
