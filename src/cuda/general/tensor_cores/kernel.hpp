// Hopper's product of a matrix in the bitmap form with a dense one.
#pragma once

#include "cuda/general/tensor_cores/config.hpp"

namespace spmul::general::device::bitmap {

struct Product {
  Csr a;
  Tiles tiles;      ///< The same matrix.
  View x;           ///< The dense factor's transpose, with a row for each token. Rows are aligned to 16 bytes, for TMA.
  Scaling scaling;  ///< Its matrices have the factors' type, or fp32.
};

void launch_product(Queue queue, const Product& product, const Config& config);

}  // namespace spmul::general::device::bitmap
