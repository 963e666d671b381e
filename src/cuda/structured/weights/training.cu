// Packing a weight and its transpose in one pass, and masking a gradient.
#include "cuda/structured/formats/two_four.cuh"

namespace spmul::cuda {
namespace {

/// Bit 8 * r + c is set if a patch keeps that element.
using PatchBits = std::uint64_t;

/// Swaps the two off-diagonal quarters of each square of 2, of 4 and of 8.
__device__ __forceinline__ PatchBits transposed(PatchBits bits) {
  const auto swap = [&](PatchBits upper_right, int distance) {
    const PatchBits differing = (bits ^ bits >> distance) & upper_right;
    bits ^= differing | differing << distance;
  };
  swap(0x00AA00AA00AA00AA, 7);
  swap(0x0000CCCC0000CCCC, 14);
  swap(0x00000000F0F0F0F0, 28);
  return bits;
}

/// A group keeps too many if one of its pairs is full and the other is not empty.
__device__ __forceinline__ bool has_overfull_group(PatchBits bits) {
  const PatchBits both = bits & bits >> 1, either = bits | bits >> 1;
  return (((both & either >> 2) | (either & both >> 2)) & 0x1111111111111111) != 0;
}

/// Zeroes the values whose byte of the mask is zero.
template <int Bytes>
__device__ __forceinline__ PatchBits keep_masked(Patch<Bytes>& patch, const Patch<1>& mask) {
  PatchBits kept = 0;
#pragma unroll
  for (int r = 0; r < patch_size; ++r) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const std::uint32_t bytes = mask.lines[r].words[group];
      const std::uint32_t ones = (((bytes & 0x7F7F7F7F) + 0x7F7F7F7F) | bytes) >> 7 & 0x01010101;
      kept |= PatchBits{ones * 0x01020408 >> 24} << (8 * r + 4 * group);  // The product gathers the four bits.
#pragma unroll
      for (int i = 0; i < Bytes; ++i) {
        const std::uint32_t selector = Bytes == 2 ? 0x1100 + 0x2222 * i : 0x1111 * i;
        patch.lines[r].words[group * Bytes + i] &= __byte_perm(ones * 0xFF, 0, selector);
      }
    }
  }
  return kept;
}

template <int Bytes>
__device__ __forceinline__ PatchBits nonzeros_of(const Patch<Bytes>& patch) {
  constexpr std::uint32_t magnitude = ~0U >> (33 - 8 * Bytes);
  PatchBits kept = 0;
#pragma unroll
  for (int i = 0; i < patch_size * patch_size; ++i) {
    if ((patch.lines[i / patch_size][i % patch_size] & magnitude) != 0) kept |= PatchBits{1} << i;
  }
  return kept;
}

template <class From, class T>
__device__ __forceinline__ Patch<sizeof(T)> load_rounded(const View& weight, Corner at) {
  const auto wide = Patch<sizeof(From)>::load(weight, at);
  if constexpr (std::is_same_v<From, T>) {
    return wide;
  } else {
    Patch<sizeof(T)> patch{};
#pragma unroll
    for (int i = 0; i < patch_size * patch_size; ++i) {
      patch.lines[i / patch_size].set(i % patch_size,
                                      T(bit_cast<float>(wide.lines[i / patch_size][i % patch_size])).bits);
    }
    return patch;
  }
}

/// A weight to write, and the bit that says that it has a group with too many.
struct Output {
  TwoFourAddresses packed;
  int overfull_bit;
};

/// A thread has a byte of metadata for each line. They meet in shared memory, from where they leave as vectors.
struct TileMetadata {
  static constexpr int block_cols = 4 * metadata::block_groups, blocks = PatchGrid::tile_size / block_cols;
  alignas(16) std::uint8_t bytes[blocks][metadata::block_bytes];
};

/// The whole block calls this. Patches outside the weight give the padding's nibbles and zeros.
template <int Bytes>
__device__ __forceinline__ void pack_tile(const Patch<Bytes>& patch, PatchBits kept, Corner at, const Output& output,
                                          std::int32_t* overfull, TileMetadata& staged) {
  constexpr int tile_size = PatchGrid::tile_size, block_cols = TileMetadata::block_cols;
  const TwoFourAddresses& packed = output.packed;
  if (packed.data != nullptr) {
    const int first_group = at.col % block_cols / 4, first_row = at.row % tile_size;
    std::uint8_t* nibbles = staged.bytes[at.col % tile_size / block_cols] +
                            4 * metadata::word_of(false, first_row, first_group) +
                            metadata::shift_of(false, first_row, first_group) / 8;
    const std::int64_t offset = std::int64_t{at.col} / 2 * Bytes;
    const int rows = offset < packed.row_bytes ? static_cast<int>(packed.rows - at.row) : 0;
    std::byte* values = packed.values(at.batch, at.row) + offset;
#pragma unroll
    for (int r = 0; r < patch_size; ++r, values += packed.row_bytes) {
      KeptLine<Bytes> line;
      std::uint32_t pair = 0;
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const std::uint32_t nibble = nibble_of<4>(kept >> (8 * r + 4 * group) & 0xF);
        select_kept<Bytes, 4>(patch.lines[r].words + group * Bytes, nibble, line.words + group * Bytes / 2);
        pair |= nibble << 4 * group;
      }
      nibbles[4 * metadata::word_of(false, r, 0)] = pair;
      if (r < rows) *reinterpret_cast<KeptLine<Bytes>*>(values) = line;
    }
  }
  if (__syncthreads_or(has_overfull_group(kept)) != 0 && threadIdx.x == 0) atomicOr(overfull, output.overfull_bit);

  constexpr int vectors = metadata::block_bytes / sizeof(uint4);
  const unsigned block = threadIdx.x / vectors, col_block = at.col / tile_size * TileMetadata::blocks + block;
  if (packed.data == nullptr || block >= TileMetadata::blocks || col_block >= packed.col_blocks) return;
  std::uint32_t* words = packed.block(at.batch, at.row, col_block * metadata::block_groups);
  reinterpret_cast<uint4*>(words)[threadIdx.x % vectors] =
      reinterpret_cast<const uint4*>(staged.bytes[block])[threadIdx.x % vectors];
}

