// Selections and plans. Making one only copies a few hundred bytes: the kernel is chosen in the multiply itself.
#include "objects.hpp"

using namespace spmul::dropin;

namespace {

/// spmul's epilogue has a scale along each side of the product and one on C, and none after the bias.
void check_scales(const Epilogue& epilogue) {
  const auto has = [&](auto... matrices) { return (... || (epilogue.scale(matrices) != nullptr)); };
  require_supported(!has(scaled_d, scaled_d_out),
                    "matmul has a scale for D, which spmul does not apply; fold it into alpha, beta and the bias");
  require_supported(epilogue.alpha_is_vector == 0 || !has(scaled_a, scaled_b, scaled_c),
                    "matmul has both a vector alpha and a scale pointer; fold the scale into the vector");
}

}  // namespace

cusparseStatus_t cusparseLtMatmulAlgSelectionInit(const cusparseLtHandle_t* handle,
                                                  cusparseLtMatmulAlgSelection_t* selection,
                                                  const cusparseLtMatmulDescriptor_t* matmul,
                                                  cusparseLtMatmulAlg_t algorithm) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    load<Matmul>(matmul, "matmul");
    require(algorithm == CUSPARSELT_MATMUL_ALG_DEFAULT, "algorithm is ", algorithm,
            "; expected CUSPARSELT_MATMUL_ALG_DEFAULT");
    store(Selection{.serial = new_serial()}, required(selection, "selection"));
  });
}

cusparseStatus_t cusparseLtMatmulAlgSelectionDestroy(const cusparseLtMatmulAlgSelection_t* selection) {
  return guarded(__func__, [&] { store(Tag::destroyed, required(selection, "selection")); });
}

cusparseStatus_t cusparseLtMatmulPlanInit(const cusparseLtHandle_t* handle, cusparseLtMatmulPlan_t* plan,
                                          const cusparseLtMatmulDescriptor_t* matmul,
                                          const cusparseLtMatmulAlgSelection_t* selection) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    const auto product = load<Matmul>(matmul, "matmul");
    const auto choice = load<Selection>(selection, "selection");
    check_scales(product.epilogue);
    store(Plan{.matmul = product,
               .config_id = choice.config_id,
               .descriptor = matmul,
               .selection = selection,
               .selection_serial = choice.serial},
          required(plan, "plan"));
  });
}

cusparseStatus_t cusparseLtMatmulPlanDestroy(const cusparseLtMatmulPlan_t* plan) {
  return guarded(__func__, [&] {
    load<Plan>(plan, "plan");
    store(Tag::destroyed, plan);
  });
}

cusparseStatus_t cusparseLtMatmulGetWorkspace(const cusparseLtHandle_t* handle, const cusparseLtMatmulPlan_t* plan,
                                              size_t* bytes) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    load<Plan>(plan, "plan");
    *required(bytes, "bytes") = 0;
  });
}
