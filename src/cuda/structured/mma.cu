// The kernel for compute capability 8.0 and up, which also takes whatever TMA cannot address.
//
// Every thread copies with cp.async, and every warp multiplies. With few tokens the warps of a block split k, which
// gives a small tile enough bytes in flight without a workspace.
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/structured/epilogue.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/mma_loader.cuh"

namespace spmul::cuda {
namespace {

template <MmaTile Tile>
class WarpProduct {
  static constexpr int rows = Tile.feature_fragments(), cols = Tile.token_fragments();

 public:
  __device__ __forceinline__ void add_slice(Type type, ptx::SharedAddress stage) {
    switch (type) {
      case Type::bf16: return add_slice<Type::bf16>(stage);
      case Type::fp16: return add_slice<Type::fp16>(stage);
      case Type::int8: return add_slice<Type::int8>(stage);
      case Type::fp8_e4m3: return add_widened_slice<__NV_E4M3>(stage);
      case Type::fp8_e5m2: return add_widened_slice<__NV_E5M2>(stage);
      default: return add_slice<Type::fp32>(stage);
    }
  }

  __device__ __forceinline__ void stage_sums(const Job& job, std::uint32_t* parts) const {
    const StagedTile<Tile.features, Tile.tokens> staged(job);
#pragma unroll
    for (int i = 0; i < rows * cols; ++i) {
      staged.store_fragment(parts + place_.slice * staged.words, place_.feature + i / cols * 16,
                            place_.token + i % cols * 8, sums_[i / cols][i % cols]);
    }
  }

 private:
  template <Type Element>
  __device__ __forceinline__ void add_slice(ptx::SharedAddress stage) {
    add_step<Element, 0>(stage);
    add_step<Element, 1>(stage);
  }

  template <Type Element, int Step>
  __device__ __forceinline__ void add_step(ptx::SharedAddress stage) {
    constexpr bool is_eight_bit = size_of(Element) == 1;
    const int lane = threadIdx.x % 32;
    const int step = 2 * place_.slice + Step;
    const auto load = [](std::uint32_t (&to)[4], ptx::SharedAddress row) {
      ptx::load_matrices(to, row);
      if constexpr (Element == Type::fp32) {
        for (std::uint32_t& bits : to) bits = ptx::round_to_tf32(bits);
      }
    };

    std::uint32_t a[rows][4], words[rows];
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const int feature = place_.feature + 16 * row + lane % 16;
      load(a[row], stage + Tile.values_start() + feature * Tile.value_pitch() + 32 * step + lane / 16 * 16);
      words[row] = ptx::load_shared(stage + own_word<Tile>(row, is_eight_bit ? Step : 0));
    }
#pragma unroll
    for (int col = 0; col < cols; ++col) {
      std::uint32_t b[4];
      load(b, stage + (place_.token + 8 * col + lane % 8) * Tile.x_pitch() + 64 * step + lane / 8 * 16);
#pragma unroll
      for (int row = 0; row < rows; ++row)
        ptx::sparse_mma<Element, is_eight_bit ? 0 : Step>(sums_[row][col], a[row], b, words[row]);
    }
  }