template <class From, class T>
__global__ void __launch_bounds__(PatchGrid::threads, 2)
    pack_masked(const PatchGrid grid, const View weight, const View mask, const Output by_rows, const Output by_cols,
                std::int32_t* overfull) {
  __shared__ TileMetadata staged[2];
  const Corner at = grid.corner();
  const auto mask_bytes = Patch<1>::load(mask, at);
  auto patch = load_rounded<From, T>(weight, at);
  const PatchBits kept = keep_masked(patch, mask_bytes);
  pack_tile(patch, kept, at, by_rows, overfull, staged[0]);
  pack_tile(patch.transposed(), transposed(kept), at.transposed(), by_cols, overfull, staged[1]);
}

template <class T>
__global__ void __launch_bounds__(PatchGrid::threads, 2)
    pack_transpose(const PatchGrid grid, const TwoFourAddresses source, const Output by_cols, std::int32_t* overfull) {
  __shared__ TileMetadata staged;
  const Corner at = grid.corner();
  const auto patch = load_expanded<T, 4>(source, at).transposed();
  pack_tile(patch, nonzeros_of(patch), at.transposed(), by_cols, overfull, staged);
}

/// Only a second launch knows what every tile has found. It has a block for each output.
__global__ void spoil_if_overfull(const TwoFour by_rows, const TwoFour by_cols, const std::int32_t* overfull) {
  const TwoFour packed = blockIdx.x == 0 ? by_rows : by_cols;
  if ((*overfull & (blockIdx.x == 0 ? SPMUL_OVERFULL_ROW : SPMUL_OVERFULL_COLUMN)) == 0 || packed.data == nullptr)
    return;
  for (std::int64_t batch = 0; batch < packed.batches; ++batch) {
    for (std::int64_t row = threadIdx.x; row < packed.rows; row += blockDim.x) spoil_row(packed, batch, row);
  }
}

template <int Bytes>
__global__ void __launch_bounds__(PatchGrid::threads)
    mask_patches(const PatchGrid grid, const View weight, const View mask, const View masked) {
  const Corner at = grid.corner();
  const auto mask_bytes = Patch<1>::load(mask, at);
  auto patch = Patch<Bytes>::load(weight, at);
  keep_masked(patch, mask_bytes);
  patch.store(masked, at);
}

bool is_column_major(const View& matrix) { return !matrix.has_contiguous_rows() && matrix.has_contiguous_cols(); }

/// Kernels that do not round only move bits, so fp16 takes those of bf16.
auto masked_kernel(Type from, Type to) {
  if (from != Type::fp32) return pack_masked<Bf16, Bf16>;
  if (to == Type::fp32) return pack_masked<float, float>;
  return to == Type::bf16 ? pack_masked<float, Bf16> : pack_masked<float, Fp16>;
}

}  // namespace

void launch_pack_both_ways(Queue queue, const TwoWayPacking& call) {
  const Output first{TwoFourAddresses(call.packed), SPMUL_OVERFULL_ROW},
      second{TwoFourAddresses(call.transposed), SPMUL_OVERFULL_COLUMN};
  if (!call.mask.is_present()) {
    const auto kernel = call.source.type == Type::fp32 ? pack_transpose<float> : pack_transpose<Bf16>;
    PatchGrid::of(call.packed).launch(queue, kernel, TwoFourAddresses(call.source), second, call.overfull);
  } else if (const auto kernel = masked_kernel(call.weight.type, call.packed.type); is_column_major(call.weight)) {
    PatchGrid::of(call.transposed)
        .launch(queue, kernel, call.weight.transposed(), call.mask.transposed(), second, first, call.overfull);
  } else {
    PatchGrid::of(call.packed).launch(queue, kernel, call.weight, call.mask, first, second, call.overfull);
  }
  if (call.packed.data == nullptr && call.transposed.data == nullptr) return;
  launch_kernel(queue, spoil_if_overfull, 2, 1024, call.packed, call.transposed, call.overfull);
}

void launch_apply_mask(Queue queue, const View& weight, const View& mask, const View& masked) {
  if (is_column_major(weight))
    return launch_apply_mask(queue, weight.transposed(), mask.transposed(), masked.transposed());
  PatchGrid::of(weight).launch(queue, weight.type == Type::fp32 ? mask_patches<4> : mask_patches<2>, weight, mask,
                               masked);
}

}  // namespace spmul::cuda
