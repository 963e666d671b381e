// The attributes of matrices, products and selections. A setter changes a copy, so a refused value leaves no trace.
#include "objects.hpp"

using namespace spmul::dropin;

namespace {

/// Where a record keeps an attribute.
struct Field {
  template <class T>
  Field(T& member, const char* label) : data(static_cast<void*>(&member)), size(sizeof(T)), name(label) {}

  void* data;
  std::size_t size;
  const char* name;
};

[[noreturn]] void fail_unknown(int attribute, const char* enumeration) {
  fail(CUSPARSE_STATUS_INVALID_VALUE, "attribute is ", attribute, "; expected a value of ", enumeration);
}

Field field_of(Matrix& matrix, cusparseLtMatDescAttribute_t attribute) {
  switch (attribute) {
    case CUSPARSELT_MAT_NUM_BATCHES: return {matrix.batches, "NUM_BATCHES"};
    case CUSPARSELT_MAT_BATCH_STRIDE: return {matrix.batch_stride, "BATCH_STRIDE"};
  }
  fail_unknown(attribute, "cusparseLtMatDescAttribute_t");
}

Field field_of(Matmul& matmul, cusparseLtMatmulDescAttribute_t attribute) {
  Epilogue& e = matmul.epilogue;
  if (attribute >= CUSPARSELT_MATMUL_A_SCALE_MODE && attribute <= CUSPARSELT_MATMUL_D_OUT_SCALE_MODE) {
    return {e.scale_modes[attribute - CUSPARSELT_MATMUL_A_SCALE_MODE], "a SCALE_MODE"};
  }
  if (attribute >= CUSPARSELT_MATMUL_A_SCALE_POINTER && attribute <= CUSPARSELT_MATMUL_D_OUT_SCALE_POINTER) {
    return {e.scales[attribute - CUSPARSELT_MATMUL_A_SCALE_POINTER], "a SCALE_POINTER"};
  }
  switch (attribute) {
    case CUSPARSELT_MATMUL_ACTIVATION_RELU: return {e.relu, "ACTIVATION_RELU"};
    case CUSPARSELT_MATMUL_ACTIVATION_RELU_UPPERBOUND: return {e.relu_upper_bound, "ACTIVATION_RELU_UPPERBOUND"};
    case CUSPARSELT_MATMUL_ACTIVATION_RELU_THRESHOLD: return {e.relu_threshold, "ACTIVATION_RELU_THRESHOLD"};
    case CUSPARSELT_MATMUL_ACTIVATION_GELU: return {e.gelu, "ACTIVATION_GELU"};
    case CUSPARSELT_MATMUL_ACTIVATION_GELU_SCALING: return {e.gelu_scaling, "ACTIVATION_GELU_SCALING"};
    case CUSPARSELT_MATMUL_ALPHA_VECTOR_SCALING: return {e.alpha_is_vector, "ALPHA_VECTOR_SCALING"};
    case CUSPARSELT_MATMUL_BETA_VECTOR_SCALING: return {e.beta_is_vector, "BETA_VECTOR_SCALING"};
    case CUSPARSELT_MATMUL_BIAS_STRIDE: return {e.bias_stride, "BIAS_STRIDE"};
    case CUSPARSELT_MATMUL_BIAS_POINTER: return {e.bias, "BIAS_POINTER"};
    case CUSPARSELT_MATMUL_SPARSE_MAT_POINTER: return {matmul.sparse_matrix, "SPARSE_MAT_POINTER"};
    default: fail_unknown(attribute, "cusparseLtMatmulDescAttribute_t");
  }
}

Field field_of(Selection& selection, cusparseLtMatmulAlgAttribute_t attribute) {
  switch (attribute) {
    case CUSPARSELT_MATMUL_ALG_CONFIG_ID: return {selection.config_id, "ALG_CONFIG_ID"};
    case CUSPARSELT_MATMUL_ALG_CONFIG_MAX_ID: return {selection.config_max_id, "ALG_CONFIG_MAX_ID"};
    case CUSPARSELT_MATMUL_SEARCH_ITERATIONS: return {selection.search_iterations, "SEARCH_ITERATIONS"};
    case CUSPARSELT_MATMUL_SPLIT_K: return {selection.split_k, "SPLIT_K"};
    case CUSPARSELT_MATMUL_SPLIT_K_MODE: return {selection.split_k_mode, "SPLIT_K_MODE"};
    case CUSPARSELT_MATMUL_SPLIT_K_BUFFERS: return {selection.split_k_buffers, "SPLIT_K_BUFFERS"};
  }
  fail_unknown(attribute, "cusparseLtMatmulAlgAttribute_t");
}

// accept() checks a record whose attribute has just been set, and applies what that attribute implies.

void accept(const Matrix& matrix, cusparseLtMatDescAttribute_t) {
  require(matrix.batches >= 1, "NUM_BATCHES is ", matrix.batches, "; expected at least 1");
  require(matrix.batch_stride == 0 || matrix.batch_stride >= matrix.extent(), "BATCH_STRIDE is ", matrix.batch_stride,
          "; expected 0, or at least ", matrix.extent());
}

void accept(Matmul& matmul, cusparseLtMatmulDescAttribute_t attribute) {
  Epilogue& e = matmul.epilogue;
  const std::int64_t features = matmul.weight().rows;
  require(e.bias_stride == 0 || e.bias_stride >= features, "BIAS_STRIDE is ", e.bias_stride,
          "; expected 0, or at least ", features);
  for (const std::int32_t mode : e.scale_modes) {
    require(mode >= CUSPARSELT_MATMUL_SCALE_NONE && mode <= CUSPARSELT_MATMUL_MATRIX_SCALE_VEC64_UE8M0,
            "a SCALE_MODE is ", mode, "; expected a value of cusparseLtMatmulMatrixScale_t");
    require_supported(mode <= CUSPARSELT_MATMUL_MATRIX_SCALE_SCALAR_32F, "a SCALE_MODE is ", mode,
                      ", but spmul has no block scales");
  }
  if (attribute == CUSPARSELT_MATMUL_ACTIVATION_GELU_SCALING) e.gelu = 1;
  if (e.relu != 0 && e.gelu != 0) (attribute == CUSPARSELT_MATMUL_ACTIVATION_RELU ? e.gelu : e.relu) = 0;
  if (e.beta_is_vector != 0) e.alpha_is_vector = 1;
  for (std::int32_t* flag : {&e.relu, &e.gelu, &e.alpha_is_vector, &e.beta_is_vector}) *flag = *flag != 0 ? 1 : 0;
  matmul.bias_seal = matmul.seal();
}

void accept(const Selection& s, cusparseLtMatmulAlgAttribute_t attribute) {
  require(attribute != CUSPARSELT_MATMUL_ALG_CONFIG_MAX_ID, "attribute is ALG_CONFIG_MAX_ID, which is read only");
  require(s.config_id >= 0 && s.config_id < s.config_max_id, "ALG_CONFIG_ID is ", s.config_id, "; expected 0 to ",
          s.config_max_id - 1);
  require(s.split_k >= 1 || s.split_k == unset_split_k, "SPLIT_K is ", s.split_k, "; expected -1, or at least 1");
  require(s.split_k_mode > CUSPARSELT_INVALID_MODE && s.split_k_mode <= CUSPARSELT_STREAMK, "SPLIT_K_MODE is ",
          s.split_k_mode, "; expected 1 to 6");
  require(s.split_k_buffers >= 0, "SPLIT_K_BUFFERS is ", s.split_k_buffers, "; expected at least 0");
}

Field checked(Field field, const void* data, std::size_t size) {
  required(data, "data");
  require(size == field.size, "size is ", size, "; expected ", field.size, " for ", field.name);
  return field;
}

template <class Record, class Attribute>
void set(const cusparseLtHandle_t* handle, typename Record::Opaque* object, const char* name, Attribute attribute,
         const void* data, std::size_t size) {
  load<Handle>(handle, "handle");
  auto record = load<Record>(object, name);
  const Field field = checked(field_of(record, attribute), data, size);
  std::memcpy(field.data, data, field.size);
  accept(record, attribute);
  store(record, object);
}

template <class Record, class Attribute>
void get(const cusparseLtHandle_t* handle, const typename Record::Opaque* object, const char* name, Attribute attribute,
         void* data, std::size_t size) {
  load<Handle>(handle, "handle");
  auto record = load<Record>(object, name);
  const Field field = checked(field_of(record, attribute), data, size);
  std::memcpy(data, field.data, field.size);
}

}  // namespace

cusparseStatus_t cusparseLtMatDescSetAttribute(const cusparseLtHandle_t* handle, cusparseLtMatDescriptor_t* matrix,
                                               cusparseLtMatDescAttribute_t attribute, const void* data, size_t size) {
  return guarded(__func__, [&] { set<Matrix>(handle, matrix, "matrix", attribute, data, size); });
}

cusparseStatus_t cusparseLtMatDescGetAttribute(const cusparseLtHandle_t* handle,
                                               const cusparseLtMatDescriptor_t* matrix,
                                               cusparseLtMatDescAttribute_t attribute, void* data, size_t size) {
  return guarded(__func__, [&] { get<Matrix>(handle, matrix, "matrix", attribute, data, size); });
}

cusparseStatus_t cusparseLtMatmulDescSetAttribute(const cusparseLtHandle_t* handle,
                                                  cusparseLtMatmulDescriptor_t* matmul,
                                                  cusparseLtMatmulDescAttribute_t attribute, const void* data,
                                                  size_t size) {
  return guarded(__func__, [&] { set<Matmul>(handle, matmul, "matmul", attribute, data, size); });
}

cusparseStatus_t cusparseLtMatmulDescGetAttribute(const cusparseLtHandle_t* handle,
                                                  const cusparseLtMatmulDescriptor_t* matmul,
                                                  cusparseLtMatmulDescAttribute_t attribute, void* data, size_t size) {
  return guarded(__func__, [&] { get<Matmul>(handle, matmul, "matmul", attribute, data, size); });
}

cusparseStatus_t cusparseLtMatmulAlgSetAttribute(const cusparseLtHandle_t* handle,
                                                 cusparseLtMatmulAlgSelection_t* selection,
                                                 cusparseLtMatmulAlgAttribute_t attribute, const void* data,
                                                 size_t size) {
  return guarded(__func__, [&] { set<Selection>(handle, selection, "selection", attribute, data, size); });
}

cusparseStatus_t cusparseLtMatmulAlgGetAttribute(const cusparseLtHandle_t* handle,
                                                 const cusparseLtMatmulAlgSelection_t* selection,
                                                 cusparseLtMatmulAlgAttribute_t attribute, void* data, size_t size) {
  return guarded(__func__, [&] { get<Selection>(handle, selection, "selection", attribute, data, size); });
}
