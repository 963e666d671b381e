// Quantizing a weight to 4 or 8 bits, and expanding it again.
#include "core/structured/backend.hpp"
#include "core/structured/formats/weight_quantization.hpp"
#include "cuda/structured/cells.cuh"
#include "cuda/structured/formats/quantized.hpp"

namespace spmul::cuda {
namespace {

constexpr int warps = 16, threads = 32 * warps;
constexpr int warp_rows = RecordLayout::rows / warps;
constexpr int most_words = RecordLayout{8, 4}.words();
static_assert(RecordLayout::cols == 4 * 32, "a lane takes one group of a record's row");

template <class T>
struct alignas(8) Group {
  T values[4];

  /// What lies outside the matrix reads as zero.
  __device__ __forceinline__ static Group load(const View& weight, std::int64_t batch, std::int64_t row,
                                               std::int64_t col) {
    Group group{};
    if (row >= weight.rows || col >= weight.cols) return group;
    const T* from = &weight.at<T>(batch, row, col);
    if (is_vector(weight, from, col)) return *reinterpret_cast<const Group*>(from);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (col + i < weight.cols) group.values[i] = from[i * weight.col_stride];
    }
    return group;
  }

  __device__ __forceinline__ void store(const View& weight, std::int64_t batch, std::int64_t row,
                                        std::int64_t col) const {
    T* to = &weight.at<T>(batch, row, col);
    if (is_vector(weight, to, col)) {
      *reinterpret_cast<Group*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (col + i < weight.cols) to[i * weight.col_stride] = values[i];
    }
  }

 private:
  __device__ __forceinline__ static bool is_vector(const View& weight, const T* first, std::int64_t col) {
    return weight.col_stride == 1 && col + 4 <= weight.cols && is_aligned(first, sizeof(Group));
  }
};

/// The records of a band that share their scales: often just one. A block takes a span at a time.
struct Span {
  std::int64_t batch, row, first_col, end_col;

  __host__ __device__ static int cols_of(const PackedView& packed) {
    return round_up(packed.scale_cols, RecordLayout::cols);
  }
  __host__ __device__ static std::int64_t across(const PackedView& packed) {
    return ceil_div(packed.cols, cols_of(packed));
  }

  __device__ Span(const PackedView& packed, std::int64_t index)
      : batch(index / across(packed) / packed.bands()),
        row(index / across(packed) % packed.bands() * RecordLayout::rows),
        first_col(index % across(packed) * cols_of(packed)),
        end_col(std::min(first_col + cols_of(packed), std::int64_t{packed.cols})) {}
};

/// The scale of this lane's groups in a row.
template <class T>
__device__ __forceinline__ T find_scale(const View& weight, const PackedView& packed, const Span& span, int row,
                                        int lane) {
  std::uint32_t largest = 0;
  for (std::int64_t col = span.first_col + 4 * lane; col < span.end_col; col += RecordLayout::cols) {
    const Group<T> group = Group<T>::load(weight, span.batch, span.row + row, col);
    for (const T value : group.values) largest = max(largest, magnitude_key(value));
  }
  for (int distance = 1; distance < min(32, packed.scale_cols / 4); distance *= 2) {
    largest = max(largest, __shfl_xor_sync(~0U, largest, distance));
  }
  return scale_for<T>(largest, packed.bits);
}

/// A record is put together in shared memory, so that reading follows the rows and writing follows the record.
template <class T>
__global__ void __launch_bounds__(threads)
    quantize_spans(const std::int64_t spans, const View weight, const PackedView packed, const std::int64_t* veto) {
  __shared__ std::uint32_t record[most_words];
  if (veto != nullptr && *veto != no_bad_group) return;
  const RecordLayout layout = packed.record();
  const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * warp_rows;
  for (std::int64_t index = blockIdx.x; index < spans; index += gridDim.x) {
    const Span span(packed, index);
    T scales[warp_rows];
#pragma unroll
    for (int r = 0; r < warp_rows; ++r) scales[r] = find_scale<T>(weight, packed, span, first_row + r, lane);

    for (std::int64_t col = span.first_col; col < span.end_col; col += RecordLayout::cols) {
      for (int i = threadIdx.x; i < layout.words(); i += threads) record[i] = 0;
      __syncthreads();
#pragma unroll
      for (int r = 0; r < warp_rows; ++r) {
        const Group<T> group = Group<T>::load(weight, span.batch, span.row + first_row + r, col + 4 * lane);
        std::int8_t levels[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          levels[i] = level_of(widen<float>(group.values[i]), widen<float>(scales[r]), packed.bits);
        }
        RecordGroup{record, layout, first_row + r, lane}.write(levels, scales[r].bits);
      }
      __syncthreads();
      // Each thread will clear just the words that it copies here, so no third barrier is needed.
      std::uint32_t* to = packed.record_at(span.batch, span.row, col);
      for (int i = threadIdx.x; i < layout.words(); i += threads) to[i] = record[i];
    }
  }
}

template <class T>
__global__ void dequantize_groups(const Cells cells, const PackedView packed, const View weight) {
  cells.for_each([&](std::int64_t batch, std::int64_t row, std::int64_t index) {
    const RecordGroup stored = RecordGroup::at(packed, batch, row, 4 * index);
    const T kept[2] = {value_of(stored.level(0), stored.scale<T>()), value_of(stored.level(1), stored.scale<T>())};
    Group<T> group;
    expand_group(kept, stored.nibble(), group.values);
    group.store(weight, batch, row, 4 * index);
  });
}

}  // namespace

void launch_quantize(Queue queue, const View& weight, const PackedView& packed, const std::int64_t* veto) {
  const std::int64_t spans = packed.batches * packed.bands() * Span::across(packed);
  if (spans == 0) return;
  const cudaLaunchConfig_t config{
      .gridDim = dim3(std::min<std::int64_t>(spans, 1 << 20)), .blockDim = dim3(threads), .stream = stream_of(queue)};
  visit_scale_type(packed.type, [&]<class T>() {
    check(cudaLaunchKernelEx(&config, quantize_spans<T>, spans, weight, packed, veto), "quantizing a weight");
  });
}

void launch_dequantize(Queue queue, const PackedView& packed, const View& weight) {
  visit_scale_type(packed.type, [&]<class T>() {
    Cells{weight.batches, weight.rows, packed.groups()}.launch(queue, dequantize_groups<T>, packed, weight);
  });
}

}  // namespace spmul::cuda
