// What each instruction set provides. The code behind these tables is in cpu/simd.
#pragma once

#include "core/structured/product.hpp"
#include "cpu/instruction_set.hpp"

namespace spmul::cpu {

struct GateSums;

/// The part of a product's output that one task computes, over all of k. It starts at a window's first row.
struct Tile {
  static constexpr int most_sums = 16384;  ///< 64 KiB of the stack.

  std::int64_t batch, first_token, first_feature;
  int tokens, features;
  /// A gated tile is run twice. The gate's rows leave their sums here, and the rows of `up` then finish both.
  GateSums* gate = nullptr;
};

struct GateSums {
  alignas(64) std::uint32_t sums[Tile::most_sums];
  int stride = 0;  ///< 0 until the gate's rows have been run.
  Tile tile{};
};

/// No kernel's order of summation depends on a tile's features, so those may follow the thread count.
struct TileKernel {
  const char* description = nullptr;
  void (*run)(const Product& product, const Tile& tile) = nullptr;
  int most_tokens = 0;
  int token_multiple = 1;  ///< A tile's tokens take the room and the time of the next multiple.
};

/// The kernels for many tokens that multiply a type without widening it.
struct PanelKernels {
  TileKernel in_dots, in_amx;
};

/// Loops over `count` whole groups that lie back to back. A nibble takes a byte here.
struct GroupKernels {
  void (*prune_strip)(void* dense, int count);
  /// Prunes square blocks, whose rows are `stride` elements apart. It may go on to a multiple of 16 blocks.
  void (*prune_tile)(void* dense, int stride, int count);
  /// Returns `count` if no group has too many nonzeros.
  int (*first_bad)(const void* dense, int count);
  void (*compress)(const void* dense, void* kept, std::uint8_t* nibbles, int count);
  void (*expand)(const void* kept, const std::uint8_t* nibbles, void* dense, int count);
};

/// Loops for a quantized weight of one type. Values lie back to back, and `count` is a multiple of 32.
struct LevelKernels {
  std::uint32_t (*largest_key)(const void* values, int count);
  void (*from_values)(const void* values, float scale, int bits, std::int8_t* levels, int count);
  void (*to_values)(const std::int8_t* levels, float scale, void* values, int count);
  /// The kept values of 32 rows and 64 columns of a superblock, in rows that are `stride` values apart.
  void (*unpack)(const std::uint32_t* superblock, Superblock layout, int first_row, int first_group, void* values,
                 std::ptrdiff_t stride);
};

/// The multiplies work in fp32 vectors, which serve every type.
struct Kernels {
  /// These two are null where the processor cannot shuffle by a vector of indices.
  TileKernel (*narrow)(Type type);
  TileKernel (*narrow_levels)(const Quantized& weight);
  TileKernel (*wide)(Type type);
  GroupKernels (*groups)(Type type, Pattern pattern);
  LevelKernels (*levels)(Type type);
};

namespace portable {
extern const Kernels kernels;
}

#if SPMUL_X86
namespace avx2 {
extern const Kernels kernels;
}

namespace avx512 {
extern const Kernels kernels;
extern const TileKernel bf16_dot_kernel;                                   ///< Needs AVX512-BF16.
extern const TileKernel table_kernel;                                      ///< The same.
extern const TileKernel amx_table_kernel;                                  ///< Needs AMX and AVX512-VBMI too.
extern const TileKernel int8_dot_kernel;                                   ///< Needs AVX512-VNNI.
extern const PanelKernels bf16_panels, four_bit_panels, eight_bit_panels;  ///< These need AVX512-BF16.
extern const PanelKernels int8_panels;                                     ///< Needs AVX512-VNNI.
}  // namespace avx512
#endif

inline const Kernels& kernels_of([[maybe_unused]] InstructionSet set) {
#if SPMUL_X86
  if (set >= InstructionSet::avx512) return avx512::kernels;
  if (set == InstructionSet::avx2) return avx2::kernels;
#endif
  return portable::kernels;
}

}  // namespace spmul::cpu
