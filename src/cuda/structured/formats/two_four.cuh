// Between the plain format and dense values in registers.
#pragma once

#include "cuda/structured/weights/patch.cuh"

namespace spmul::cuda {

/// A TwoFour with its sizes worked out on the host. Doing that for each row takes a kernel longer than moving the data.
struct TwoFourAddresses {
  std::byte* data;
  std::int64_t batch_bytes, row_bytes;
  unsigned rows, cols, row_blocks, col_blocks;

  explicit TwoFourAddresses(const TwoFour& packed)
      : data(packed.data),
        batch_bytes(packed.batch_bytes),
        row_bytes(packed.row_bytes()),
        rows(packed.rows),
        cols(packed.cols),
        row_blocks(packed.row_blocks()),
        col_blocks(packed.col_blocks()) {}

  [[nodiscard]] __device__ __forceinline__ std::byte* values(unsigned batch, unsigned row) const {
    return data + batch * batch_bytes + row * row_bytes;
  }

  /// The block of metadata that has a group of a row.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t* block(unsigned batch, unsigned row, unsigned group) const {
    const std::uint64_t index = std::uint64_t{group / metadata::block_groups} * row_blocks + row / metadata::block_rows;
    return reinterpret_cast<std::uint32_t*>(values(batch, rows)) + index * metadata::block_words;
  }

  [[nodiscard]] __device__ __forceinline__ std::uint32_t* word(bool is_eight_bit, unsigned batch, unsigned row,
                                                               unsigned group) const {
    return block(batch, row, group) +
           metadata::word_of(is_eight_bit, row % metadata::block_rows, group % metadata::block_groups);
  }
};

/// Picks the values of a group that a nibble names. Indexing would put the group in local memory, so narrow types use
/// __byte_perm, whose selector has a hexadecimal digit for each byte of the result.
template <int Bytes, int Size>
__device__ __forceinline__ void select_kept(const std::uint32_t* group, std::uint32_t nibble, std::uint32_t* kept) {
  const std::uint32_t first = nibble & 3, second = nibble >> 2;
  if constexpr (Size == 2) {
    kept[0] = first == 0 ? group[0] : group[1];
  } else if constexpr (Bytes == 4) {
    kept[0] = first == 0 ? group[0] : (first == 1 ? group[1] : group[2]);
    kept[1] = second == 1 ? group[1] : (second == 2 ? group[2] : group[3]);
  } else if constexpr (Bytes == 2) {
    kept[0] = __byte_perm(group[0], group[1], 0x22 * first + 0x2200 * second + 0x1010);
  } else {
    kept[0] = __byte_perm(group[0], 0, first + 0x10 * second);
  }
}

/// What a line of a patch compresses to.
template <int Bytes>
using KeptLine = Line<Bytes, patch_size / 2>;

/// expand_group for each group of a line. Narrow values are shifted into place, which spares a choice for each element.
template <class T, int Size>
__device__ __forceinline__ Line<sizeof(T)> expand_line(const KeptLine<sizeof(T)>& kept, std::uint32_t nibbles) {
  Line<sizeof(T)> line;
#pragma unroll
  for (int group = 0; group < patch_size / Size; ++group, nibbles >>= 4) {
    if constexpr (sizeof(T) == 4) {
      float values[Size / 2], dense[Size];
      memcpy(values, kept.words + group * Size / 2, sizeof(values));
      expand_group(values, nibbles & 0xF, dense);
      memcpy(line.words + group * Size, dense, sizeof(dense));
    } else {
      using Group = std::conditional_t<sizeof(T) == 2, std::uint64_t, std::uint32_t>;
      const std::uint32_t first_place = nibbles & 3, second_place = nibbles >> 2 & 3;
      BitsOf<T> first = kept[2 * group], second = kept[2 * group + 1];
      if (first_place == second_place) {
        first = magnitude_key(bit_cast<T>(first)) != 0 ? first : second;
        second = 0;
      }
      const Group dense = Group{first} << first_place * 8 * sizeof(T) | Group{second} << second_place * 8 * sizeof(T);
      memcpy(line.words + group * sizeof(T), &dense, sizeof(dense));
    }
  }
  return line;
}

/// What lies outside the weight reads as zero.
template <class T, int Size>
__device__ __forceinline__ Patch<sizeof(T)> load_expanded(const TwoFourAddresses& packed, Corner at) {
  using Kept = KeptLine<sizeof(T)>;
  constexpr bool is_eight_bit = sizeof(T) == 1;
  constexpr int words_a_row = metadata::word_of(is_eight_bit, 1, 0);  // Within a patch.
  const unsigned group = at.col / Size;
  const int rows = at.col < packed.cols ? static_cast<int>(packed.rows - at.row) : 0;
  const std::uint32_t* words = packed.word(is_eight_bit, at.batch, at.row, group);
  const std::byte* values = packed.values(at.batch, at.row) + at.col / patch_size * sizeof(Kept);
  Kept kept[patch_size]{};
  std::uint32_t nibbles[patch_size]{};
#pragma unroll
  for (int r = 0; r < patch_size; ++r, values += packed.row_bytes) {
    if (r >= rows) continue;
    kept[r] = *reinterpret_cast<const Kept*>(values);
    nibbles[r] = words[r * words_a_row];
  }
  const int shift = metadata::shift_of(is_eight_bit, at.row % 16, group % 8);
  Patch<sizeof(T)> patch;
#pragma unroll
  for (int r = 0; r < patch_size; ++r) patch.lines[r] = expand_line<T, Size>(kept[r], nibbles[r] >> shift);
  return patch;
}

}  // namespace spmul::cuda
