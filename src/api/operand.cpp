#include "api/operand.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "api/boundary.hpp"

namespace spmul::api {
namespace {

struct Axis {
  std::int64_t stride, size;
  auto operator<=>(const Axis&) const = default;
};

std::array<Axis, 3> axes_of(const View& view) {
  return {{{view.batch_stride, view.batches}, {view.row_stride, view.rows}, {view.col_stride, view.cols}}};
}

/// True if each axis steps over everything that the finer ones reach, as in any slice or transpose of an array.
bool has_distinct_elements(const View& view) {
  auto axes = axes_of(view);
  for (Axis& axis : axes) axis.stride = std::abs(axis.stride);
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const Axis& axis : axes) {
    if (axis.size > 1 && axis.stride <= reach) return false;
    reach += axis.stride * (axis.size - 1);
  }
  return true;
}

/// The bytes from its first that a view can touch, with addresses taken modulo `period`.
std::int64_t reach_modulo(const View& view, std::int64_t period) {
  std::int64_t reach = size_of(view.type);
  for (const Axis& axis : axes_of(view)) {
    const std::int64_t step = std::abs(axis.stride) * size_of(view.type);
    if (step % period != 0) reach += step * (axis.size - 1);
  }
  return reach;
}

/// True if, modulo one of the strides, the two views keep to separate ranges.
bool interleave(const DenseOperand& a, const DenseOperand& b) {
  return std::ranges::any_of(axes_of(a.view), [&](const Axis& axis) {
    const std::int64_t period = std::abs(axis.stride) * size_of(a.view.type);
    if (period == 0) return false;
    const std::int64_t gap = (static_cast<std::int64_t>(b.begin - a.begin) % period + period) % period;
    return reach_modulo(a.view, period) <= gap && gap + reach_modulo(b.view, period) <= period;
  });
}

bool ranges_meet(const Footprint& a, const Footprint& b) { return a.begin < b.end && b.begin < a.end; }

}  // namespace

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  if (shape.batches != 1) out << shape.batches << ", ";
  return out << shape.rows << ", " << shape.cols << ']';
}

Shape check_shape(std::int64_t batches, std::int64_t rows, std::int64_t cols, const char* name) {
  const Shape shape{batches == 0 ? 1 : batches, rows, cols};
  require(std::min({batches, rows, cols}) >= 0 && std::max({batches, rows, cols}) <= largest_dimension, name, " is ",
          shape, "; expected sizes from 0 to ", largest_dimension);
  require(Wide{shape.batches} * rows * cols <= largest_extent, name, " is ", shape, "; expected at most 2^56 elements");
  return shape;
}

void check_buffer(const void* data, std::size_t available, std::int64_t needed, int alignment, const char* name) {
  require(data != nullptr, name, ".data is null");
  require(is_aligned(data, alignment), name, ".data is ", data, "; expected an address aligned to ", alignment,
          " bytes");
  require(available >= static_cast<std::size_t>(needed), name, " needs ", needed, " bytes, but its buffer has ",
          available);
}

Device check_device(Device device, const char* name) {
  if (device.kind == SPMUL_CPU) return host;
  require(device.kind == SPMUL_CUDA, name, " has device kind ", device.kind, "; expected SPMUL_CPU or SPMUL_CUDA");
  return gpu(cuda::resolve_device(device.index));
}

DenseOperand check_input(const spmul_dense* matrix, const char* name) {
  const spmul_dense& m = required(matrix, name);
  const auto type = static_cast<Type>(m.type);
  const int element = size_of(type);
  if (element == 0) fail(Status::type, name, " has type ", type, "; expected one of spmul_type's values");
  const auto [batches, rows, cols] = check_shape(m.batches, m.rows, m.cols, name);

  DenseOperand operand{{name, check_device(m.device, name)}, {m.data, type, batches, rows, cols}};
  View& view = operand.view;
  if (view.is_empty()) return operand;
  view.batch_stride = batches > 1 ? m.batch_stride : 0;
  view.row_stride = rows > 1 ? m.row_stride : 0;
  view.col_stride = cols > 1 ? m.col_stride : 0;

  Wide below = 0, above = element;
  for (const Axis& axis : axes_of(view)) {
    const Wide span = Wide{axis.stride} * (axis.size - 1) * element;
    (span < 0 ? below : above) += span;
  }
  require(above - below <= largest_extent, name, " has strides (", m.batch_stride, ", ", m.row_stride, ", ",
          m.col_stride, "), which span more than 2^56 bytes");
  check_buffer(m.data, m.bytes, static_cast<std::int64_t>(above - below), is_complex(type) ? element / 2 : element,
               name);
  operand.begin = reinterpret_cast<std::uintptr_t>(m.data) + static_cast<std::int64_t>(below);
  operand.end = reinterpret_cast<std::uintptr_t>(m.data) + static_cast<std::int64_t>(above);
  return operand;
}

DenseOperand check_output(const spmul_dense* matrix, const char* name) {
  const DenseOperand operand = check_input(matrix, name);
  const View& view = operand.view;
  require(view.is_empty() || has_distinct_elements(view), name, " is ", shape_of(view), " with strides (",
          view.batch_stride, ", ", view.row_stride, ", ", view.col_stride,
          "); the elements of an output must not overlap one another");
  return operand;
}

void require_same_device(const Footprint& a, const Footprint& b) {
  if (a.device.kind != b.device.kind || a.device.index != b.device.index) {
    fail(Status::device, a.name, " is on ", a.device, ", but ", b.name, " is on ", b.device, "; expected one device");
  }
}

void require_disjoint(const Footprint& output, const Footprint& input) {
  require(!ranges_meet(output, input), output.name, " overlaps ", input.name, "; expected separate memory");
}

void require_disjoint(const DenseOperand& output, const DenseOperand& input) {
  if (ranges_meet(output, input) && interleave(output, input)) return;
  require_disjoint(static_cast<const Footprint&>(output), input);
}

void require_same_or_disjoint(const DenseOperand& output, const DenseOperand& input) {
  const View &a = output.view, &b = input.view;
  if (a.data != b.data || a.type != b.type || axes_of(a) != axes_of(b)) require_disjoint(output, input);
}

}  // namespace spmul::api
