// Hopper's sparse warpgroup multiply. For every type, one instruction takes 32 bytes of each of A's 64 rows and 64
// bytes of each of B's N columns.
//
// Its N/2 accumulators must be spelled out in the instruction, and inline assembly has no variadic operands. So they
// are PTX registers that a kernel declares by name and C++ reaches by index, and the list is built at compile time.
// One wrapper then serves every N and type, and the compiler never moves an accumulator while a multiply is in flight.
#pragma once

#include <array>
#include <utility>

#include "cuda/ptx/memory.cuh"
#include "spmul/base.hpp"

namespace spmul::ptx {

/// Call once, as a kernel's first statement.
template <int Count>
__device__ __forceinline__ void declare_accumulators() {
  asm volatile(".reg .b32 sum<%0>;" ::"n"(Count));
}

template <int Index>
__device__ __forceinline__ std::uint32_t accumulator() {
  std::uint32_t bits;
  asm volatile("mov.b32 %0, sum%1;" : "=r"(bits) : "n"(Index));
  return bits;
}

template <int Index>
__device__ __forceinline__ void set_accumulator(std::uint32_t bits) {
  asm volatile("mov.b32 sum%0, %1;" ::"n"(Index), "r"(bits));
}

template <int First, int... I>
__device__ __forceinline__ void read_accumulators(std::uint32_t* bits, std::integer_sequence<int, I...>) {
  ((bits[I] = accumulator<First + I>()), ...);
}

template <int First, int... I>
__device__ __forceinline__ void write_accumulators(const std::uint32_t* bits, std::integer_sequence<int, I...>) {
  (set_accumulator<First + I>(bits[I]), ...);
}

template <int... I>
__device__ __forceinline__ void clear_accumulators(std::integer_sequence<int, I...>) {
  (set_accumulator<I>(0), ...);
}

template <int To, int From>
__device__ __forceinline__ void add_accumulator() {
  asm volatile("add.f32 sum%0, sum%0, sum%1;" ::"n"(To), "n"(From));
}

template <int To, int From, int... I>
__device__ __forceinline__ void add_accumulators(std::integer_sequence<int, I...>) {
  (add_accumulator<To + I, From + I>(), ...);
}

/// A matrix in shared memory, in rows of 128 bytes with TMA's swizzle of that width.
/// `slab_bytes` is the step between slabs of 64 columns, for a B whose columns are the contiguous axis.
__device__ __forceinline__ std::uint64_t matrix_descriptor(SharedAddress start, std::uint32_t slab_bytes = 16) {
  // The fields count 16-byte units in 14 bits. Swizzle mode 1 is 128 bytes.
  constexpr std::uint64_t swizzle = 1, eight_rows = 1024;
  return swizzle << 62 | (eight_rows >> 4) << 32 | (slab_bytes >> 4) << 16 | (start & 0x3FFFF) >> 4;
}

__device__ __forceinline__ std::uint64_t advanced(std::uint64_t descriptor, std::uint32_t bytes) {
  return (descriptor & 0xFFFFFFFF00000000) | (static_cast<std::uint32_t>(descriptor) + (bytes >> 4));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

namespace detail {

/// Text for the "C" constraint, which wants an array of exactly its length.
struct Text {
  std::array<char, 1024> letters{};
  std::size_t length = 0;

  constexpr Text& operator+=(const char* more) {
    while (*more != '\0') letters[length++] = *more++;
    return *this;
  }
  constexpr Text& operator+=(int number) {
    if (number >= 10) *this += number / 10;
    letters[length++] = static_cast<char>('0' + number % 10);
    return *this;
  }
};

constexpr const char* depth_and_types(Type type) {
  switch (type) {
    case Type::fp16: return "k32.f32.f16.f16";
    case Type::bf16: return "k32.f32.bf16.bf16";
    case Type::fp32: return "k16.f32.tf32.tf32";
    case Type::int8: return "k64.s32.s8.s8";
    case Type::fp8_e4m3: return "k64.f32.e4m3.e4m3";
    default: return "k64.f32.e5m2.e5m2";
  }
}

/// The instruction's shape, types and accumulators.
template <Type Element, int N, int First>
struct Head {
  static constexpr Text make() {
    Text text;
    (((text += "m64n") += N) += depth_and_types(Element)) += " {";
    for (int i = 0; i < N / 2; ++i) (text += i == 0 ? "sum" : ",sum") += First + i;
    return text += "}";
  }
};

/// The signs of A and B, which integers lack, and their transposes, which only 16-bit types have.
template <Type Element, bool TransposeB>
struct Tail {
  static constexpr Text make() {
    Text text;
    if (Element != Type::int8) text += ", 1, 1";
    if (size_of(Element) == 2) text += TransposeB ? ", 0, 1" : ", 0, 0";
    return text += ";";
  }
};

template <class Part, class = std::make_index_sequence<Part::make().length + 1>>
struct Spelled;

template <class Part, std::size_t... I>
struct Spelled<Part, std::index_sequence<I...>> {
  static constexpr Text built = Part::make();
  static constexpr char text[] = {built.letters[I]...};
};

}  // namespace detail

/// Accumulators First.. become A B, plus themselves if `accumulate`. fp32 means TF32.
template <Type Element, bool TransposeB, int N, int First, int Selector>
__device__ __forceinline__ void sparse_wgmma(std::uint64_t a, std::uint64_t b, std::uint32_t metadata,
                                             bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; wgmma.mma_async.sp.sync.aligned.%4, %0, %1, %2, %5, p%6 }" ::"l"(a),
      "l"(b), "r"(metadata), "r"(static_cast<int>(accumulate)),
      "C"(detail::Spelled<detail::Head<Element, N, First>>::text), "n"(Selector),
      "C"(detail::Spelled<detail::Tail<Element, TransposeB>>::text));
}

/// The same for a 16-bit A in registers, laid out as for mma.sp. They may not change until the instruction retires.
template <Type Element, int N, int First, int Selector>
__device__ __forceinline__ void sparse_wgmma(const std::uint32_t (&a)[4], std::uint64_t b, std::uint32_t metadata,
                                             bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %6, 0; wgmma.mma_async.sp.sync.aligned.%7, {%0, %1, %2, %3}, %4, %5, %8, p, 1, "
      "1, 0; }" ::"r"(a[0]),
      "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(metadata), "r"(static_cast<int>(accumulate)),
      "C"(detail::Spelled<detail::Head<Element, N, First>>::text), "n"(Selector));
}

}  // namespace spmul::ptx
