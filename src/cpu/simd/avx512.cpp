#include "cpu/simd/prelude.hpp"

#if SPMUL_X86
#define SPMUL_TARGET avx512
SPMUL_BEGIN_AVX512

#include "cpu/simd/avx512.hpp"
// The rest is written in those vectors.
#include "cpu/simd/dots.hpp"
#include "cpu/simd/groups.hpp"
#include "cpu/simd/narrow.hpp"
#include "cpu/simd/narrow_levels.hpp"
#include "cpu/simd/narrow_tables.hpp"
#include "cpu/simd/quantized.hpp"
#include "cpu/simd/wide.hpp"

namespace spmul::cpu::avx512 {

/// The method that keeps elements as they are stored. A byte shuffle picks a lane's worth of x.
template <class Dot>
struct DotMethod : Dot {
  using typename Dot::Sum;

  static Words load(const void* elements) { return words(_mm512_loadu_si512(elements)); }

  /// Odd lanes pick from the second 8 bytes of their 16.
  static Words pick(Words bits) { return Dot::pick_from_8_bytes(bits) | lane_numbers() % 2 * 0x08080808; }

  static Sum accumulate(Sum sum, Words x, Words picks, Words values) {
    return Dot::dot(sum, shuffle_bytes(x, picks), values);
  }
};

constinit const Kernels kernels{narrow_kernel, narrow_levels_kernel, wide_kernel, group_kernels, level_kernels};
constinit const TileKernel bf16_dot_kernel = narrow_kernel_of<Bf16, DotMethod<Bf16Dot>>("narrow in bf16 dot products");
constinit const TileKernel table_kernel{"narrow from tables, in bf16 dot products", narrow_tables::multiply,
                                        narrow_tables::most_tokens};
constinit const TileKernel int8_dot_kernel =
    narrow_kernel_of<std::int8_t, DotMethod<Int8Dot>>("narrow in int8 dot products");

}  // namespace spmul::cpu::avx512

SPMUL_END_TARGET
#endif
