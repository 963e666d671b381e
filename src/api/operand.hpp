// Checks of the caller's matrices: shape, strides, buffer, device and overlap.
#pragma once

#include "core/error.hpp"
#include "core/view.hpp"

namespace spmul::api {

/// Kernels count rows, columns and batches in 32 bits, and may count up to a cluster of tiles past the end.
inline constexpr std::int64_t largest_dimension = (std::int64_t{1} << 31) - 1024;
/// No machine addresses more bytes, and sums of such offsets cannot overflow 64 bits.
inline constexpr std::int64_t largest_extent = std::int64_t{1} << 56;
/// Holds any product of a size and a stride.
using Wide = __int128;

/// The memory that a named argument touches.
struct Footprint {
  const char* name = "";
  Device device = host;
  std::uintptr_t begin = 0, end = 0;
};

struct DenseOperand : Footprint {
  View view;
};

/// Prints as [rows, cols] or [batches, rows, cols].
struct Shape {
  std::int64_t batches, rows, cols;
  bool operator==(const Shape&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

template <class AnyView>
Shape shape_of(const AnyView& view) {
  return {view.batches, view.rows, view.cols};
}

/// `expected` is the rest of the message.
template <class Operand, class... Parts>
void require_type(const Operand& operand, bool is_supported, const Parts&... expected) {
  if (!is_supported) fail(Status::type, operand.name, " has type ", operand.view.type, "; expected ", expected...);
}

template <class Operand>
void require_shape(const Operand& operand, const Shape& expected) {
  require(shape_of(operand.view) == expected, operand.name, " is ", shape_of(operand.view), "; expected ", expected);
}

Shape check_shape(std::int64_t batches, std::int64_t rows, std::int64_t cols, const char* name);
void check_buffer(const void* data, std::size_t available, std::int64_t needed, int alignment, const char* name);
Device check_device(Device device, const char* name);

DenseOperand check_input(const spmul_dense* matrix, const char* name);
/// Also refuses strides that give two elements one address.
DenseOperand check_output(const spmul_dense* matrix, const char* name);

void require_same_device(const Footprint& a, const Footprint& b);
void require_disjoint(const Footprint& output, const Footprint& input);
/// Also accepts views that interleave without sharing an element, such as two column slices of one matrix.
void require_disjoint(const DenseOperand& output, const DenseOperand& input);
void require_same_or_disjoint(const DenseOperand& output, const DenseOperand& input);

}  // namespace spmul::api
