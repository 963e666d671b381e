// The epilogue for any output and any operands, in which a thread reads and writes its elements one by one.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/epilogue/activation.cuh"
#include "cuda/structured/epilogue/operands.cuh"

namespace spmul::cuda {

template <class T>
__device__ __forceinline__ std::uint32_t narrow_to_bits(float value) {
  if constexpr (std::is_same_v<T, std::int8_t>) {
    return ptx::round_to_int8(value);
  } else {
    return bit_cast<BitsOf<T>>(narrow<T>(value));
  }
}

/// `Places` has the `count` of a thread's elements, and how far each lies from the first: feature(i) and token(i).
template <class Places>
class ElementEpilogue {
  static constexpr int count = Places::count;

 public:
  /// `operands` starts at the first element. Those outside the output are left alone.
  __device__ __forceinline__ ElementEpilogue(const Job& job, OperandView operands, Origin first)
      : job_(job), operands_(operands), first_(first) {}

  /// `bits` holds the sums, and is overwritten with the output's elements as they are stored.
  __device__ __forceinline__ void finish(std::uint32_t (&bits)[count]) const {
    if (job_.out.type != Type::int32) {
      to_elements(bits);
    } else if (job_.has_epilogue) {
      transform_rolled(bits, [&](std::uint32_t sum, int token, int feature) -> std::uint32_t {
        return narrow<std::int32_t>(
            job_.epilogue.apply<double>(static_cast<std::int32_t>(sum), 0, first_.batch, token, feature));
      });
    }
    switch (size_of(job_.out.type)) {
      case 1: return store<std::uint8_t>(bits);
      case 2: return store<std::uint16_t>(bits);
      default: return store<std::uint32_t>(bits);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool exists(int i) const {
    return Places::feature(i) < static_cast<int>(job_.features()) - first_.feature &&
           Places::token(i) < static_cast<int>(job_.tokens()) - first_.token;
  }

  /// Calls visit(i, element i's address in the view) for every `Step`th. Stepping from one to the next takes only a few
  /// distinct offsets.
  template <class Bits, int Step = 1, class Visit>
  __device__ __forceinline__ void for_each_address(const View& view, Visit visit) const {
    Bits* address = &view.at<Bits>(first_.batch, first_.token, first_.feature);
#pragma unroll
    for (int i = 0; i < count; i += Step) {
      ptx::materialize(address);
      visit(i, address);
      address +=
          view.offset(0, Places::token(i + Step) - Places::token(i), Places::feature(i + Step) - Places::feature(i));
    }
  }

  /// A loop for bodies too long to unroll. Rotating the values spares them an index, which would put them in local
  /// memory.
  template <class T, class Function>
  __device__ __forceinline__ void transform_rolled(T (&values)[count], Function function) const {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const T result =
          exists(i) ? function(values[0], first_.token + Places::token(i), first_.feature + Places::feature(i)) : T{};
#pragma unroll
      for (int j = 1; j < count; ++j) values[j - 1] = values[j];
      values[count - 1] = result;
    }
  }

  __device__ __forceinline__ void to_elements(std::uint32_t (&bits)[count]) const {
    const Activation& activation = job_.epilogue.activation;
    float values[count];
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] = ptx::to_float(bits[i], job_.sums_are_integers);
    if (job_.has_epilogue) {
#pragma unroll
      for (int i = 0; i < count; ++i) {
        values[i] = OperandView::apply(values[i], operands_.by_feature[Places::feature(i)],
                                       operands_.by_token[Places::token(i)]);
      }
      if (job_.has_element_operands) add_element_operands(values);
      if (job_.out.type == Type::fp32 && activation.kind > Activation::relu) {
        transform_rolled(values, [&](float value, int, int) { return activate(activation, value); });
      } else {
        activate_fast(activation, values);
      }
    }
    visit_weight_type(job_.out.type, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < count; ++i) bits[i] = narrow_to_bits<T>(values[i]);
    });
  }

  __device__ __forceinline__ void add_element_operands(float (&values)[count]) const {
    const Epilogue& e = job_.epilogue;
    const bool has_element_bias = e.bias.row_stride != 0 && e.bias.col_stride != 0;
    if (!has_element_bias && !e.beta_scale.is_present()) {
      switch (e.c.type) {
        case Type::int8: return add_c<std::int8_t>(values);
        case Type::fp16: return add_c<Fp16>(values);
        case Type::bf16: return add_c<Bf16>(values);
        case Type::fp32: return add_c<float>(values);
        default: break;
      }
    }
    transform_rolled(values, [&](float value, int token, int feature) {
      if (e.c.is_present()) value += e.scaled_c<float>(first_.batch, token, feature);
      return has_element_bias ? value + e.bias.load<float>(first_.batch, token, feature) : value;
    });
  }

  /// With C's type known, all the loads are issued before the first is waited for.
  template <class T>
  __device__ __forceinline__ void add_c(float (&values)[count]) const {
    BitsOf<T> loaded[count];
    for_each_address<BitsOf<T>>(job_.epilogue.c,
                                [&](int i, void* from) { loaded[i] = ptx::load_if<sizeof(T)>(exists(i), from); });
#pragma unroll
    for (int i = 0; i < count; ++i) values[i] += job_.epilogue.beta * widen<float>(bit_cast<T>(loaded[i]));
  }

  template <class Bits>
  __device__ __forceinline__ void store(const std::uint32_t (&bits)[count]) const {
    // L2 charges for each line that a store touches, and along the tokens a warp's store touches eight.
    if constexpr (Places::token(1) == 1) {
      if (job_.out_takes_token_pairs) return store_pairs<Bits>(bits);
    }
    for_each_address<Bits>(job_.out, [&](int i, void* to) { ptx::store_if<sizeof(Bits)>(exists(i), to, bits[i]); });
  }

  template <class Bits>
  __device__ __forceinline__ void store_pairs(const std::uint32_t (&bits)[count]) const {
    for_each_address<Bits, 2>(job_.out, [&](int i, void* to) {
      if constexpr (sizeof(Bits) == 4) {
        ptx::store_if(exists(i), to, {bits[i], bits[i + 1]});
      } else {
        // The selector joins the low byte, or the low two bytes, of each word.
        ptx::store_if<2 * sizeof(Bits)>(exists(i), to,
                                        __byte_perm(bits[i], bits[i + 1], sizeof(Bits) == 1 ? 0x40 : 0x5410));
      }
    });
  }

  const Job& job_;
  OperandView operands_;
  Origin first_;
};

}  // namespace spmul::cuda
