// A chunk's way from and to memory of any strides, an element at a time.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/structured/epilogue/chunk.cuh"
#include "cuda/structured/epilogue/operands.cuh"

namespace spmul::cuda {

/// Elements outside the output are left alone.
template <int Tokens>
class ElementAccess {
  using Values = Chunk<Tokens>;
  using Elements = Values::Elements;

 public:
  __device__ __forceinline__ ElementAccess(const Job& job, Origin corner)
      : job_(job), first_(corner.moved(Values::lane_feature(), Values::lane_token())) {}

  __device__ __forceinline__ void add_addend(Values& chunk) const {
    chunk.add_elements(job_.addend.type, job_.addend_use, [&]<int Bytes>(Elements& elements) {
      for_each_address<Bytes>(job_.addend,
                              [&](int i, void* from) { elements[i] = ptx::load_if<Bytes>(exists(i), from); });
    });
  }

  template <int Bytes>
  __device__ __forceinline__ void store(const Elements& elements) const {
    // L2 charges for each line that a store touches, and along the tokens a warp's store touches eight.
    if (job_.out_takes_token_pairs) return store_pairs<Bytes>(elements);
    for_each_address<Bytes>(job_.out, [&](int i, void* to) { ptx::store_if<Bytes>(exists(i), to, elements[i]); });
  }

  /// The whole epilogue by its definition, from the bits of the sums.
  __device__ __forceinline__ void apply_epilogue(Values& chunk, Values& up) const {
    const auto widened = [&](float bits) -> double {
      return job_.sums_are_integers ? static_cast<double>(bit_cast<std::int32_t>(bits)) : bits;
    };
    chunk.transform_rolled([&](int i, float sum) {
      const float up_sum = up.rotate(0);
      if (!exists(i)) return 0.0F;
      const double value = job_.epilogue.apply(widened(sum), widened(up_sum), first_.batch,
                                               first_.token + Values::token(i), first_.feature + Values::feature(i));
      return job_.out.type == Type::int32 ? bit_cast<float>(narrow<std::int32_t>(value)) : static_cast<float>(value);
    });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool exists(int i) const {
    return Values::feature(i) < static_cast<int>(job_.features()) - first_.feature &&
           Values::token(i) < first_.token_end - first_.token;
  }

  /// Calls visit(i, element i's address in the view) for every `Step`th. Stepping from one to the next takes only a few
  /// distinct offsets.
  template <int Bytes, int Step = 1, class Visit>
  __device__ __forceinline__ void for_each_address(const View& view, Visit visit) const {
    auto* address =
        static_cast<std::byte*>(view.data) + Bytes * view.offset(first_.batch, first_.token, first_.feature);
#pragma unroll
    for (int i = 0; i < Values::count; i += Step) {
      ptx::materialize(address);
      visit(i, address);
      address += Bytes * view.offset(0, Values::token(i + Step) - Values::token(i),
                                     Values::feature(i + Step) - Values::feature(i));
    }
  }

  template <int Bytes>
  __device__ __forceinline__ void store_pairs(const Elements& elements) const {
    for_each_address<Bytes, 2>(job_.out, [&](int i, void* to) {
      if constexpr (Bytes == 4) {
        ptx::store_if(exists(i), to, {elements[i], elements[i + 1]});
      } else {
        // The selector joins the low byte, or the low two bytes, of each word.
        ptx::store_if<2 * Bytes>(exists(i), to, __byte_perm(elements[i], elements[i + 1], Bytes == 1 ? 0x40 : 0x5410));
      }
    });
  }

  const Job& job_;
  Origin first_;
};

}  // namespace spmul::cuda
