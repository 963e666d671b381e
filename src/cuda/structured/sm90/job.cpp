#include "cuda/structured/sm90/job.hpp"

#include <cudaTypedefs.h>

#include "cuda/runtime.hpp"

namespace spmul::cuda {
namespace {

template <std::size_t Rank>
CUtensorMap encode(const void* data, CUtensorMapDataType type, const std::array<TensorAxis, Rank>& axes,
                   int swizzle_bytes) {
  std::array<cuuint64_t, Rank> sizes{}, strides{};
  std::array<cuuint32_t, Rank> box{}, steps{};
  for (std::size_t i = 0; i < Rank; ++i) {
    const bool is_broadcast = i > 0 && axes[i].stride_bytes == 0;
    sizes[i] = is_broadcast ? 1 : axes[i].size;
    strides[i] = is_broadcast ? 16 : axes[i].stride_bytes;  // TMA wants a multiple of 16, even if it is unused.
    box[i] = axes[i].box;
    steps[i] = 1;
  }
  const CUtensorMapSwizzle swizzle = swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : swizzle_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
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

/// Each half of L2 keeps its own copy of what its multiprocessors read, and other data must pass through too.
bool x_stays_in_l2(const Product& product, const Card& card) {
  return product.tokens() * product.x.cols <= card.l2_bytes / 3 / size_of(product.x.type);
}

}  // namespace

CUtensorMap map_words(const void* data, const std::array<TensorAxis, 4>& axes) {
  return encode(data, CU_TENSOR_MAP_DATA_TYPE_UINT32, axes, 0);
}

CUtensorMap map_matrix(const View& view, int lines, int line_bytes, bool is_factor) {
  const int element = size_of(view.type);
  const CUtensorMapDataType type = element == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : element == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : is_factor    ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                  : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  return encode<3>(view.data, type,
                   {{{view.cols, element, line_bytes / element},
                     {view.rows, view.row_stride * element, lines},
                     {view.batches, view.batch_stride * element, 1}}},
                   line_bytes);
}

HopperJob::HopperJob(const Product& product, const WeightMaps& maps, StagedWeight staged, const Config& chosen,
                     HopperTile tile, const Card& card, int blocks_at_once)
    : weight(maps),
      job(product),
      schedule(product, chosen, card, blocks_at_once, x_stays_in_l2(product, card)),
      config(chosen),
      split(ceil_div(slices_of(product.weight), tile.depth), chosen.split, tile.warps()),
      weight_pitch(tile.weight_pitch(staged)),
      weight_bytes(tile.weight_bytes(staged)),
      tokens_contiguous_in_x(!tma_can_address(product.x)),
      weight_is_streamed(
          schedule.most_steps * chosen.cluster_size() <= blocks_at_once ||
          ((product.tokens() <= std::int64_t{tile.tokens} * chosen.cluster_tokens || x_stays_in_l2(product, card)) &&
           product.weight.batches == product.batches())) {
  if (tokens_contiguous_in_x) {
    x = map_matrix(product.x.transposed(), slab_tokens / config.cluster_features, slice_bytes);
  } else {
    const int share = tile.tokens / config.cluster_features, rest = static_cast<int>(product.tokens() % share);
    if (product.tokens() >= share || product.is_grouped()) x = map_matrix(product.x, share, slice_bytes);
    if (rest > 0 && !product.is_grouped()) last_x = map_matrix(product.x, rest, slice_bytes);
  }
}

void HopperJob::map_output(int buffers, int offset) {
  store_buffers = buffers;
  store_buffers_offset = offset;
  out_element_bytes = size_of(job.out.type);
  const bool along_tokens = job.tokens_contiguous_in_out;
  store_line_bytes = std::min((along_tokens ? most_chunk_tokens : wgmma_m) * out_element_bytes, slice_bytes);
  const auto map = [&](const View& view) {
    return map_matrix(job.lines_of(view), along_tokens ? wgmma_m : most_chunk_tokens, store_line_bytes, false);
  };
  out = map(job.out);
  if (job.adds != Job::Adds::nothing) addend = map(job.addend);
}

}  // namespace spmul::cuda
