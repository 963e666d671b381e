// The headers of this folder are compiled once for each instruction set, inside its target region and in the namespace
// SPMUL_TARGET. All that they need from outside is included here, before the region opens.
//
// The instruction set's own file comes first, and defines:
//   lanes, registers; Floats, Ints, Words     vectors of 32-bit lanes
//   multiply_add                              a * b + c
//   load_extended, store_narrowed, load_bf16  between lanes and 8- or 16-bit elements in memory
//   load_fp16, store_fp16                     where has_fp16_instructions
//   interleave_low, interleave_high           the words of two vectors' low or high 8 bytes, in every 16
//   interleave_low_pairs, ..._high_pairs      the same, two words at a time
//   even_quads, odd_quads                     every other 16 bytes of two vectors
//   gather_words(source, indices)             lane i gets source[indices[i]]
//   shuffle_floats                            within every 16 bytes, by each lane's low two bits
//   repeat_quad                               four floats from memory, in every 16 bytes
//   signed_nibbles(bits, shift)               each lane's four bits from `shift`, as a float from -8 to 7
// The last four serve the narrow kernels alone.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/structured/window.hpp"

#if SPMUL_X86
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns about the vectors that its own intrinsics leave undefined.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif
