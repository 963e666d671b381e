// The functions about the library itself: its handle, its version and the names of its statuses.
#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "native.hpp"
#include "objects.hpp"

using namespace spmul::dropin;

namespace {

struct StatusText {
  const char *name, *description;
};

constexpr std::array<StatusText, 12> status_texts{{
    {"CUSPARSE_STATUS_SUCCESS", "success"},
    {"CUSPARSE_STATUS_NOT_INITIALIZED", "initialization error"},
    {"CUSPARSE_STATUS_ALLOC_FAILED", "out of memory"},
    {"CUSPARSE_STATUS_INVALID_VALUE", "invalid value"},
    {"CUSPARSE_STATUS_ARCH_MISMATCH", "architecture mismatch"},
    {"CUSPARSE_STATUS_MAPPING_ERROR", "texture memory mapping error"},
    {"CUSPARSE_STATUS_EXECUTION_FAILED", "kernel launch failure"},
    {"CUSPARSE_STATUS_INTERNAL_ERROR", "internal error"},
    {"CUSPARSE_STATUS_MATRIX_TYPE_NOT_SUPPORTED", "matrix type not supported"},
    {"CUSPARSE_STATUS_ZERO_PIVOT", "zero pivot"},
    {"CUSPARSE_STATUS_NOT_SUPPORTED", "operation not supported"},
    {"CUSPARSE_STATUS_INSUFFICIENT_RESOURCES", "insufficient resources"},
}};

StatusText status_text(cusparseStatus_t status) {
  const auto index = static_cast<std::size_t>(status);
  return index < status_texts.size() ? status_texts[index]
                                     : StatusText{"unrecognized error code", "unrecognized error code"};
}

spmul_device device_from_environment() {
  const char* value = std::getenv("SPMUL_DROPIN_DEVICE");
  const std::string_view name = value == nullptr ? "" : value;
  if (name == "cpu") return {SPMUL_CPU, 0};
  require(name.empty() || name == "cuda", "SPMUL_DROPIN_DEVICE is '", value, "'; expected cuda or cpu");
  return {SPMUL_CUDA, SPMUL_CURRENT_DEVICE};
}

Writer writer_from_environment() {
  const char* value = std::getenv("SPMUL_DROPIN_WRITER");
  const std::string_view name = value == nullptr ? "" : value;
  if (name.empty()) return Writer::unknown;
  require(name == "nvidia" || name == "pytorch", "SPMUL_DROPIN_WRITER is '", value, "'; expected nvidia or pytorch");
  return name == "nvidia" ? Writer::nvidia : Writer::pytorch;
}

const char* own_path() {
  Dl_info self{};
  return dladdr(&status_texts, &self) != 0 ? self.dli_fname : "";
}

}  // namespace

cusparseStatus_t cusparseLtInit(cusparseLtHandle_t* handle) {
  return guarded(__func__, [&] {
    required(handle, "handle");
    native();
    const spmul_device device = device_from_environment();
    // With no GPU the objects still work, and the first call that touches data says what is missing.
    if (const int capability = device.kind == SPMUL_CUDA ? compute_capability() : 0;
        capability > 0 && capability < 80) {
      fail(CUSPARSE_STATUS_ARCH_MISMATCH, "the GPU has compute capability ", capability / 10, ".", capability % 10,
           "; expected 8.0 or later");
    }
    log(Topic::info, "cusparseLtInit", concat("this is spmul's drop-in, ", own_path()));
    store(Handle{.device = device, .writer = writer_from_environment()}, handle);
  });
}

cusparseStatus_t cusparseLtDestroy(const cusparseLtHandle_t* handle) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    store(Tag::destroyed, handle);
  });
}

cusparseStatus_t cusparseLtGetVersion(const cusparseLtHandle_t* handle, int* version) {
  return guarded(__func__, [&] {
    load<Handle>(handle, "handle");
    *required(version, "version") = CUSPARSELT_VERSION;
  });
}

cusparseStatus_t cusparseLtGetProperty(libraryPropertyType property, int* value) {
  return guarded(__func__, [&] {
    require(property >= MAJOR_VERSION && property <= PATCH_LEVEL, "property is ", property,
            "; expected MAJOR_VERSION, MINOR_VERSION or PATCH_LEVEL");
    *required(value, "value") = std::array{CUSPARSELT_VER_MAJOR, CUSPARSELT_VER_MINOR, CUSPARSELT_VER_PATCH}[property];
  });
}

const char* cusparseLtGetErrorName(cusparseStatus_t status) { return status_text(status).name; }

const char* cusparseLtGetErrorString(cusparseStatus_t status) { return status_text(status).description; }
