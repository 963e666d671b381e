// The CPU's 2:4 operations, on all threads. reference/structured/backend.hpp gives their meaning.
#pragma once

#include "core/structured/backend.hpp"
#include "cpu/structured/kernels.hpp"

namespace spmul::cpu {

const StructuredBackend& structured_backend();

void prune(const View& weight, const View& pruned, Pattern pattern, PruneMethod method);
std::int64_t first_bad_group(const View& weight, Pattern pattern);
void quantize_rows(const RowQuantization& call);
void pack_both_ways(const TwoWayPacking& call);
void apply_mask(const View& weight, const View& mask, const View& masked);

void compress(const View& weight, const TwoFour& packed);
void to_dense(const TwoFour& packed, const View& weight);

void compress(const View& weight, const Quantized& packed);
void to_dense(const Quantized& packed, const View& weight);
/// `levels` is int8 and 2:4, and `scales` has a column for each scale of a row.
void from_levels(const View& levels, const View& scales, const Quantized& packed);
void to_levels(const Quantized& packed, const View& levels, const View& scales);
bool fit_four_bits(const View& levels);

/// The kernel that multiplies a type without widening it, if instruction_set() and this processor have one.
const TileKernel* dot_kernel(Type type);

/// Kernels that read a format directly. All others read through a Window.
struct OwnKernels {
  std::optional<TileKernel> in_floats, in_dots, in_amx;  ///< For few tokens.
  const PanelKernels* panels = nullptr;
};
OwnKernels own_kernels(const TwoFour& weight);
OwnKernels own_kernels(const Quantized& weight);

/// The fastest kernel of instruction_set() that this processor runs.
TileKernel choose_kernel(const Product& product);

void multiply(const Product& product, const TileKernel& kernel);
void multiply_groups(const Product& product);
std::string explain(const Product& product);

}  // namespace spmul::cpu
