// A warp's accumulators, and their way to the output.
//
// A multiprocessor has two of these warps for each scheduler, so nothing hides a branch or a chain of dependent
// instructions. The usual steps are therefore passes of straight code over the accumulators, each behind one
// branch. The rest would make too much code, so it is a loop over chunks, which takes four times as long for each.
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
  /// token), and add_plainly and store_plainly to take their place in a 16-bit tile if is_plain():
  ///
  ///   add_addend(chunk, feature, token)
  ///   store(chunk, feature, token)
  ///
  /// Without `HasRoom`, the accumulators leave too few registers to finish by element or to activate exactly.
  template <bool HasRoom, class Writer>
  __device__ __forceinline__ void finish(const Job& job, Origin first, Writer& writer) const {
    if (job.activates_in_place) {
      for_each_run(job, [&](auto start) {
        activate_in_place<start>(job);
        if (!writer.is_plain()) return;
        job.adds == Job::Adds::nothing ? store_run<start, false>(first, writer) : store_run<start, true>(first, writer);
      });
      if (writer.is_plain()) return;
    }
    finish_in_a_loop<HasRoom>(job, first, writer, job.activates_in_place);
  }

  /// The same in far less code, for a kernel that is compiled for many cards and has warps enough to hide the loop.
  template <class Writer>
  __device__ __forceinline__ void finish_compactly(const Job& job, Origin first, Writer& writer) const {
    const bool only_converts = job.activates_in_place && job.epilogue.activation.kind == Activation::identity &&
                               job.up_rows == 0 && job.adds == Job::Adds::nothing;
    if (!only_converts || !writer.is_plain()) return finish_in_a_loop<true>(job, first, writer, only_converts);
    unrolled<chunks / run_chunks>([&](auto run) { store_run<run * run_chunks, false>(first, writer); });
  }

 private:
  static_assert(Registers::tokens % chunk_tokens == 0);
  static constexpr int chunks = registers / Values::count, row_chunks = chunks / Registers::rows;
  /// A run of chunks is activated while the one before it is on its way to memory.
  static constexpr int run_chunks = row_chunks > 5 ? row_chunks / 2 : row_chunks;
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

  /// Calls visit(its first chunk) for each run of results. A gated tile has them in its first row, and `up` below.
  template <class Visit>
  __device__ __forceinline__ void for_each_run(const Job& job, Visit visit) const {
    unrolled<chunks / run_chunks>([&](auto run) {
      constexpr int start = run * run_chunks;
      if (start < row_chunks || !is_gated(job)) visit(std::integral_constant<int, start>{});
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

  template <int Start, Activation::Kind Kind>
  __device__ __forceinline__ void activate_run(const Activation& activation) const {
    unrolled<run_chunks>([&](auto i) {
      update_chunk<Start + i>([&](Values& chunk, int) { activate_as<Kind>(activation, chunk.values); });
    });
  }

  template <int Start>
  __device__ __forceinline__ void activate_in_place(const Job& job) const {
    const Activation& activation = job.epilogue.activation;
    if (activation.kind != Activation::identity) {
      if (activation.kind == Activation::relu) {
        activate_run<Start, Activation::relu>(activation);
      } else if (activation.kind == Activation::silu) {
        activate_run<Start, Activation::silu>(activation);
      } else {
        activate_run<Start, Activation::gelu>(activation);
      }
    }
    if constexpr (Registers::rows == 2 && Start < row_chunks) {
      if (!is_gated(job)) return;
      unrolled<run_chunks>([&](auto i) {
        const Values up = read<row_chunks + Start + i>();
        update_chunk<Start + i>([&](Values& gate, int) { gate.multiply(up); });
      });
    }
  }

  template <int Start, bool HasAddend, class Writer>
  __device__ __forceinline__ void store_run(Origin first, Writer& writer) const {
    const int tokens = first.token_end - first.token;
    unrolled<run_chunks>([&](auto i) {
      constexpr int index = Start + i;
      constexpr int feature = feature_of(index * Values::count), token = token_of(index * Values::count);
      if (token >= tokens) return;
      Values chunk = read<index>();
      if constexpr (HasAddend) writer.add_plainly(chunk, feature, token);
      writer.template store_plainly<HasAddend>(chunk, feature, token);
    });
  }

  template <bool HasRoom, class Writer>
  __device__ __forceinline__ void finish_in_a_loop(const Job& job, Origin first, Writer& writer,
                                                   bool is_activated) const {
    const Activation& activation = job.epilogue.activation;
#pragma unroll 1
    for (int index = 0; index < (is_gated(job) ? row_registers : registers); index += Values::count) {
      const int feature = feature_of(index), token = token_of(index);
      if (token >= first.token_end - first.token) continue;
      Values chunk = chunk_at<0, chunks>(index);
      const auto visit_up = [&](auto visit) { visit_chunk<chunks / 2, chunks>(row_registers + index, visit); };
      if (HasRoom && job.finishes_by_element) {
        Values up{};
        if (is_gated(job)) up = chunk_at<chunks / 2, chunks>(row_registers + index);
        ElementAccess<chunk_tokens>(job, first.moved(feature, token)).apply_epilogue(chunk, up);
      } else if (!is_activated || job.adds != Job::Adds::nothing) {
        // An addend's code is long. This way it exists once, whichever side of the activation it runs on.
#pragma unroll 1
        for (int side = is_activated ? 1 : 0; side < (job.adds == Job::Adds::after_activation ? 2 : 1); ++side) {
          if (side == 1 || job.adds == Job::Adds::before_activation) writer.add_addend(chunk, feature, token);
          if (side == 1) break;
          if (HasRoom && job.activates_exactly) {
            chunk.transform_rolled([&](int, float value) { return activate(activation, value); });
          } else {
            activate_fast(activation, chunk.values);
          }
          if (is_gated(job)) visit_up([&](const Values& up) { chunk.multiply(up); });
        }
      }
      writer.store(chunk, feature, token);
    }
  }

  Registers& held_;
};

}  // namespace spmul::cuda
