// fp32 in full precision, on CUDA cores.
//
// A lane owns a feature and looks its inputs up in shared memory, where x lies with its tokens contiguous. The lanes of
// a warp then read at most four addresses at a time, which the hardware broadcasts.
#include "cuda/ptx/dependent_launch.cuh"
#include "cuda/structured/epilogue/elementwise.cuh"
#include "cuda/structured/launch.cuh"
#include "cuda/structured/sm80/tiles.hpp"

namespace spmul::cuda {
namespace {

constexpr int threads = 32 * Fp32Tile::warps;
constexpr int run_cols = 8, runs = Fp32Tile::panel_cols / run_cols;

/// The four kept values of 8 columns, and their nibbles from bit 0 on.
struct Run {
  float4 values{};
  std::uint32_t nibbles = padding_word;

  __device__ __forceinline__ void load(const TwoFour& weight, int batch, int feature, int col) {
    if (feature >= weight.rows || col >= weight.cols) return;
    const int group = weight.pattern == Pattern::one_of_two ? col / 2 : col / 4;
    values = *reinterpret_cast<const float4*>(weight.values<float>(batch, feature) + col / 2);
    nibbles = weight.words(batch)[weight.word_of(feature, group)] >> weight.shift_of(feature, group);
  }

  [[nodiscard]] __device__ __forceinline__ int col_of(Pattern pattern, int kept) const {
    if (pattern == Pattern::one_of_two) return 2 * kept + kept_position(pattern, nibbles >> 4 * kept, 0);
    return kept / 2 * 4 + kept_position(pattern, nibbles >> kept / 2 * 4, kept % 2);
  }
};

template <Fp32Tile Tile>
__device__ __forceinline__ void load_x(const View& x, Origin origin, int first_col, float* panel) {
  const bool along_tokens = llabs(x.row_stride) < llabs(x.col_stride);
#pragma unroll 8
  for (unsigned i = threadIdx.x % 32; i < Tile.tokens * Tile.panel_cols; i += 32) {
    const int token = along_tokens ? i % Tile.tokens : i / Tile.panel_cols;
    const int col = along_tokens ? i / Tile.tokens : i % Tile.panel_cols;
    const bool exists = origin.token + token < x.rows && first_col + col < x.cols;
    panel[col * Tile.x_pitch() + token] = exists ? x.at<float>(origin.batch, origin.token + token, first_col + col) : 0;
  }
}

/// A lane keeps its feature, and the warps take turns at the tokens.
template <Fp32Tile Tile>
struct TokenPlaces {
  static constexpr int count = ceil_div(Tile.tokens, Tile.warps);
  __device__ static constexpr int feature(int /*i*/) { return 0; }
  __device__ static constexpr int token(int i) { return i * Tile.warps; }
};

/// Each warp has left its sums in its panel.
template <Fp32Tile Tile>
__device__ __forceinline__ void add_and_write(const Job& job, OperandView operands, Origin tile, const float* panels) {
  using Places = TokenPlaces<Tile>;
  const int feature = threadIdx.x % 32, token = threadIdx.x / 32;
  std::uint32_t bits[Places::count];
#pragma unroll
  for (int i = 0; i < Places::count; ++i) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < Tile.warps; ++warp) {
      sum += panels[warp * Tile.panel_cols * Tile.x_pitch() + (token + Places::token(i)) * Tile.features + feature];
    }
    bits[i] = __float_as_uint(sum);
  }
  ElementEpilogue<Places>(job, operands.from(feature, token), {tile.batch, tile.feature + feature, tile.token + token})
      .finish(bits);
}

template <std::size_t Index>
__global__ void __launch_bounds__(threads, 2) fp32_kernel(const __grid_constant__ Job job, const Schedule schedule) {
  constexpr Fp32Tile Tile = fp32_tiles[Index];
  extern __shared__ __align__(16) std::byte fp32_shared[];
  auto& operands = *reinterpret_cast<TileOperands<Tile.features, Tile.tokens>*>(fp32_shared);
  auto* panels = reinterpret_cast<float*>(&operands + 1);

  const Origin origin = schedule.origin(blockIdx.x);
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  float* panel = panels + warp * Tile.panel_cols * Tile.x_pitch();

  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (job.has_epilogue) operands.load(job, origin, thread, threads);

  float sums[Tile.tokens]{};
#pragma unroll 1
  for (int col = warp * Tile.panel_cols; col < job.weight.cols; col += Tile.warps * Tile.panel_cols) {
    Run block[runs];
#pragma unroll
    for (int i = 0; i < runs; ++i) block[i].load({job.weight}, origin.batch, origin.feature + lane, col + i * run_cols);
    load_x<Tile>(job.x, origin, col, panel);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * runs; ++i) {
      const Run& run = block[i / 4];
      const float value = (&run.values.x)[i % 4];
      const float* inputs = panel + (i / 4 * run_cols + run.col_of(job.weight.pattern, i % 4)) * Tile.x_pitch();
#pragma unroll
      for (int token = 0; token < Tile.tokens; token += 4) {
        const float4 four = *reinterpret_cast<const float4*>(inputs + token);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[token + j] += value * (&four.x)[j];
      }
    }
    __syncwarp();
  }

#pragma unroll
  for (int token = 0; token < Tile.tokens; ++token) panel[token * Tile.features + lane] = sums[token];
  __syncthreads();
  if (warp < Tile.tokens) add_and_write<Tile>(job, operands.view(), origin, panels);
}

}  // namespace

void launch_fp32(Queue queue, const Product& product, const Choice& choice) {
  const Hardware& hardware = *choice.problem.hardware;
  visit_tile<fp32_tiles>(choice.config, choice.problem.weight, [&]<std::size_t Index>() {
    const Schedule schedule(product, choice.config, 2 * hardware.multiprocessors);
    const Grid grid{schedule.steps(), threads, choice.shared_bytes};
    launch_overlapped<fp32_kernel<Index>>(queue, hardware, grid, Job(product), schedule);
  });
}

}  // namespace spmul::cuda
