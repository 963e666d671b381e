// The element types of the interface.
#pragma once

#include <cusparseLt.h>

#include <algorithm>
#include <array>

#include "spmul/base.h"

namespace spmul::dropin {

struct ElementType {
  cudaDataType cuda;
  spmul_type native;
  int bytes;
  const char* name;
};

inline constexpr std::array<ElementType, 7> element_types{{
    {CUDA_R_32F, SPMUL_FP32, 4, "CUDA_R_32F"},
    {CUDA_R_32I, SPMUL_INT32, 4, "CUDA_R_32I"},
    {CUDA_R_16F, SPMUL_FP16, 2, "CUDA_R_16F"},
    {CUDA_R_16BF, SPMUL_BF16, 2, "CUDA_R_16BF"},
    {CUDA_R_8I, SPMUL_INT8, 1, "CUDA_R_8I"},
    {CUDA_R_8F_E4M3, SPMUL_FP8_E4M3, 1, "CUDA_R_8F_E4M3"},
    {CUDA_R_8F_E5M2, SPMUL_FP8_E5M2, 1, "CUDA_R_8F_E5M2"},
}};

/// The entry of a type that a descriptor has accepted.
inline const ElementType& element(spmul_type type) {
  return *std::ranges::find(element_types, type, &ElementType::native);
}

inline bool is_fp8(spmul_type type) { return type == SPMUL_FP8_E4M3 || type == SPMUL_FP8_E5M2; }

}  // namespace spmul::dropin
