// The sparse warp multiply of Ampere and later. For every type, one instruction takes 32 bytes of each of A's 16 rows
// and 64 bytes of each of B's 8 columns.
#pragma once

#include <cstdint>

#include "spmul/base.hpp"

namespace spmul::ptx {

namespace detail {

template <Type>
struct MmaForm;
template <>
struct MmaForm<Type::fp16> {
  static constexpr char text[] = "k32.row.col.f32.f16.f16.f32";
};
template <>
struct MmaForm<Type::bf16> {
  static constexpr char text[] = "k32.row.col.f32.bf16.bf16.f32";
};
template <>
struct MmaForm<Type::fp32> {
  static constexpr char text[] = "k16.row.col.f32.tf32.tf32.f32";
};
template <>
struct MmaForm<Type::int8> {
  static constexpr char text[] = "k64.row.col.s32.s8.s8.s32";
};

}  // namespace detail

/// d += A B. fp32 means TF32. d is laid out as in wgmma.cuh.
template <Type Element, int Selector>
__device__ __forceinline__ void sparse_mma(std::uint32_t (&d)[4], const std::uint32_t (&a)[4],
                                           const std::uint32_t (&b)[4], std::uint32_t metadata) {
  asm volatile(
      "mma.sp::ordered_metadata.sync.aligned.m16n8%14 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11},"
      " {%0, %1, %2, %3}, %12, %13;"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(metadata),
        "n"(Selector), "C"(detail::MmaForm<Element>::text));
}

/// The tensor cores would drop the low 13 bits instead.
__device__ __forceinline__ std::uint32_t round_to_tf32(std::uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(bits));
  return bits;
}

}  // namespace spmul::ptx
