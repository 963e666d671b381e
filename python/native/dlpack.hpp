// The part of DLPack 1.x that this binding reads, declared from its specification.
#pragma once

#include <cstdint>

namespace spmul::python::dlpack {

enum DeviceType : std::int32_t { cpu = 1, cuda = 2, pinned_host = 3 };

enum TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  float8_e4m3fn = 10,
  float8_e5m2 = 12,
};

struct DataType {
  std::uint8_t code, bits;
  std::uint16_t lanes;
};

struct Tensor {
  void* data;
  std::int32_t device_type, device_index;
  std::int32_t ndim;
  DataType type;
  const std::int64_t* shape;
  const std::int64_t* strides;  ///< In elements.
  std::uint64_t byte_offset;
};

struct OwnedTensor {
  std::uint32_t major, minor;
  void* owner;
  void (*release)(OwnedTensor* self);
  std::uint64_t flags;
  Tensor tensor;
};

inline constexpr const char* exchange_capsule = "dlpack_exchange_api";

/// What `__dlpack_c_exchange_api__` points at. Each function returns 0, or -1 with a Python error set.
struct ExchangeApi {
  std::uint32_t major, minor;
  const void* older_api;
  /// This one sets no Python error, and calls `report` in its place.
  int (*allocate)(Tensor* like, OwnedTensor** made, void* context,
                  void (*report)(void* context, const char* kind, const char* message));
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* view);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace spmul::python::dlpack
