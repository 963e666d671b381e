// A warp's accumulators, and their way to the output.
//
// Every instruction counts here. The cheap steps are passes over all the accumulators, each behind one branch.
// Unrolling the rest too would overflow the instruction cache, so it is a loop over chunks.
#pragma once

#include "cuda/structured/epilogue/elementwise.cuh"
#include "cuda/structured/unroll.cuh"

namespace spmul::cuda {

/// `Registers` has read<First>(bits) and write<First>(bits), for an array's worth of its `rows` rows of fragments, each
/// `tokens` long and `row_step` features from the last. Features and tokens count from the warp's first.
template <class Registers>
class WarpSums {
  static constexpr int row_registers = Registers::tokens / 2, registers = Registers::rows * row_registers;

 public:
  static constexpr int chunk_tokens = std::min(Registers::tokens, most_chunk_tokens);
  using Values = Chunk<chunk_tokens>;

  __device__ __forceinline__ explicit WarpSums(Registers& held) : held_(held) {}

  /// Calls `visit` with each fragment's four registers.
  template <class Visit>
  __device__ __forceinline__ void for_each_fragment(Visit visit) const {
    unrolled<chunks>([&](auto index) {
      typename Values::Elements bits;
      held_.template read<index * Values::count>(bits);
#pragma unroll
      for (int i = 0; i < Values::count; i += 4) visit(uint4{bits[i], bits[i + 1], bits[i + 2], bits[i + 3]});
    });
  }

  /// Adds to each fragment the four numbers that load(fragment) gives.
  template <class Number, class Load>
  __device__ __forceinline__ void add(Load load) const {
    update([&](Values& chunk, int first) {
#pragma unroll
      for (int i = 0; i < Values::count; i += 4) {
        const uint4 addends = load((first + i) / 4);
#pragma unroll
        for (int j = 0; j < 4; ++j)
          chunk.values[i + j] =
              bit_cast<float>(bit_cast<Number>(chunk.values[i + j]) + bit_cast<Number>((&addends.x)[j]));
      }
    });
  }

  /// The epilogue's first step, and the only one that reads the tile's operands.
  __device__ __forceinline__ void scale_and_add_bias(const Job& job, OperandView operands) const {
    if (job.finishes_by_element || job.out.type == Type::int32) return;
    if (job.sums_are_integers) {
      update([](Values& chunk, int) {
#pragma unroll
        for (float& value : chunk.values) value = static_cast<float>(__float_as_int(value));
      });
    }
    if (job.has_epilogue) job.has_token_operands ? apply_operands<true>(operands) : apply_operands<false>(operands);
  }

  /// Runs the rest of the epilogue. `first` is the warp's corner. A `Writer` has these, for a chunk at (feature,
  /// token):
  ///
  ///   add_addend(chunk, feature, token)
  ///   store(chunk, feature, token)
  ///   store_plainly(pairs, feature, token), for every chunk of a 16-bit tile if is_plain()
  ///
  /// Without `HasRoom`, the accumulators leave too few registers to finish by element or to activate exactly.
  template <bool HasRoom, class Writer>
  __device__ __forceinline__ void finish(const Job& job, Origin first, Writer& writer) const {
    const Activation& activation = job.epilogue.activation;
    if (job.only_converts && writer.is_plain()) {
      if (activation.kind == Activation::relu)
        update([&](Values& chunk, int) { activate_as<Activation::relu>(activation, chunk.values); });
      return job.out.type == Type::bf16 ? store_all<Type::bf16>(writer) : store_all<Type::fp16>(writer);
    }
    const bool is_gated = Registers::rows == 2 && job.up_rows != 0;
#pragma unroll 1
    for (int index = 0; index < (is_gated ? row_registers : registers); index += Values::count) {
      const int feature = feature_of(index), token = token_of(index);
      if (token >= first.token_end - first.token) continue;
      Values chunk = chunk_at<0, chunks>(index);
      const auto visit_up = [&](auto visit) { visit_chunk<chunks / 2, chunks>(row_registers + index, visit); };
      if (HasRoom && job.finishes_by_element) {
        Values up{};
        if (is_gated) up = chunk_at<chunks / 2, chunks>(row_registers + index);
        ElementAccess<chunk_tokens>(job, first.moved(feature, token)).apply_epilogue(chunk, up);
      } else if (job.has_epilogue) {
        // An addend's code is long. This way it exists once, whichever side of the activation it runs on.
#pragma unroll 1
        for (int side = 0; side < (job.adds == Job::Adds::after_activation ? 2 : 1); ++side) {
          if (side == 1 || job.adds == Job::Adds::before_activation) writer.add_addend(chunk, feature, token);
          if (side == 1) break;
          if (HasRoom && job.activates_exactly) {
            chunk.transform_rolled([&](int, float value) { return activate(activation, value); });
          } else {
            activate_fast(activation, chunk.values);
          }
          if (is_gated) visit_up([&](const Values& up) { chunk.multiply(up); });
        }
      }
      writer.store(chunk, feature, token);
    }
  }

