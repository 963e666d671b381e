#include "slices.hpp"

#include <cstdlib>
#include <vector>

namespace spmul::python {
namespace {

void erase_axis(Strided& operand, int axis) {
  for (Axes* axes : {&operand.shape, &operand.strides}) {
    for (int i = axis; i + 1 < axes->size(); ++i) (*axes)[i] = (*axes)[i + 1];
    *axes = axes->without_last(1);
  }
}

}  // namespace

Slices::Slices(std::span<Strided*> operands, int inner) : operands_(operands), inner_(inner) {
  const Axes& shape = operands[0]->shape;
  for (int axis = leading() - 1; axis >= 0; --axis) {
    const auto continues = [&](const Strided* operand) {
      return operand->strides[axis] == operand->strides[axis + 1] * operand->shape[axis + 1];
    };
    const std::int64_t size = shape[axis];
    if (size != 1 && (axis + 1 == leading() || !std::ranges::all_of(operands, continues))) continue;
    for (Strided* operand : operands) {
      if (size != 1) operand->shape[axis + 1] *= size;
      erase_axis(*operand, axis);
    }
  }
}

void Slices::choose_inner_axis(std::span<const Strided* const> constant) {
  const Axes& shape = operands_[0]->shape;
  int best = -1;
  for (int axis = 0; axis < leading(); ++axis) {
    const auto stays = [&](const Strided* operand) { return operand == nullptr || operand->strides[axis] == 0; };
    if (std::ranges::all_of(constant, stays) && (best < 0 || shape[axis] >= shape[best])) best = axis;
  }
  for (Strided* operand : operands_) {
    const std::int64_t size = best < 0 ? 1 : operand->shape[best], stride = best < 0 ? 0 : operand->strides[best];
    if (best >= 0) erase_axis(*operand, best);
    operand->shape.insert(inner_, size);
    operand->strides.insert(inner_, stride);
  }
  ++inner_;
}

std::int64_t Slices::count() const {
  std::int64_t calls = 1;
  for (int axis = 0; axis < leading(); ++axis) {
    const std::int64_t size = operands_[0]->shape[axis];
    if (axis + 1 < leading() || size == 0) calls *= size;
  }
  return calls;
}

Strided Slices::slice(const Strided& operand, std::int64_t index) const {
  Strided part = operand;
  if (leading() == 0) part.insert_axis(inner_);
  for (int axis = leading() - 2; axis >= 0; --axis) {
    part.data += index % operand.shape[axis] * operand.strides[axis] * size_of(operand.type);
    index /= operand.shape[axis];
    erase_axis(part, axis);
  }
  return part;
}

void require_distinct_elements(const Strided& output) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  axes.reserve(output.ndim());
  for (int axis = 0; axis < output.ndim(); ++axis)
    axes.emplace_back(std::abs(output.strides[axis]), output.shape[axis]);
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (size > 1 && stride <= reach) fail(Status::argument, "the elements of ", output.name, " overlap one another");
    reach += stride * (size - 1);
  }
}

void require_apart(const Strided& output, const Strided& input) {
  const auto [output_begin, output_end] = output.extent();
  const auto [input_begin, input_end] = input.extent();
  if (output_begin < input_end && input_begin < output_end) {
    fail(Status::argument, output.name, " overlaps ", input.name, "; expected separate memory");
  }
}

}  // namespace spmul::python
