// A thread's values in a chunk, which is a few fragments of 16 features by 8 tokens, side by side along the tokens.
#pragma once

#include "cuda/structured/epilogue/activation.cuh"
#include "cuda/structured/job.hpp"

namespace spmul::cuda {

/// Both sparse instructions leave register i of a lane with feature lane / 4 + i / 2 * 8 and token lane % 4 * 2 + i
/// % 2.
template <int Tokens>
struct Chunk {
  static constexpr int count = Tokens / 2;
  /// The elements of a 16-bit type, two in a word, or those of any type, one in each.
  using Pairs = std::uint32_t[count / 2];
  using Elements = std::uint32_t[count];

  float values[count];  ///< For an int32 result, these hold its bits.

  /// How far value i lies from the lane's first, and that from the chunk's corner.
  __device__ static constexpr int feature(unsigned i) { return i / 2 % 2 * 8; }
  __device__ static constexpr int token(unsigned i) { return i / 4 * 8 + i % 2; }
  __device__ __forceinline__ static int lane_feature() { return ptx::lane_here() / 4; }
  __device__ __forceinline__ static int lane_token() { return ptx::lane_here() % 4 * 2; }

  __device__ __forceinline__ static Chunk of(const Elements& bits) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < count; ++i) chunk.values[i] = __uint_as_float(bits[i]);
    return chunk;
  }

  __device__ __forceinline__ void multiply(const Chunk& other) {
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] *= other.values[i];
  }

  /// Adds term(i) to each value, or multiplies by it.
  template <class Term>
  __device__ __forceinline__ void add(Job::AddendUse use, Term term) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float own = term(i);
      values[i] = use.multiplies ? values[i] * own : values[i] + use.factor * own;
    }
  }

  __device__ __forceinline__ void add_pairs(const Pairs& pairs, Type type, Job::AddendUse use) {
    add(use, [&](int i) { return ptx::widen_half(pairs[i / 2] >> i % 2 * 16, type == Type::bf16); });
  }

  /// Adds the elements that load.operator()<Bytes>(elements) gives. All are asked for before the first is waited for.
  /// A type of one byte is int8.
  template <class Load>
  __device__ __forceinline__ void add_elements(Type type, Job::AddendUse use, Load load) {
    Elements elements;
    if (type == Type::fp32) {
      load.template operator()<4>(elements);
      add(use, [&](int i) { return __uint_as_float(elements[i]); });
    } else if (type == Type::int8) {
      load.template operator()<1>(elements);
      add(use, [&](int i) { return static_cast<float>(static_cast<std::int8_t>(elements[i])); });
    } else {
      load.template operator()<2>(elements);
      Pairs pairs;
#pragma unroll
      for (int i = 0; i < count; i += 2) pairs[i / 2] = __byte_perm(elements[i], elements[i + 1], 0x5410);
      add_pairs(pairs, type, use);
    }
  }

  __device__ __forceinline__ void to_pairs(Type type, Pairs& pairs) const {
#pragma unroll
    for (int i = 0; i < count / 2; ++i)
      pairs[i] = ptx::round_pair(values[2 * i], values[2 * i + 1], type == Type::bf16);
  }

  /// For a type of 8 or 32 bits.
  __device__ __forceinline__ void to_elements(Type type, Elements& elements) const {
    const auto convert = [&](auto function) {
#pragma unroll
      for (int i = 0; i < count; ++i) elements[i] = function(values[i]);
    };
    switch (type) {
      case Type::int8: return convert([](float value) { return ptx::round_to_int8(value); });
      case Type::fp8_e4m3: return convert([](float value) { return Fp8E4M3(value).bits; });
      case Type::fp8_e5m2: return convert([](float value) { return Fp8E5M2(value).bits; });
      default: return convert([](float value) { return __float_as_uint(value); });
    }
  }

  /// Replaces each value by function(i, value), in a loop for bodies too long to unroll. Rotating the values spares
  /// them an index, which would put them in local memory.
  template <class Function>
  __device__ __forceinline__ void transform_rolled(Function function) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) rotate(function(i, values[0]));
  }

  /// Returns the first value, and puts `last` at the end.
  __device__ __forceinline__ float rotate(float last) {
    const float first = values[0];
#pragma unroll
    for (int i = 1; i < count; ++i) values[i - 1] = values[i];
    values[count - 1] = last;
    return first;
  }
};

}  // namespace spmul::cuda