 private:
  static_assert(Registers::tokens % chunk_tokens == 0);
  static constexpr int chunks = registers / Values::count;

  __device__ static constexpr int feature_of(unsigned index) { return index / row_registers * Registers::row_step; }
  __device__ static constexpr int token_of(unsigned index) { return index % row_registers * 2; }

  template <int Index>
  [[nodiscard]] __device__ __forceinline__ Values read() const {
    typename Values::Elements bits;
    held_.template read<Index * Values::count>(bits);
    return Values::of(bits);
  }

  /// Calls change(chunk, its first register) for each chunk, in place.
  template <class Change>
  __device__ __forceinline__ void update(Change change) const {
    unrolled<chunks>([&](auto index) {
      Values chunk = read<index>();
      change(chunk, index * Values::count);
      typename Values::Elements bits;
      chunk.to_elements(Type::fp32, bits);
      held_.template write<index * Values::count>(bits);
    });
  }

  /// Calls visit(the chunk that starts at register `first`). Registers have no run-time index, so this branches to that
  /// chunk's own code.
  template <int Begin, int End, class Visit>
  __device__ __forceinline__ void visit_chunk(int first, Visit visit) const {
    if constexpr (Begin + 1 == End) {
      visit(read<Begin>());
    } else if (constexpr int middle = (Begin + End) / 2; first < middle * Values::count) {
      visit_chunk<Begin, middle>(first, visit);
    } else {
      visit_chunk<middle, End>(first, visit);
    }
  }

  template <int Begin, int End>
  [[nodiscard]] __device__ __forceinline__ Values chunk_at(int first) const {
    Values found;
    visit_chunk<Begin, End>(first, [&](const Values& chunk) { found = chunk; });
    return found;
  }

  template <bool HasTokenOperands>
  __device__ __forceinline__ void apply_operands(OperandView operands) const {
    operands = operands.from(Values::lane_feature(), Values::lane_token());
    float2 features[2];
    update([&](Values& chunk, int first) {
      if (token_of(first) == 0) {
        features[0] = operands.by_feature[feature_of(first)];
        features[1] = operands.by_feature[feature_of(first) + 8];
      }
#pragma unroll
      for (int i = 0; i < Values::count; ++i) {
        float& value = chunk.values[i];
        if constexpr (HasTokenOperands) {
          value = OperandView::apply(value, features[i / 2 % 2], operands.by_token[token_of(first) + Values::token(i)]);
        } else {
          value = OperandView::apply(value, features[i / 2 % 2]);
        }
      }
    });
  }

  template <Type Out, class Writer>
  __device__ __forceinline__ void store_all(Writer& writer) const {
    unrolled<chunks>([&](auto index) {
      typename Values::Pairs pairs;
      read<index>().to_pairs(Out, pairs);
      writer.store_plainly(pairs, feature_of(index * Values::count), token_of(index * Values::count));
    });
  }

  Registers& held_;
};

}  // namespace spmul::cuda
