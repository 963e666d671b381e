// A product as the kernels receive it, with what the host can work out for them.
#pragma once

#include "core/structured/product.hpp"

namespace spmul::cuda {

/// Whether TMA can address a matrix with its rows as the contiguous lines.
inline bool tma_can_address(const View& view) {
  // A tensor map holds a stride in 40 bits.
  const auto is_legal = [&](std::int64_t stride) {
    return stride >= 0 && stride * size_of(view.type) < std::int64_t{1} << 40;
  };
  return !view.is_empty() && view.has_aligned_rows(16) && (view.rows == 1 || view.row_stride != 0) &&
         is_legal(view.row_stride) && is_legal(view.batch_stride);
}

/// How a product's operands lie and what its epilogue needs.
struct Traits {
  /// An addend has a value for each element: C or a bias before the activation, or the residual after it. With no
  /// activation, each counts as after.
  enum class Adds : std::uint8_t { nothing, before_activation, after_activation };

  /// How it meets a result. A residual may be a factor instead.
  struct AddendUse {
    float factor = 1;
    bool multiplies = false;
  };

  View addend;
  AddendUse addend_use;
  Adds adds = Adds::nothing;
  int up_rows = 0;  ///< As in Epilogue.

  bool tokens_contiguous_in_out = false;
  bool out_takes_token_pairs = false;  ///< Two neighbouring tokens can be one aligned store.
  /// These are the usual case: 16-bit elements, in aligned runs of four along the output's contiguous axis.
  bool out_is_plain = false, addend_is_plain = false;

  bool has_epilogue = false;               ///< The epilogue is not trivial.
  bool has_token_operands = false;         ///< There is a scale or a bias for each token.
  bool operands_have_usual_types = false;  ///< The scales and the bias are fp32, bf16 or fp16.
  /// Each element takes Epilogue::apply, in fp64. That is for an int32 result, and for operands beyond one addend.
  bool finishes_by_element = false;
  bool activates_exactly = false;  ///< An fp32 result gets no approximation.
  /// Any activation is ReLU, GELU or SiLU, with no scale. Any addend follows it, and has the output's type.
  bool has_usual_epilogue = false;
  bool only_stores = false;  ///< After any scales and bias, nothing is left but to store a plain output.

  bool sums_are_integers = false;
  bool promotes = false;  ///< fp8's partial sums are added up in fp32.

  explicit Traits(const Product& product) : up_rows(static_cast<int>(product.epilogue.up_rows)) {
    const Epilogue& e = product.epilogue;
    const View& out = product.out;
    has_epilogue = !e.is_trivial();
    has_token_operands = e.token_scale.is_present() || (e.bias.row_stride != 0 && e.bias.col_stride == 0);
    operands_have_usual_types =
        has_usual_type(e.feature_scale) && has_usual_type(e.token_scale) && has_usual_type(e.bias);
    finishes_by_element = !find_addend(e) || (out.type == Type::int32 && has_epilogue);
    if (finishes_by_element) adds = Adds::nothing;
    const Activation::Kind kind = e.activation.kind;
    activates_exactly = kind > Activation::relu && out.type == Type::fp32;
    const bool is_usual = kind <= Activation::silu && e.activation.scale == 1 && !activates_exactly;
    if (adds == Adds::before_activation && is_usual && kind == Activation::identity) adds = Adds::after_activation;
    has_usual_epilogue = is_usual && !finishes_by_element &&
                         (adds == Adds::nothing || (adds == Adds::after_activation && addend.type == out.type));

    tokens_contiguous_in_out = !out.has_contiguous_rows() && out.has_contiguous_cols();
    out_takes_token_pairs = tokens_contiguous_in_out && has_runs(product, out, 2 * size_of(out.type));
    out_is_plain = size_of(out.type) == 2 && has_runs(product, out, 8);
    addend_is_plain = size_of(addend.type) == 2 && has_runs(product, addend, 8);
    only_stores =
        has_usual_epilogue && kind == Activation::identity && adds == Adds::nothing && up_rows == 0 && out_is_plain;
    sums_are_integers = product.weight.type == Type::int8;
    promotes = is_fp8(product.weight.type) && !product.fast;
  }

  /// A matrix of the output's shape, with the output's contiguous axis along its rows.
  [[nodiscard]] View lines_of(const View& view) const { return tokens_contiguous_in_out ? view.transposed() : view; }

  /// Whether the wide kernel can pass the results, and any addend, through shared memory.
  [[nodiscard]] bool can_store_through_tma(const Product& product) const {
    // TMA is not trusted with a line that ends inside 16 bytes, because what follows it is the caller's.
    const auto fits = [&](const View& view) { return has_runs(product, view, 16) && tma_can_address(lines_of(view)); };
    return fits(product.out) &&
           (adds == Adds::nothing || (fits(addend) && size_of(addend.type) == size_of(product.out.type)));
  }

  /// How many of the weight's rows lie between the two halves of a tile: in a gated one, from the gate to `up`.
  template <int HalfRows>
  [[nodiscard]] constexpr int second_half() const {
    return up_rows != 0 ? up_rows : HalfRows;
  }

 private:
  static bool has_usual_type(const View& view) {
    return !view.is_present() || view.type == Type::fp32 || view.type == Type::bf16 || view.type == Type::fp16;
  }

  /// Whether each line is whole, aligned runs of `bytes`. A group may start at any token, so those have none.
  [[nodiscard]] bool has_runs(const Product& product, const View& view, int bytes) const {
    const View lines = lines_of(view);
    return lines.has_aligned_rows(bytes) && lines.cols * size_of(view.type) % bytes == 0 &&
           !(tokens_contiguous_in_out && product.is_grouped());
  }

  /// Is false if one addend does not cover the operands that have a value for each element.
  bool find_addend(const Epilogue& e) {
    const bool has_element_bias = e.bias.row_stride != 0 && e.bias.col_stride != 0;
    const int before = int{e.c.is_present()} + int{has_element_bias}, after = int{e.residual.is_present()};
    if (before + after == 0) return true;
    addend = after != 0 ? e.residual : (has_element_bias ? e.bias : e.c);
    addend_use = {e.c.is_present() ? e.beta : 1, e.residual_is_factor};
    adds = after != 0 ? Adds::after_activation : Adds::before_activation;
    return before + after == 1 && is_weight_type(addend.type) && !is_fp8(addend.type) && !e.beta_scale.is_present() &&
           !(e.is_gated() && before != 0);
  }
};

struct Job : Product, Traits {
  explicit Job(const Product& product) : Product(product), Traits(product) {}
};

}  // namespace spmul::cuda
