// How each format lies in a stage of a kernel's pipeline. This is all that tiles and the cost model know of formats.
//
// k is counted in slices of 128 bytes of a dense row: two sparse instructions, and one row of TMA's widest swizzle.
// In these units every element type has the same geometry, except that 8-bit types have twice the metadata.
#pragma once

#include "core/structured/formats/format.hpp"

namespace spmul::cuda {

inline constexpr int slice_bytes = 128;

constexpr std::int64_t slices_of(const PackedView& weight) {
  return ceil_div(weight.cols * size_of(weight.type), slice_bytes);
}

struct Staging {
  int format;       ///< Its index in AnyFormat.
  int value_bytes;  ///< The plain values in one slice of a row.
  int unit_slices;  ///< The fewest slices that can be loaded on their own.
  bool has_fp8, takes_column_major_x;

  bool operator==(const Staging&) const = default;
};

inline constexpr Staging two_four{AnyFormat(TwoFour{}).index(), slice_bytes / 2, 1, true, true};
inline constexpr Staging quantized{AnyFormat(Quantized{}).index(), 0, 2 * Superblock::cols / slice_bytes, false, false};

/// The type of the format that a tile is compiled for.
template <auto Tile>
using FormatOf = std::variant_alternative_t<Tile.staging.format, AnyFormat>;

struct StagedWeight {
  Staging staging;
  Type type;
  int slice_row_bits;  ///< What one slice of a row has besides plain values: metadata, and any levels and scales.
  bool is_gated = false;
  int up_offset = 0;  ///< How far into a block of metadata the rows of a gated weight's `up` start.

  [[nodiscard]] constexpr int encoded_bytes(int rows, int slices) const { return rows / 8 * slices * slice_row_bits; }

  /// Metadata and levels interleave their rows, and can be fetched only in aligned boxes of half a tile. So if `up`
  /// starts inside one, a stage holds a third box, and each lane picks its rows.
  [[nodiscard]] constexpr int encoded_rows(int features) const {
    return features + (up_offset % (features / 2) != 0 ? features / 2 : 0);
  }
  bool operator==(const StagedWeight&) const = default;
};

constexpr int metadata_blocks_per_slice(Type type) { return size_of(type) == 1 ? 2 : 1; }

constexpr StagedWeight staged(const TwoFour& weight) {
  return {two_four, weight.type, 4 * metadata::block_groups * metadata_blocks_per_slice(weight.type)};
}
constexpr StagedWeight staged(const Quantized& weight) {
  return {quantized, weight.type, 8 * weight.layout().bytes() / (Superblock::rows * quantized.unit_slices)};
}

}  // namespace spmul::cuda
