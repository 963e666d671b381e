// Quantizing a weight to 4 or 8 bits, and expanding it again.
#include "cuda/structured/weights/row_vector.cuh"

namespace spmul::cuda {
namespace {

constexpr int warps = 16, threads = 32 * warps;
constexpr int warp_rows = Superblock::rows / warps;
constexpr int most_words = Superblock{8, 4}.words();
static_assert(Superblock::cols == 4 * 32, "a lane takes one group of a superblock's row");

template <class T>
using Group = RowVector<T, 4, 4 * sizeof(T)>;

/// A span is the neighbouring superblocks that share their scales, which is often just one. A block takes one at a
/// time.
struct Span {
  std::int64_t batch, row, first_col, end_col;

  __host__ __device__ static int cols_of(const Quantized& packed) {
    return round_up(packed.scale_cols, Superblock::cols);
  }
  __host__ __device__ static std::int64_t across(const Quantized& packed) {
    return ceil_div(packed.cols, cols_of(packed));
  }

  __device__ Span(const Quantized& packed, std::int64_t index)
      : batch(index / across(packed) / packed.superblocks_down()),
        row(index / across(packed) % packed.superblocks_down() * Superblock::rows),
        first_col(index % across(packed) * cols_of(packed)),
        end_col(std::min(first_col + cols_of(packed), std::int64_t{packed.cols})) {}
};

/// The scale of this lane's groups in a row.
template <class T>
__device__ __forceinline__ T find_scale(const View& weight, const Quantized& packed, const Span& span, int row,
                                        int lane) {
  std::uint32_t largest = 0;
  for (std::int64_t col = span.first_col + 4 * lane; col < span.end_col; col += Superblock::cols) {
    const Group<T> group = Group<T>::load(weight, span.batch, span.row + row, col / 4);
    for (const T value : group.values[0]) largest = max(largest, magnitude_key(value));
  }
  for (int distance = 1; distance < min(32, packed.scale_cols / 4); distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0U, largest, distance));
  }
  return scale_for<T>(largest, packed.bits);
}

/// A superblock is put together in shared memory, so that reading follows the rows and writing follows the superblock.
template <class T>
__global__ void __launch_bounds__(threads)
    quantize_spans(const std::int64_t spans, const View weight, const Quantized packed, const std::int64_t* checked) {
  __shared__ std::uint32_t superblock[most_words];
  if (checked != nullptr && *checked != no_bad_group) return;
  const Superblock layout = packed.layout();
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * warp_rows;
  for (std::int64_t index = blockIdx.x; index < spans; index += gridDim.x) {
    const Span span(packed, index);
    T scales[warp_rows];
#pragma unroll
    for (int r = 0; r < warp_rows; ++r) scales[r] = find_scale<T>(weight, packed, span, first_row + r, lane);

    for (std::int64_t col = span.first_col; col < span.end_col; col += Superblock::cols) {
      for (int i = threadIdx.x; i < layout.words(); i += threads) superblock[i] = 0;
      __syncthreads();
#pragma unroll
      for (int r = 0; r < warp_rows; ++r) {
        const Group<T> group = Group<T>::load(weight, span.batch, span.row + first_row + r, col / 4 + lane);
        std::int8_t levels[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          levels[i] = level_of(widen<float>(group.values[0][i]), widen<float>(scales[r]), packed.bits);
        }
        LevelGroup{superblock, layout, first_row + r, lane}.write(levels, scales[r].bits);
      }
      __syncthreads();
      // Each thread will clear just the words that it copies here, so no third barrier is needed.
      std::uint32_t* to = packed.superblock_at(span.batch, span.row, col);
      for (int i = threadIdx.x; i < layout.words(); i += threads) to[i] = superblock[i];
    }
  }
}

template <class T>
__global__ void dequantize_groups(const RowGrid grid, const Quantized packed, const View weight) {
  grid.for_each([&](std::int64_t batch, std::int64_t row, std::int64_t index) {
    const auto [kept, nibble] = packed.group<T, 4>(batch, row, index);
    Group<T> group;
    expand_group(kept, nibble, group.values[0]);
    group.store(weight, batch, row, index);
  });
}

}  // namespace

void launch_compress(Queue queue, const View& weight, const Quantized& packed, PatternStatus status,
                     const std::int64_t* checked) {
  if (status.is_bad != nullptr || status.first_group != nullptr) launch_check(queue, weight, packed.pattern, status);
  const std::int64_t spans = packed.batches * packed.superblocks_down() * Span::across(packed);
  constexpr std::int64_t most_blocks = 1 << 20;  // Far more than fill a card. Blocks loop over the rest.
  packed.visit_elements([&]<class T, int>() {
    launch_kernel(queue, quantize_spans<T>, std::min(spans, most_blocks), threads, spans, weight, packed, checked);
  });
}

void launch_expand(Queue queue, const Quantized& packed, const View& weight) {
  packed.visit_elements(
      [&]<class T, int>() { Group<T>::grid_of(weight).launch(queue, dequantize_groups<T>, packed, weight); });
}

}  // namespace spmul::cuda