  /// fp8 is widened to fp16, exactly. Of the cards that run this kernel, Ampere and Hopper have no fp8 form of the
  /// instruction, and Ada's keeps only about 14 bits of a sum.
  template <__nv_fp8_interpretation_t Format>
  __device__ __forceinline__ void add_widened_slice(ptx::SharedAddress stage) {
    const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    const auto load_pair = [](ptx::SharedAddress address) {
      return bit_cast<std::uint32_t>(__nv_cvt_fp8x2_to_halfraw2(ptx::load_shared_half(address), Format));
    };
#pragma unroll 1
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int k = place_.slice * slice_bytes + quarter * 32;
      std::uint32_t a[rows][4], words[rows];
#pragma unroll
      for (int row = 0; row < rows; ++row) {
        const ptx::SharedAddress values = stage + Tile.values_start() +
                                          (place_.feature + 16 * row + quad) * Tile.value_pitch() + k / 2 +
                                          2 * quad_lane;
#pragma unroll
        for (int i = 0; i < 4; ++i) a[row][i] = load_pair(values + i % 2 * 8 * Tile.value_pitch() + i / 2 * 8);
        // Two lanes hold 8 groups of a row each, and the 16-bit instruction wants 4 groups of both rows in each.
        const std::uint32_t own = ptx::load_shared(stage + own_word<Tile>(row, quarter / 2));
        const int holder = quarter % 2 * 2;
        words[row] = __byte_perm(__shfl_sync(~0U, own, holder, 4), __shfl_sync(~0U, own, holder + 1, 4),
                                 quad_lane % 2 == 0 ? 0x5410 : 0x7632);
      }
#pragma unroll
      for (int col = 0; col < cols; ++col) {
        const ptx::SharedAddress x = stage + (place_.token + 8 * col + quad) * Tile.x_pitch() + k + 2 * quad_lane;
        const std::uint32_t b[] = {load_pair(x), load_pair(x + 8), load_pair(x + 16), load_pair(x + 24)};
#pragma unroll
        for (int row = 0; row < rows; ++row) ptx::sparse_mma<Type::fp16, 0>(sums_[row][col], a[row], b, words[row]);
      }
    }
  }

  WarpPlace<Tile> place_;
  std::uint32_t sums_[rows][cols][4]{};
};

template <std::size_t Index>
__global__ void __launch_bounds__(MmaTile::threads, 2)
    mma_kernel(const __grid_constant__ Job job, const Schedule schedule, const int stages) {
  constexpr MmaTile Tile = mma_tiles[Index];
  extern __shared__ __align__(16) std::byte mma_shared[];
  auto& terms = *reinterpret_cast<Terms<Tile.features, Tile.tokens>*>(mma_shared);
  auto* ring = reinterpret_cast<std::uint32_t*>(&terms + 1);

  const Origin origin = schedule.origin(blockIdx.x);
  const Team team{static_cast<int>(threadIdx.x), MmaTile::threads};
  const MmaLoader<Tile> loader(job, origin);
  const int slices = static_cast<int>(slices_of(job.weight)), k_stages = ceil_div(slices, Tile.depth());
  const int stage_words = Tile.stage_bytes(job.weight.type) / 4;

  ptx::let_next_kernel_start();
  loader.prefetch_values(stages);
  ptx::wait_for_previous_kernel();

  // The first turns only load, and the last only multiply.
  WarpProduct<Tile> product;
#pragma unroll 1
  for (int k_stage = 1 - stages, filling = 0; k_stage < k_stages; ++k_stage) {
    if (k_stage == 0 && job.has_terms) terms.load(job, origin, team);
    if (k_stage >= 0) {
      ptx::wait_for_copies<MmaTile::most_stages - 2>(stages - 2);
      __syncthreads();
    }
    if (k_stage + stages - 1 < k_stages) loader.load(k_stage + stages - 1, ring + filling * stage_words);
    ptx::commit_copies();
    filling = filling + 1 == stages ? 0 : filling + 1;
    if (k_stage >= 0 && k_stage * Tile.depth() + WarpPlace<Tile>().slice < slices) {
      product.add_slice(job.weight.type, ptx::shared_address(ring + filling * stage_words));
    }
  }
  if (k_stages == 0 && job.has_terms) terms.load(job, origin, team);

  __syncthreads();
  product.stage_sums(job, ring);
  __syncthreads();
  finish_local_tile<Tile.features, Tile.tokens, Tile.depth()>(job, terms.from(0, 0), origin, team, ring);
}

}  // namespace

void launch_mma(Queue queue, const Product& product, const Config& config, const Hardware& hardware) {
  visit_tile<mma_tiles>(config, [&]<std::size_t Index>() {
    const Schedule schedule(product, config, 2 * hardware.multiprocessors);
    const Grid grid{schedule.steps(), MmaTile::threads,
                    mma_tiles[Index].shared_bytes(product.weight.type, config.stages)};
    launch_overlapped<mma_kernel<Index>>(queue, hardware, grid, Job(product), schedule, config.stages);
  });
}

}  // namespace spmul::cuda
