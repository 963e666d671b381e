// A product as the kernels receive it, with what the host can work out for them.
#pragma once

#include "core/structured/product.hpp"

namespace spmul::cuda {

/// How a product's operands lie and what its epilogue needs.
struct Traits {
  bool tokens_contiguous_in_out = false;
  bool out_takes_token_pairs = false;  ///< They are whole, and aligned to their size.
  bool has_terms = false;              ///< The epilogue is not trivial.
  bool has_token_terms = false;        ///< A scale or a bias for each token.
  bool has_element_terms = false;      ///< C, or a bias for each element.
  /// Lines of 16-bit elements in aligned fours, with no term for each: the usual case, which has a short epilogue.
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
    has_terms = !e.is_trivial();
    has_token_terms = e.token_scale.is_present() || (e.bias.row_stride != 0 && e.bias.col_stride == 0);
    has_element_terms = e.c.is_present() || (e.bias.row_stride != 0 && e.bias.col_stride != 0);
    is_plain = size_of(out.type) == 2 && lines.has_aligned_rows(8) && lines.cols % 4 == 0 && !has_element_terms;
    sums_are_integers = product.weight.type == Type::int8;
    promotes = is_fp8(product.weight.type) && !product.fast;
  }
};

struct Job : Product, Traits {
  explicit Job(const Product& product) : Product(product), Traits(product) {}
};

/// Whether TMA can address a matrix with its rows as the contiguous lines.
inline bool tma_can_address(const View& view) {
  const auto is_legal = [&](std::int64_t stride) {
    return stride >= 0 && stride * size_of(view.type) < std::int64_t{1} << 40;
  };
  return !view.is_empty() && view.has_aligned_rows(16) && (view.rows == 1 || view.row_stride != 0) &&
         is_legal(view.row_stride) && is_legal(view.batch_stride);
}

/// Whether the wide kernel can convert in registers and store through TMA.
inline bool can_store_through_tma(const Product& product) {
  const Traits traits(product);
  const View lines = traits.tokens_contiguous_in_out ? product.out.transposed() : product.out;
  // TMA is not trusted with a line that ends inside 16 bytes: what follows it is the caller's.
  return traits.is_plain && tma_can_address(lines) && lines.cols % 8 == 0;
}

}  // namespace spmul::cuda
