// What every part of the C++ interface shares: errors, element types, devices and dense matrices.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "spmul/base.h"

namespace spmul {

enum class Status : spmul_status {
  success = SPMUL_SUCCESS,
  argument = SPMUL_ERROR_ARGUMENT,
  type = SPMUL_ERROR_TYPE,
  pattern = SPMUL_ERROR_PATTERN,
  device = SPMUL_ERROR_DEVICE,
  memory = SPMUL_ERROR_MEMORY,
  internal = SPMUL_ERROR_INTERNAL,
};

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] Status status() const noexcept { return status_; }

 private:
  Status status_;
};

enum class Type : spmul_type {
  boolean = SPMUL_BOOL,
  int8 = SPMUL_INT8,
  int16 = SPMUL_INT16,
  int32 = SPMUL_INT32,
  int64 = SPMUL_INT64,
  uint8 = SPMUL_UINT8,
  uint16 = SPMUL_UINT16,
  uint32 = SPMUL_UINT32,
  uint64 = SPMUL_UINT64,
  fp8_e4m3 = SPMUL_FP8_E4M3,
  fp8_e5m2 = SPMUL_FP8_E5M2,
  fp16 = SPMUL_FP16,
  bf16 = SPMUL_BF16,
  fp32 = SPMUL_FP32,
  fp64 = SPMUL_FP64,
  complex64 = SPMUL_COMPLEX64,
  complex128 = SPMUL_COMPLEX128,
};

/// 0 for a value that names no type.
constexpr int size_of(Type type) noexcept {
  // An octal digit for each type's log2 size, the first type last. In a kernel, a switch would cost an indirect branch.
  constexpr std::uint64_t log_sizes = 0'433'21100'3210'3210'0;
  const auto index = static_cast<std::uint32_t>(type) - SPMUL_BOOL;
  return index <= SPMUL_COMPLEX128 - SPMUL_BOOL ? 1 << (log_sizes >> 3 * index & 7) : 0;
}

using Device = spmul_device;
using Stream = spmul_stream;

inline constexpr Device host{SPMUL_CPU, 0};
constexpr Device gpu(int index = SPMUL_CURRENT_DEVICE) noexcept { return {SPMUL_CUDA, index}; }

namespace detail {

/// An address that remembers what it pointed to. Pointers to void, to bytes and to other types have no `type`.
class Pointer {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Pointer(const void* address = nullptr) noexcept : address_(address) {}
  template <class T>
    requires std::is_object_v<T>
  constexpr Pointer(const T* address) noexcept : address_(address), type_(type_of<std::remove_all_extents_t<T>>()) {}
  constexpr operator const void*() const noexcept { return address_; }
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] constexpr Type type() const noexcept { return type_; }

  /// Throws unless the elements can be of the `stated` type. 16-bit integers may hold the bits of 16-bit floats, and
  /// real numbers the parts of complex ones.
  constexpr void expect(Type stated, const char* name) const {
    const bool holds_bits = size_of(type_) == 2 && (stated == Type::fp16 || stated == Type::bf16);
    const bool holds_parts =
        (type_ == Type::fp32 && stated == Type::complex64) || (type_ == Type::fp64 && stated == Type::complex128);
    if (type_ != Type{} && type_ != stated && !holds_bits && !holds_parts) {
      throw Error(Status::type, std::string(name) + " points to elements of another type than the one given");
    }
  }

 private:
  template <class T>
  static constexpr Type type_of() noexcept {
    if (std::is_same_v<T, bool>) return Type::boolean;
    if (std::is_same_v<T, float>) return Type::fp32;
    if (std::is_same_v<T, double>) return Type::fp64;
    if (std::is_same_v<T, std::complex<float>>) return Type::complex64;
    if (std::is_same_v<T, std::complex<double>>) return Type::complex128;
    if constexpr (std::is_integral_v<T>) {
      if (sizeof(T) == 2) return std::is_signed_v<T> ? Type::int16 : Type::uint16;
      if (sizeof(T) == 4) return std::is_signed_v<T> ? Type::int32 : Type::uint32;
      if (sizeof(T) == 8) return std::is_signed_v<T> ? Type::int64 : Type::uint64;
    }
    return {};
  }

  const void* address_;
  Type type_{};
};

}  // namespace detail

/// A view of the caller's memory; spmul_dense describes the fields.
struct Dense {
  const void* data = nullptr;  ///< Written through when the view is an output.
  std::size_t bytes = 0;
  Type type{};
  Device device = host;
  std::int64_t rows = 0, cols = 0;
  std::int64_t row_stride = 0, col_stride = 0;
  std::int64_t batches = 1, batch_stride = 0;

  static constexpr Dense row_major(detail::Pointer data, std::size_t bytes, Type type, std::int64_t rows,
                                   std::int64_t cols, Device device = host) {
    data.expect(type, "data");
    return {data, bytes, type, device, rows, cols, cols, 1};
  }

  static constexpr Dense col_major(detail::Pointer data, std::size_t bytes, Type type, std::int64_t rows,
                                   std::int64_t cols, Device device = host) {
    data.expect(type, "data");
    return {data, bytes, type, device, rows, cols, 1, rows};
  }

  [[nodiscard]] constexpr Dense transposed() const noexcept {
    return {data, bytes, type, device, cols, rows, col_stride, row_stride, batches, batch_stride};
  }
};

namespace detail {

inline void check(spmul_status status) {
  if (status != SPMUL_SUCCESS) throw Error(static_cast<Status>(status), spmul_last_error());
}

/// An argument in its C form. As a temporary it lives to the end of the call that takes its address.
template <class C>
struct Argument {
  std::optional<C> value;
  operator const C*() const noexcept { return value ? &*value : nullptr; }  // NOLINT(google-explicit-constructor)
};

inline Argument<spmul_dense> to_c(const Dense& m) noexcept {
  return {spmul_dense{const_cast<void*>(m.data), m.bytes, static_cast<spmul_type>(m.type), m.device, m.rows, m.cols,
                      m.row_stride, m.col_stride, m.batches, m.batch_stride}};
}

inline Argument<spmul_dense> to_c(const std::optional<Dense>& m) noexcept {
  return m ? to_c(*m) : Argument<spmul_dense>{};
}

}  // namespace detail

using BuildInfo = spmul_build_info;
using GpuInfo = spmul_gpu_info;

inline BuildInfo build_info() {
  BuildInfo info{};
  info.struct_size = sizeof(info);
  detail::check(spmul_get_build_info(&info));
  return info;
}

inline GpuInfo gpu_info(int index = SPMUL_CURRENT_DEVICE) {
  GpuInfo info{};
  info.struct_size = sizeof(info);
  detail::check(spmul_get_gpu_info(index, &info));
  return info;
}

enum class LogLevel : spmul_log_level {
  off = SPMUL_LOG_OFF,
  error = SPMUL_LOG_ERROR,
  warning = SPMUL_LOG_WARNING,
  info = SPMUL_LOG_INFO,
};

inline void set_log(LogLevel level, spmul_log_callback callback = nullptr, void* user_data = nullptr) {
  detail::check(spmul_set_log(static_cast<spmul_log_level>(level), callback, user_data));
}

}  // namespace spmul
