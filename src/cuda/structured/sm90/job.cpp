#include "cuda/structured/sm90/job.hpp"

#include <cudaTypedefs.h>

#include "cuda/runtime.hpp"

namespace spmul::cuda {
namespace {

struct Axis {
  std::int64_t size, stride_bytes;
  int box;
};

/// The first axis is the contiguous one. An axis with stride 0 is broadcast, and the kernels address it at 0.
template <std::size_t Rank>
CUtensorMap encode(const void* data, CUtensorMapDataType type, const std::array<Axis, Rank>& axes, int swizzle_bytes) {
  std::array<cuuint64_t, Rank> sizes{}, strides{};
  std::array<cuuint32_t, Rank> box{}, steps{};
  for (std::size_t i = 0; i < Rank; ++i) {
    const bool is_broadcast = i > 0 && axes[i].stride_bytes == 0;
    sizes[i] = is_broadcast ? 1 : axes[i].size;
    strides[i] = is_broadcast ? 16 : axes[i].stride_bytes;
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
  static const auto encoder =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(driver_function("cuTensorMapEncodeTiled"));
  CUtensorMap map;
  // Fetching 256 bytes at a time from memory is what makes short runs of a row-major weight stream at full speed.
  const CUresult result = encoder(&map, type, Rank, const_cast<void*>(data), sizes.data(), strides.data() + 1,
                                  box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) fail(Status::device, "the driver refused a tensor map, with error ", result);
  return map;
}

/// A box of `lines` rows of `line_bytes`, swizzled at that width.
CUtensorMap map_matrix(const View& view, int lines, int line_bytes) {
  const int element = size_of(view.type);
  // As TF32, TMA rounds to nearest on the way in; the tensor cores alone would truncate.
  const CUtensorMapDataType type = element == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                  : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  return encode<3>(view.data, type,
                   {{{view.cols, element, line_bytes / element},
                     {view.rows, view.row_stride * element, lines},
                     {view.batches, view.batch_stride * element, 1}}},
                   line_bytes);
}

View values_of(const PackedView& weight) {
  const int element = size_of(weight.type);
  const std::int64_t pitch = weight.row_bytes() / element;
  return {weight.data, weight.type, weight.batches, weight.rows, pitch, weight.batch_bytes / element, pitch, 1};
}

CUtensorMap map_metadata(const PackedView& weight, HopperTile tile) {
  using namespace metadata;
  const bool is_one_band = tile.features == band_rows;
  return encode<4>(
      weight.words(0), CU_TENSOR_MAP_DATA_TYPE_UINT32,
      {{{half_words, 4, is_one_band ? band_words : half_words},
        {2 * weight.row_blocks(), block_bytes / 2, 2 * ceil_div(tile.features, block_rows)},
        {weight.col_blocks(), weight.row_blocks() * block_bytes, tile.depth * metadata_blocks_per_slice(weight.type)},
        {weight.batches, weight.batch_bytes, 1}}},
      0);
}

/// A band's records are one run of lines.
CUtensorMap map_records(const PackedView& weight, HopperTile tile) {
  const std::int64_t band_bytes = weight.band_records() * weight.record().bytes();
  return encode<4>(weight.data, CU_TENSOR_MAP_DATA_TYPE_UINT32,
                   {{{record_line_bytes / 4, 4, record_line_bytes / 4},
                     {band_bytes / record_line_bytes, record_line_bytes, record_lines(tile, weight)},
                     {weight.bands(), band_bytes, tile.features / RecordLayout::rows},
                     {weight.batches, weight.batch_bytes, 1}}},
                   0);
}

/// Each half of L2 keeps its own copy of what its multiprocessors read, and other data must pass through too.
bool x_stays_in_l2(const Product& product, const Card& card) {
  return product.tokens() * product.x.cols <= card.l2_bytes / 3 / size_of(product.x.type);
}

}  // namespace

HopperJob::HopperJob(const Product& product, const Config& chosen, HopperTile tile, const Card& card,
                     int blocks_at_once)
    : job(product),
      schedule(product, chosen, blocks_at_once, x_stays_in_l2(product, card)),
      config(chosen),
      split(ceil_div(slices_of(product.weight), tile.depth), chosen.split, tile.warps()),
      weight_pitch(tile.weight_pitch(Format::of(product.weight))),
      weight_bytes(tile.weight_bytes(Format::of(product.weight))),
      tokens_contiguous_in_x(!tma_can_address(product.x)),
      weight_is_streamed(
          schedule.steps() * chosen.cluster_size() <= blocks_at_once ||
          ((product.tokens() <= std::int64_t{tile.tokens} * chosen.cluster_tokens || x_stays_in_l2(product, card)) &&
           product.weight.batches == product.batches())) {
  if (tile.is_quantized) {
    metadata = map_records(product.weight, tile);
  } else {
    values = map_matrix(values_of(product.weight), tile.features / value_boxes(tile, config.cluster_tokens),
                        tile.depth * slice_value_bytes);
    metadata = map_metadata(product.weight, tile);
  }
  if (tokens_contiguous_in_x) {
    x = map_matrix(product.x.transposed(), 64 / config.cluster_features, slice_bytes);
  } else {
    const int share = tile.tokens / config.cluster_features, rest = static_cast<int>(product.tokens() % share);
    if (product.tokens() >= share) x = map_matrix(product.x, share, slice_bytes);
    if (rest > 0) last_x = map_matrix(product.x, rest, slice_bytes);
  }
}

void HopperJob::map_output(int slot_count) {
  slots = slot_count;
  out = job.tokens_contiguous_in_out ? map_matrix(job.out.transposed(), chunk::features, 2 * chunk::tokens)
                                     : map_matrix(job.out, chunk::tokens, 2 * chunk::features);
}

}  // namespace spmul::cuda
