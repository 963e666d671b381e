// A warpgroup of a Hopper kernel that multiplies what the ring holds.
//
// The weight is the instruction's A, and the tokens are its N. A kernel holds a main loop for each element type and
// picks one at run time: the loops are short, and they share the rest of the kernel, which is not.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/structured/formats/quantized.cuh"
#include "cuda/structured/sm90/pipeline.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// A warp's sums, as WarpSums takes them.
template <HopperTile Tile>
struct Accumulators {
  static constexpr int rows = Tile.bands(), row_step = metadata::band_rows, tokens = Tile.tokens;

  template <int Index>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t get() const {
    return ptx::accumulator<Index>();
  }
  template <int Index>
  __device__ __forceinline__ void set(std::uint32_t bits) {
    ptx::set_accumulator<Index>(bits);
  }
};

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

  /// Leaves the sums over the next `stages` stages in the accumulators. There must be at least one.
  __device__ __forceinline__ void multiply(int stages) {
    if constexpr (Tile.is_quantized) {
      visit_levels(launch_.job.weight, [&]<Type Element, int Bits>() {
#pragma unroll 1
        for (int done = 0; done < stages; ++done) consume_records<Element, Bits>(done != 0);
      });
    } else {
      multiply_values(stages);
    }
  }

 private:
  __device__ __forceinline__ void multiply_values(int stages) {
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

  /// Each stage's instructions drain before the next's start, since the hardware may read a metadata register until its
  /// instruction retires. The other warpgroup, or another block, keeps the tensor cores busy meanwhile.
  template <Type Element, bool Transposed = false>
  __device__ __forceinline__ void run(int stages) {
#pragma unroll 1
    for (int done = 0; done < stages; ++done) {
      unrolled<Tile.handovers()>(
          [&](auto handover) { consume<Element, Transposed, 0, handover>(done != 0 || handover != 0); });
    }
  }

  /// Hopper's fp8 accumulator keeps about 14 bits, so each stage sums from zero and is then added in fp32.
  template <Type Element>
  __device__ __forceinline__ void run_promoted(int stages) {
    unrolled<Tile.accumulators()>([](auto i) { ptx::set_accumulator<i>(0); });
#pragma unroll 1
    for (; stages > 0; --stages) {
      unrolled<Tile.handovers()>([&](auto handover) {
        consume<Element, false, Tile.accumulators(), handover>(false);
        unrolled<Tile.accumulators()>([](auto i) { ptx::add_accumulator<i, Tile.accumulators() + i>(); });
      });
    }
  }

  /// Multiplies a part of the next stage into the accumulators from `First` on.
  template <Type Element, bool Transposed, int First, int Handover>
  __device__ __forceinline__ void consume(bool accumulate) {
    static_assert(Tile.depth * slice_value_bytes == slice_bytes);
    constexpr int slices = Tile.depth / Tile.handovers(), blocks = slices * metadata_blocks_per_slice(Element);
    constexpr int steps_per_block = 2 * slices / blocks;  // The selector picks the lanes that describe each.
    constexpr int band_bytes = metadata::band_rows * slice_bytes;

    const ptx::SharedAddress weight = cursor_.weight(launch_);
    const std::uint64_t x = ptx::matrix_descriptor(cursor_.x(), Transposed ? 64 * slice_bytes : 16);
    const std::uint64_t values = ptx::matrix_descriptor(weight + first_band_ * band_bytes);
    std::uint32_t words[blocks][Tile.bands()];
    cursor_.full(Handover).wait(cursor_.lap());
    load_metadata(weight + Tile.value_bytes() + Handover * blocks * Tile.metadata_block_bytes(), words);

    ptx::wgmma_fence();
    unrolled<2 * slices>([&](auto step) {
      unrolled<Tile.bands()>([&](auto band) {
        constexpr int own = decltype(step)::value, in_stage = 2 * slices * Handover + own;
        constexpr int x_offset =
            in_stage / 2 * Tile.tokens * slice_bytes + own % 2 * (Transposed ? 32 * slice_bytes : 64);
        ptx::sparse_wgmma<Element, Transposed, Tile.tokens, First + band * Tile.tokens / 2, own % steps_per_block>(
            ptx::advanced(values, band * band_bytes + 32 * in_stage), ptx::advanced(x, x_offset),
            words[own / steps_per_block][band], accumulate || own > 0);
      });
    });
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    release(Handover);
  }

  /// Each record is unpacked while the one before it is being multiplied. Within a stage, ptxas keeps their registers
  /// apart.
  template <Type Element, int Bits>
  __device__ __forceinline__ void consume_records(bool accumulate) {
    constexpr int records = Tile.depth / slices_per_record;
    const RecordLayout layout{Bits, launch_.job.weight.record().scales};
    const ptx::SharedAddress weight = cursor_.weight(launch_);
    const std::uint64_t x = ptx::matrix_descriptor(cursor_.x());
    cursor_.full(0).wait(cursor_.lap());
    unrolled<records * Tile.bands()>([&](auto unit) {
      constexpr int band = unit / records, record = unit % records;
      const RecordShare<Element, Bits> share(weight + (first_band_ * records + unit) * layout.bytes(), layout.scales,
                                             threadIdx.x % 128);
      std::uint32_t operands[record_steps][4], words[] = {share.word(0), share.word(2)};
#pragma unroll
      for (int step = 0; step < record_steps; ++step) {
        share.unpack(step, operands[step]);
        for (std::uint32_t& operand : operands[step]) ptx::settle(operand);
      }
      for (std::uint32_t& word : words) ptx::settle(word);
      ptx::wgmma_fence();
      unrolled<record_steps>([&](auto step) {
        constexpr int slice = record * slices_per_record + step / 2;
        ptx::sparse_wgmma<Element, Tile.tokens, band * Tile.tokens / 2, step % 2>(
            operands[step], ptx::advanced(x, slice * Tile.tokens * slice_bytes + step % 2 * 64), words[step / 2],
            accumulate || record > 0 || step > 0);
      });
      ptx::wgmma_commit();
    });
    ptx::wgmma_wait<0>();
    release();
  }

  template <int Blocks>
  __device__ __forceinline__ void load_metadata(ptx::SharedAddress start,
                                                std::uint32_t (&words)[Blocks][Tile.bands()]) const {
#pragma unroll
    for (int band = 0; band < Tile.bands(); ++band) {
      const unsigned in_tile = first_band_ + band;
      const ptx::SharedAddress word =
          start + metadata_offset_ + 4 * (in_tile / 2 * metadata::block_words + in_tile % 2 * metadata::band_words);
#pragma unroll
      for (int block = 0; block < Blocks; ++block) {
        words[block][band] = metadata::legal_word(ptx::load_shared(word + block * Tile.metadata_block_bytes()));
      }
    }
  }

  /// Tells every producer that writes to this block's stage.
  __device__ __forceinline__ void release(int handover = 0) {
    if (const int lane = threadIdx.x % 32; lane < launch_.cluster_tiles()) {
      cursor_.empty(handover).arrive_in_block(first_peer_ + lane);
    }
    if (handover == Tile.handovers() - 1) cursor_.advance(launch_.config.stages);
  }

  const HopperJob& launch_;
  int first_peer_, first_band_;
  std::uint32_t metadata_offset_;
  Cursor<Tile> cursor_;
};

}  // namespace spmul::cuda
