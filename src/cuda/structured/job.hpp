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
  bool tokens_contiguous_in_out = false;
  bool out_takes_token_pairs = false;  ///< Two neighbouring tokens can be one aligned store.
  bool has_epilogue = false;           ///< The epilogue is not trivial.
  bool has_token_operands = false;     ///< There is a scale or a bias for each token.
  bool has_element_operands = false;   ///< There is a C, or a bias for each element.
  /// The usual case, which has a short epilogue: 16-bit results in aligned runs of four, and no element operands.
  bool is_plain = false;
  bool sums_are_integers = false;
  bool promotes = false;  ///< fp8's partial sums are added up in fp32.

  explicit Traits(const Product& product) {
    const Epilogue& e = product.epilogue;
    const View& out = product.out;
    tokens_contiguous_in_out = !out.has_contiguous_rows() && out.has_contiguous_cols();
    const View lines = tokens_contiguous_in_out ? out.transposed() : out;
    out_takes_token_pairs =
        tokens_contiguous_in_out && lines.has_aligned_rows(2 * size_of(out.type)) && lines.cols % 2 == 0;
    has_epilogue = !e.is_trivial();
    has_token_operands = e.token_scale.is_present() || (e.bias.row_stride != 0 && e.bias.col_stride == 0);
    has_element_operands = e.c.is_present() || (e.bias.row_stride != 0 && e.bias.col_stride != 0);
    is_plain = size_of(out.type) == 2 && lines.has_aligned_rows(8) && lines.cols % 4 == 0 && !has_element_operands;
    sums_are_integers = product.weight.type == Type::int8;
    promotes = is_fp8(product.weight.type) && !product.fast;
  }

  /// Whether the wide kernel can convert in registers and store through TMA.
  [[nodiscard]] bool can_store_through_tma(const View& out) const {
    const View lines = tokens_contiguous_in_out ? out.transposed() : out;
    // TMA is not trusted with a line that ends inside 16 bytes, because what follows it is the caller's.
    return is_plain && tma_can_address(lines) && lines.cols % 8 == 0;
  }
};

struct Job : Product, Traits {
  explicit Job(const Product& product) : Product(product), Traits(product) {}
};

}  // namespace spmul::cuda
