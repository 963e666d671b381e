// A warp's accumulators, and their way to the output.
//
// The tensor cores idle meanwhile, so every instruction counts. The cheap steps are passes over all the accumulators,
// each behind one branch. Unrolling the activations too would overflow the instruction cache, so they share a loop.
#pragma once

#include "cuda/structured/epilogue/elementwise.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// Both sparse instructions leave fragments of 16 features by 8 tokens, in which register i of a lane has feature
/// lane / 4 + i / 2 * 8 and token lane % 4 * 2 + i % 2. `Registers` has get<Index>() and set<Index>(bits) for `rows`
/// rows of fragments, each `tokens` long and `row_step` features from the last.
///
/// Features and tokens count from the warp's first.
template <class Registers>
class WarpSums {
  static constexpr int row_registers = Registers::tokens / 2, registers = Registers::rows * row_registers;

 public:
  /// A chunk is a few fragments of a row.
  static constexpr int chunk_tokens = std::min(Registers::tokens, most_chunk_tokens),
                       chunk_registers = chunk_tokens / 2;
  /// A chunk's 16-bit elements, in the order of its registers.
  using Pairs = std::uint32_t[chunk_registers / 2];

  __device__ __forceinline__ explicit WarpSums(Registers& held) : held_(held) {}

  /// Calls `visit` with each fragment's four registers.
  template <class Visit>
  __device__ __forceinline__ void for_each_fragment(Visit visit) const {
    unrolled<registers / 4>([&](auto fragment) {
      constexpr int i = 4 * fragment;
      visit(uint4{bits<i>(), bits<i + 1>(), bits<i + 2>(), bits<i + 3>()});
    });
  }

  /// Adds to each fragment the four numbers that load(fragment) gives.
  template <class Number, class Load>
  __device__ __forceinline__ void add(Load load) const {
    unrolled<registers / 4>([&](auto fragment) {
      const uint4 addends = load(fragment);
      unrolled<4>([&](auto i) {
        constexpr int index = 4 * decltype(fragment)::value + i;
        set<index>(get<index, Number>() + bit_cast<Number>((&addends.x)[i]));
      });
    });
  }

  /// Runs the epilogue for a plain output, and calls store(pairs, feature, token) with each chunk's results.
  template <class Store>
  __device__ __forceinline__ void finish_plainly(const Job& job, OperandView operands, Store store) const {
    if (job.sums_are_integers) unrolled<registers>([&](auto i) { set<i>(static_cast<float>(get<i, std::int32_t>())); });
    if (job.has_epilogue) {
      job.has_token_operands ? scale_and_add_bias<true>(operands) : scale_and_add_bias<false>(operands);
      const Activation& activation = job.epilogue.activation;
      if (activation.kind > Activation::relu || activation.scale != 1) return activate_and_store(job, store);
      if (activation.kind == Activation::relu) apply_relu(activation);
    }
    job.out.type == Type::bf16 ? store_all<true>(store) : store_all<false>(store);
  }

  /// Runs the epilogue for any output, and stores the results. `first` is the warp's first element.
  __device__ __forceinline__ void finish_generally(const Job& job, OperandView operands, Origin first) const {
    const int lane = threadIdx.x % 32;
    for_each_chunk([&](Chunk& sums, int feature, int token) {
      feature += lane / 4;
      token += lane % 4 * 2;
      const Origin own{first.batch, first.feature + feature, first.token + token};
      ElementEpilogue<ChunkPlaces>(job, operands.from(feature, token), own).finish(sums);
    });
  }

 private:
  static_assert(Registers::tokens % chunk_tokens == 0);
  using Chunk = std::uint32_t[chunk_registers];

  struct ChunkPlaces {
    static constexpr int count = chunk_registers;
    __device__ static constexpr int feature(unsigned i) { return i / 2 % 2 * 8; }
    __device__ static constexpr int token(unsigned i) { return i / 4 * 8 + i % 2; }
  };

  __device__ static constexpr int feature_of(unsigned index) { return index / row_registers * Registers::row_step; }
  __device__ static constexpr int token_of(unsigned index) { return index % row_registers * 2; }

  template <int Index>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t bits() const {
    return held_.template get<Index>();
  }
  template <int Index, class Number = float>
  [[nodiscard]] __device__ __forceinline__ Number get() const {
    return bit_cast<Number>(bits<Index>());
  }
  template <int Index, class Number>
  __device__ __forceinline__ void set(Number value) const {
    held_.template set<Index>(bit_cast<std::uint32_t>(value));
  }

  /// Registers have no run-time index, so this branches to the moves of the chunk that starts at `first`.
  template <int Begin, int End>
  __device__ __forceinline__ void read_chunk(int first, Chunk& sums) const {
    if constexpr (Begin + 1 == End) {
      unrolled<chunk_registers>([&](auto i) { sums[i] = bits<Begin * chunk_registers + i>(); });
    } else if (constexpr int middle = (Begin + End) / 2; first < middle * chunk_registers) {
      read_chunk<Begin, middle>(first, sums);
    } else {
      read_chunk<middle, End>(first, sums);
    }
  }

  /// Calls visit(sums, feature, token) from a loop that is not unrolled, so its code exists once.
  template <class Visit>
  __device__ __forceinline__ void for_each_chunk(Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < registers; first += chunk_registers) {
      Chunk sums;
      read_chunk<0, registers / chunk_registers>(first, sums);
      visit(sums, feature_of(first), token_of(first));
    }
  }

  template <bool HasTokenOperands>
  __device__ __forceinline__ void scale_and_add_bias(OperandView operands) const {
    const unsigned lane = threadIdx.x % 32;
    unrolled<Registers::rows>([&](auto row) {
      const float2* by_feature = operands.by_feature + row * Registers::row_step + lane / 4;
      const float2 features[] = {by_feature[0], by_feature[8]};
      unrolled<row_registers>([&](auto i) {
        constexpr int index = decltype(row)::value * row_registers + i;
        if constexpr (HasTokenOperands) {
          set<index>(OperandView::apply(get<index>(), features[i / 2 % 2],
                                        operands.by_token[i / 4 * 8 + lane % 4 * 2 + i % 2]));
        } else {
          set<index>(OperandView::apply(get<index>(), features[i / 2 % 2]));
        }
      });
    });
  }

  __device__ __forceinline__ void apply_relu(const Activation& activation) const {
    unrolled<registers>([&](auto i) {
      float value[] = {get<i>()};
      activate_as<Activation::relu>(activation, value);
      set<i>(value[0]);
    });
  }

  template <bool ToBf16, class Store>
  __device__ __forceinline__ void store_all(Store store) const {
    unrolled<registers / chunk_registers>([&](auto index) {
      constexpr int first = index * chunk_registers;
      Pairs pairs;
      unrolled<chunk_registers / 2>(
          [&](auto i) { pairs[i] = ptx::round_pair(get<first + 2 * i>(), get<first + 2 * i + 1>(), ToBf16); });
      store(pairs, feature_of(first), token_of(first));
    });
  }

  template <class Store>
  __device__ __forceinline__ void activate_and_store(const Job& job, Store store) const {
    for_each_chunk([&](const Chunk& sums, int feature, int token) {
      float values[chunk_registers];
      memcpy(values, sums, sizeof(values));
      activate_fast(job.epilogue.activation, values);
      Pairs pairs;
#pragma unroll
      for (int i = 0; i < chunk_registers / 2; ++i)
        pairs[i] = ptx::round_pair(values[2 * i], values[2 * i + 1], job.out.type == Type::bf16);
      store(pairs, feature, token);
    });
  }

  Registers& held_;
};

}  // namespace spmul::cuda
