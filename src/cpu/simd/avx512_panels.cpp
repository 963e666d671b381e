#include "cpu/simd/prelude.hpp"

#if SPMUL_X86
#define SPMUL_TARGET avx512
SPMUL_BEGIN_AVX512

#include "cpu/simd/avx512.hpp"
// The rest is written in those vectors.
#include "cpu/simd/amx_tables.hpp"
#include "cpu/simd/panels.hpp"

namespace spmul::cpu::avx512 {

constinit const PanelKernels bf16_panels = panels::kernels_for<panels::ValueReader<Bf16Dot>>();
constinit const PanelKernels int8_panels = panels::kernels_for<panels::ValueReader<Int8Dot>>();
constinit const PanelKernels four_bit_panels = panels::kernels_for<panels::LevelReader<4>>();
constinit const PanelKernels eight_bit_panels = panels::kernels_for<panels::LevelReader<8>>();

static void multiply_from_tables(const Product& product, const Tile& tile) {
  if (!amx_tables::multiply_if_finite(product, tile)) four_bit_panels.in_dots.run(product, tile);
}
constinit const TileKernel amx_table_kernel{"tables expanded for AMX", multiply_from_tables, amx_tables::most_tokens,
                                            amx_tables::most_tokens};

}  // namespace spmul::cpu::avx512

SPMUL_END_TARGET
#endif
