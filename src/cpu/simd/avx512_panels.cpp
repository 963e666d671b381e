#include "cpu/simd/prelude.hpp"

#if SPMUL_X86
#define SPMUL_TARGET avx512
SPMUL_BEGIN_AVX512

#include "cpu/simd/avx512.hpp"
// The rest is written in those vectors.
#include "cpu/simd/panels.hpp"

namespace spmul::cpu::avx512 {

constinit const PanelKernels bf16_panels = panels::kernels_for<panels::ValueReader<Bf16Dot>>();
constinit const PanelKernels int8_panels = panels::kernels_for<panels::ValueReader<Int8Dot>>();
constinit const PanelKernels four_bit_panels = panels::kernels_for<panels::LevelReader<4>>();
constinit const PanelKernels eight_bit_panels = panels::kernels_for<panels::LevelReader<8>>();

}  // namespace spmul::cpu::avx512

SPMUL_END_TARGET
#endif
