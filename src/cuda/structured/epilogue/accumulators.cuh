// A warp's accumulators, and their way to the output.
//
// With at most two warps for each scheduler, nothing hides a branch or the fetch of an instruction. So the cheap steps
// are straight passes over all the accumulators. An activation is too long for that, and runs in a short loop over runs
// of chunks. The rare epilogues are a loop over single chunks, which is much slower.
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

  // One of the next three runs the rest of the epilogue. A `Writer` has these, for a chunk at (feature, token):
  //
  //   add_addend(chunk, feature, token)
  //   store(chunk, feature, token)
  //
  // The first two need a plain output and addend. They call add_plainly and store_plainly instead, with the type that
  // visit_type(visit) gives them, which may be a constant.

  /// For a job that only stores.
  template <class Writer>
  __device__ __forceinline__ void store(Writer& writer) const {
    writer.visit_type([&](Type type) {
      unrolled<chunks>([&](auto i) {
        writer.store_plainly(read<i>(), type, feature_of(i * Values::count), token_of(i * Values::count));
      });
    });
  }

  /// For the usual epilogues. Each run moves to the registers of the first, so that they share its code. It is
  /// activated while the run before it is on its way to memory. A gated tile has its results in the first row, and `up`
  /// in the second.
  template <class Writer>
  __device__ __forceinline__ void finish_by_runs(const Job& job, Writer& writer) const {
    const int count = is_gated(job) ? runs / 2 : runs;
#pragma unroll 1
    for (int run = 0;;) {
      activate_first_run(job.epilogue.activation);
      if constexpr (Registers::rows == 2) {
        if (is_gated(job)) {
          visit_index<runs / 2, runs>(runs / 2 + run, [&](auto other) {
            update_first_run<other>([](Values& gate, const Values& up) { gate.multiply(up); });
          });
        }
      }
      const int index = run * run_chunks * Values::count, feature = feature_of(index), token = token_of(index);
      writer.visit_type([&](Type type) {
        job.adds == Job::Adds::nothing ? store_first_run<false>(type, feature, token, writer)
                                       : store_first_run<true>(type, feature, token, writer);
      });
      if (++run >= count) return;
      if constexpr (runs > 1) {
        visit_index<1, runs>(
            run, [&](auto other) { update_first_run<other>([](Values& chunk, const Values& next) { chunk = next; }); });
      }
    }
  }

  /// `first` is the warp's corner. Without `HasRoom`, the accumulators leave too few registers to finish by element or
  /// to activate exactly.
  template <bool HasRoom, class Writer>
  __device__ __forceinline__ void finish_by_chunks(const Job& job, Origin first, Writer& writer) const {
    const Activation& activation = job.epilogue.activation;
#pragma unroll 1
    for (int index = 0; index < (is_gated(job) ? row_chunks : chunks); ++index) {
      const int feature = feature_of(index * Values::count), token = token_of(index * Values::count);
      Values chunk = chunk_at<0, chunks>(index);
      if (HasRoom && job.finishes_by_element) {
        Values up{};
        if (is_gated(job)) up = chunk_at<chunks / 2, chunks>(row_chunks + index);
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
          if (is_gated(job))
            visit_index<chunks / 2, chunks>(row_chunks + index, [&](auto up) { chunk.multiply(read<up>()); });
        }
      }
      writer.store(chunk, feature, token);
    }
  }

 private:
  static_assert(Registers::tokens % chunk_tokens == 0);
  static constexpr int chunks = registers / Values::count, row_chunks = chunks / Registers::rows;
  static constexpr int run_chunks = row_chunks > 5 ? row_chunks / 2 : row_chunks, runs = chunks / run_chunks;
  static_assert(row_chunks % run_chunks == 0);

  __device__ __forceinline__ static bool is_gated(const Job& job) { return Registers::rows == 2 && job.up_rows != 0; }
  __device__ static constexpr int feature_of(unsigned index) { return index / row_registers * Registers::row_step; }
  __device__ static constexpr int token_of(unsigned index) { return index % row_registers * 2; }

  template <int Index>
  [[nodiscard]] __device__ __forceinline__ Values read() const {
    typename Values::Elements bits;
    held_.template read<Index * Values::count>(bits);
    return Values::of(bits);
  }

  /// Calls change(chunk, its first register) for one chunk, in place.
  template <int Index, class Change>
  __device__ __forceinline__ void update_chunk(Change change) const {
    Values chunk = read<Index>();
    change(chunk, Index * Values::count);
    typename Values::Elements bits;
    chunk.to_elements(Type::fp32, bits);
    held_.template write<Index * Values::count>(bits);
  }

  template <class Change>
  __device__ __forceinline__ void update(Change change) const {
    unrolled<chunks>([&](auto index) { update_chunk<index>(change); });
  }

  /// Calls visit(`index` as a constant). Registers have no run-time index, so this branches to that index's own code.
  template <int Begin, int End, class Visit>
  __device__ __forceinline__ static void visit_index(int index, Visit visit) {
    if constexpr (Begin + 1 >= End) {
      visit(std::integral_constant<int, Begin>{});
    } else if (constexpr int middle = (Begin + End) / 2; index < middle) {
      visit_index<Begin, middle>(index, visit);
    } else {
      visit_index<middle, End>(index, visit);
    }
  }

  template <int Begin, int End>
  [[nodiscard]] __device__ __forceinline__ Values chunk_at(int index) const {
    Values found;
    visit_index<Begin, End>(index, [&](auto own) { found = read<own>(); });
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

  /// Calls change(a chunk of the first run, the same chunk of run `Other`), in place.
  template <int Other = 0, class Change>
  __device__ __forceinline__ void update_first_run(Change change) const {
    unrolled<run_chunks>([&](auto i) {
      const Values other = Other == 0 ? Values{} : read<Other * run_chunks + i>();
      update_chunk<i>([&](Values& chunk, int) { change(chunk, other); });
    });
  }

  __device__ __forceinline__ void activate_first_run(const Activation& activation) const {
    const auto activate = [&]<Activation::Kind Kind>() {
      update_first_run([&](Values& chunk, const Values&) { activate_as<Kind>(activation, chunk.values); });
    };
    if (activation.kind == Activation::identity) return;
    if (activation.kind == Activation::relu) return activate.template operator()<Activation::relu>();
    if (activation.kind == Activation::silu) return activate.template operator()<Activation::silu>();
    if (activation.kind == Activation::gelu) return activate.template operator()<Activation::gelu>();
    activate.template operator()<Activation::gelu_tanh>();
  }

  template <bool HasAddend, class Writer>
  __device__ __forceinline__ void store_first_run(Type type, int feature, int first_token, Writer& writer) const {
    unrolled<run_chunks>([&](auto i) {
      const int token = first_token + i * chunk_tokens;
      Values chunk = read<i>();
      if constexpr (HasAddend) writer.add_plainly(chunk, type, feature, token);
      writer.template store_plainly<HasAddend>(chunk, type, feature, token);
    });
  }

  Registers& held_;
};

}  // namespace spmul::cuda
