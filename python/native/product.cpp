#include "product.hpp"

#include <cmath>
#include <functional>
#include <limits>

#include "slices.hpp"

namespace spmul::python {
namespace {

/// With fewer tokens in a batch than this, reading the weight again for each batch costs more than gathering them.
constexpr std::int64_t fewest_tokens_in_place = 256;

Type default_output(Type weight) {
  if (weight == Type::int8) return Type::int32;
  return weight == Type::fp8_e4m3 || weight == Type::fp8_e5m2 ? Type::bf16 : weight;
}

std::string type_name(Type type) { return nb::cast<nb::str>(to_python(type).attr("name")).c_str(); }

bool is_plain_number(nb::handle value) {
  return PyFloat_CheckExact(value.ptr()) != 0 || PyLong_CheckExact(value.ptr()) != 0;
}

bool is_array(nb::handle value) { return !is_plain_number(value) && Library::of(value) != nullptr; }

/// NumPy's complex scalars would convert to a float, and lose their imaginary part.
bool is_complex_scalar(nb::handle value) {
  return !is_plain_number(value) && nb::isinstance(value, imported("numpy", "complexfloating"));
}

/// Scales and biases are applied in fp32.
double to_number(nb::handle value, const char* name) {
  const auto refuse_kind = [&] {
    fail(Status::type, name, " is a ", Py_TYPE(value.ptr())->tp_name, "; expected a real number or an array");
  };
  if (is_complex_scalar(value)) refuse_kind();
  const double number = PyFloat_AsDouble(value.ptr());
  bool overflows = std::isfinite(number) && std::abs(number) > std::numeric_limits<float>::max();
  if (number == -1 && PyErr_Occurred() != nullptr) {
    overflows = PyErr_ExceptionMatches(PyExc_OverflowError) != 0;
    PyErr_Clear();
    if (!overflows) refuse_kind();
  }
  if (overflows) fail(Status::argument, name, " is too large for float32; expected at most 3.4e38 in magnitude");
  return number;
}

/// The plan, if it was made by this release for this model of device. Otherwise Python gets a warning.
std::optional<Plan> if_suitable(const Plan& plan, Device device) {
  if (spmul_check_plan(&plan, device) == SPMUL_SUCCESS) return plan;
  const std::string message = std::string(spmul_last_error()) + "; using the default kernel";
  const auto warn = [&] { return PyErr_WarnEx(error_class("PlanWarning").ptr(), message.c_str(), 2); };
  if (in_python(warn) != 0) throw nb::python_error();
  return std::nullopt;
}

/// An input that repeats along an axis has size 1 there, which is how the library tells a row from a column.
Dense compact(const Strided& slice) {
  Dense matrix = slice.matrix();
  if (matrix.row_stride == 0) matrix.rows = std::min<std::int64_t>(matrix.rows, 1);
  if (matrix.col_stride == 0) matrix.cols = std::min<std::int64_t>(matrix.cols, 1);
  return matrix;
}

/// A scale has size 1 along the axis that it is not for, even if the result is empty there.
Dense compact_scale(Strided slice, int other_axis) {
  slice.shape[other_axis] = 1;
  return compact(slice);
}

bool is_same_view(const Strided& a, const Strided& b) {
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return a.data == b.data && a.type == b.type;
}

/// Whether a GPU's fast kernels read `x` as it is, so that the usual call need not ask about a workspace.
bool is_read_in_place(const Dense& x) {
  const std::int64_t steps = (x.cols | x.row_stride | x.batch_stride) * size_of(x.type);
  return x.type != Type::fp32 && x.col_stride == 1 && (reinterpret_cast<std::intptr_t>(x.data) | steps) % 16 == 0;
}

}  // namespace

Product::Product(Side side, Weight& weight, Array input, nb::handle out, const Settings& settings, nb::handle ends)
    : side_(side), weight_(weight), x_(std::move(input)), has_tokens_(x_.ndim() > 1) {
  const int summed_axis = side == Side::left && has_tokens_ ? -2 : -1;
  if (x_.ndim() == 0 || x_.shape[summed_axis] != weight.shape()[-1]) {
    fail(Status::argument, x_.name, " is ", x_.shape, ", but the weight is ", weight.shape(), "; expected ",
         weight.shape()[-1], summed_axis == -2 ? " rows" : " columns");
  }
  if (x_.type != weight.type()) {
    fail(Status::type, x_.name, " has type ", type_name(x_.type), "; expected the weight's, ",
         type_name(weight.type()));
  }
  if (is_input_scattered()) x_ = Array::input(x_.library->call("contiguous", x_.object), x_.name);
  if (!ends.is_none()) ends_ = Array::input(ends, "ends");
  shape_ = ends_ ? grouped_result_shape() : result_shape();
  if (settings.gated) {
    if (weight.shape()[-2] % 2 != 0) {
      fail(Status::argument, "the gated weight is ", weight.shape(),
           "; expected an even number of rows, the gate's and then as many more");
    }
    shape_[side == Side::left && has_tokens_ ? -2 : -1] /= 2;
  }

  if (out.is_none()) {
    out_ = x_.empty_beside(shape_, settings.out_type == Type{} ? default_output(x_.type) : settings.out_type, "out");
  } else {
    out_ = Array::output(out, "out");
    if (out_.shape != shape_) fail(Status::argument, "out is ", out_.shape, "; expected ", shape_);
    if (settings.out_type != Type{} && settings.out_type != out_.type) {
      fail(Status::type, "out has type ", type_name(out_.type), ", but out_dtype is ", type_name(settings.out_type));
    }
  }
  orient(out_);
  orient(x_);
  Axes stretched = out_.shape;
  stretched[-1] = x_.shape[-1];
  x_.broadcast_to(stretched);

  options_.activation = settings.activation;
  options_.fast = settings.fast;
  options_.gated = settings.gated;
  options_.residual_is_factor = settings.residual_is_factor;
  options_.kernel = settings.kernel;
  options_.stream = x_.stream();
  if (settings.plan) options_.plan = if_suitable(*settings.plan, x_.device);
}

bool Product::is_input_scattered() const {
  if (side_ == Side::left || x_.ndim() < 3 || weight_.shape().size() > 2) return false;
  Strided merged = x_;
  std::array operands{&merged};
  const Slices slices(operands, 1);
  return merged.ndim() > 2 && std::ranges::max(merged.shape.without_last(1)) < fewest_tokens_in_place;
}

Axes Product::result_shape() const {
  const Axes of_input = x_.shape.without_last(has_tokens_ ? 2 : 1), of_weight = weight_.shape().without_last(2);
  Axes shape;
  for (int axis = -std::max(of_input.size(), of_weight.size()); axis < 0; ++axis) {
    const std::int64_t a = of_input.size() < -axis ? 1 : of_input[axis];
    const std::int64_t b = of_weight.size() < -axis ? 1 : of_weight[axis];
    if (a != b && a != 1 && b != 1) {
      fail(Status::argument, x_.name, " is ", x_.shape, ", but the weight is ", weight_.shape(),
           "; expected batches that broadcast together");
    }
    shape.push_back(a == 1 ? b : a);
  }
  shape.push_back(weight_.shape()[-2]);
  if (has_tokens_) side_ == Side::left ? shape.push_back(x_.shape[-1]) : shape.insert(1, x_.shape[-2]);
  return shape;
}

Axes Product::grouped_result_shape() const {
  const Axes& weight = weight_.shape();
  if (weight.size() != 3 || weight[0] == 0) {
    fail(Status::argument, "the weight is ", weight, "; expected [groups, out, in], with at least one group");
  }
  if (x_.ndim() != 2) fail(Status::argument, x_.name, " is ", x_.shape, "; expected [rows, in]");
  if (ends_->shape != weight.without_last(2)) {
    fail(Status::argument, "ends is ", ends_->shape, "; expected ", weight.without_last(2), ", an end for each group");
  }
  Axes shape = x_.shape;
  shape[-1] = weight[-2];
  return shape;
}

Axes Product::sums_shape() const {
  Axes shape = out_.shape;
  shape[-1] = weight_.shape()[-2];
  if (ends_) shape.insert(2, weight_.shape()[0]);
  return shape;
}

void Product::orient(Strided& operand) const {
  if (!has_tokens_) {
    operand.insert_axis(1);
  } else if (side_ == Side::left) {
    operand.swap_last_axes();
  }
}

void Product::add(std::optional<Array>& slot, Array operand) {
  operand.broadcast_to(shape_);
  orient(operand);
  slot = std::move(operand);
}

std::optional<Array> Product::array_or_factor(nb::handle value, const char* name, float& factor) const {
  if (value.is_none()) return std::nullopt;
  if (is_array(value)) {
    Array array = Array::input(value, name);
    // As in PyTorch, a scalar on the CPU may join arrays on a GPU.
    if (array.ndim() > 0 || array.device.kind != SPMUL_CPU || x_.device.kind == SPMUL_CPU) return array;
  }
  factor *= static_cast<float>(to_number(value, name));
  return std::nullopt;
}

void Product::stand_up(Strided& scale) const {
  if (has_tokens_ && (scale.ndim() == 1 || scale.shape == shape_.without_last(1))) scale.insert_axis(0);
}

void Product::set_bias(nb::handle bias) {
  if (bias.is_none()) return;
  nb::object array = nb::borrow(bias);
  if (!is_array(bias)) {
    const Type type = out_.type == Type::int32 ? Type::fp64 : Type::fp32;  // An int32 result is exact beyond 2^24.
    array = x_.library->call("scalar_beside", x_.object, to_number(bias, "bias"), static_cast<int>(type));
  }
  Array operand = Array::input(array, "bias");
  if (side_ == Side::left) return add(bias_, std::move(operand));
  // A group's bias, like that of a vector's result, has no axis of tokens.
  const bool lacks_tokens = ends_ || !has_tokens_;
  Axes shape = ends_ ? weight_.shape().without_last(1) : shape_;
  shape[-1] = weight_.shape()[-2];
  operand.broadcast_to(shape);
  if (lacks_tokens) {
    operand.insert_axis(1);
    operand.broadcast_to(sums_shape());
  }
  bias_ = std::move(operand);
}

void Product::set_weight_scale(nb::handle scale) {
  std::optional<Array> array = array_or_factor(scale, "weight_scale", options_.alpha);
  if (!array) return;
  // It broadcasts to the weight's [..., out], or to [..., out, 1] as checkpoints hold it. A row [1, out] does too.
  Axes features = weight_.shape().without_last(1);
  if (array->ndim() > features.size()) {
    if (array->shape[-1] == 1) array->swap_last_axes();
    features.insert(1, 1);
    array->broadcast_to(features);
  } else {
    array->broadcast_to(features);
    array->insert_axis(1);
  }
  array->broadcast_to(sums_shape());
  feature_scale_ = std::move(array);
}

void Product::set_input_scale(nb::handle scale) {
  std::optional<Array> array = array_or_factor(scale, "input_scale", options_.alpha);
  if (!array) return;
  stand_up(*array);
  Axes tokens = shape_;
  tokens[-1] = 1;
  array->broadcast_to(tokens);
  add(token_scale_, std::move(*array));
}

void Product::set_alpha(nb::handle alpha) {
  std::optional<Array> array = array_or_factor(alpha, "alpha", options_.alpha);
  if (!array) return;
  stand_up(*array);
  const Axes given = array->shape;
  add(feature_scale_, std::move(*array));
  if (feature_scale_->strides[-2] == 0) return;
  if (feature_scale_->strides[-1] != 0) {
    fail(Status::argument, "alpha is ", given, "; expected a value for each row or for each column of ", shape_);
  }
  token_scale_.swap(feature_scale_);
}

void Product::set_addend(nb::handle beta, nb::handle c) {
  options_.beta = 1;
  if (std::optional<Array> array = array_or_factor(beta, "beta", options_.beta)) {
    stand_up(*array);
    add(beta_scale_, std::move(*array));
  }
  if (!c.is_none()) add(c_, Array::input(c, "c"));
}

void Product::set_residual(nb::handle residual) {
  if (!residual.is_none()) add(residual_, Array::input(residual, "residual"));
}

std::array<std::optional<Array>*, 6> Product::epilogue_operands() {
  return {&bias_, &feature_scale_, &token_scale_, &c_, &beta_scale_, &residual_};
}

void Product::join_streams(bool before) {
  if (x_.device.kind != SPMUL_CUDA) return;
  const auto join = [&](const Array& other) {
    if (other.library->adapter.is(x_.library->adapter) || other.device.kind != SPMUL_CUDA) return;
    const Stream stream = other.stream();
    if (stream == options_.stream) return;
    const auto awaited = reinterpret_cast<std::uintptr_t>(before ? stream : options_.stream);
    (before ? x_ : other).library->call("wait_for", awaited, x_.device.index);
  };
  join(weight_.buffer());
  join(out_);
  if (ends_) join(*ends_);
  for (const auto* operand : epilogue_operands()) {
    if (*operand) join(**operand);
  }
}

template <class Part>
void Product::select_operands(Part part) {
  const auto select = [&](const std::optional<Array>& operand) {
    return operand ? std::optional(compact(part(*operand))) : std::nullopt;
  };
  options_.bias = select(bias_);
  if (feature_scale_) options_.col_scale = compact_scale(part(*feature_scale_), -2);
  if (token_scale_) options_.row_scale = compact_scale(part(*token_scale_), -1);
  options_.c = select(c_);
  options_.beta_scale = select(beta_scale_);
  options_.residual = select(residual_);
}

void Product::offer_workspace(const Dense& x, const Packed& weight, const Dense& out) {
  if (x.device.kind != SPMUL_CUDA || workspace_ || is_read_in_place(x)) return;
  const auto bytes = static_cast<std::int64_t>(workspace_bytes(x, weight, out, options_));
  if (bytes == 0) return;
  options_.workspace = workspace_.emplace(x_, Axes(&bytes, 1)).data();
  options_.workspace_bytes = bytes;
}

template <class Call>
void Product::call_for_groups(Call call) {
  select_operands(std::identity());
  options_.ends = ends_->matrix();
  const Dense x = x_.matrix(), out = out_.matrix();
  const Packed weight = weight_.packed(weight_.bytes());
  offer_workspace(x, weight, out);
  const Unlocked released;
  call(x, weight, out, options_);
}

template <class Call>
void Product::call_for_slices(bool only_first, Call call) {
  Strided bytes = weight_.bytes();
  Axes stretched = out_.shape;
  stretched[-1] = bytes.shape[-1];
  bytes.insert_axis(1);
  bytes.broadcast_to(stretched);

  std::array<Strided*, 9> operands{&out_, &x_, &bytes};
  std::size_t count = 3;
  for (auto* operand : epilogue_operands()) {
    if (*operand) operands[count++] = &**operand;
  }
  Slices slices({operands.data(), count}, 1);
  const std::array<const Strided*, 2> same_for_each_token{&bytes, feature_scale_ ? &*feature_scale_ : nullptr};
  slices.choose_inner_axis(same_for_each_token);

  const std::int64_t calls = slices.count();
  if (calls > 1) {
    require_distinct_elements(out_);
    for (std::size_t i = 1; i < count; ++i) {
      const bool may_be_out = (c_ && operands[i] == &*c_) || (residual_ && operands[i] == &*residual_);
      if (!may_be_out || !is_same_view(out_, *operands[i])) require_apart(out_, *operands[i]);
    }
  }

  for (std::int64_t i = 0; i < (only_first ? std::min<std::int64_t>(calls, 1) : calls); ++i) {
    const auto part = [&](const Strided& operand) { return slices.slice(operand, i); };
    select_operands(part);
    const Dense x = part(x_).matrix(), out = part(out_).matrix();
    const Packed weight = weight_.packed(part(bytes));
    offer_workspace(x, weight, out);
    const Unlocked released;
    call(x, weight, out, options_);
  }
}

/// Calls call(x, weight, out, options), as for spmul::linear, without the interpreter's lock.
template <class Call>
void Product::for_each_call(bool only_first, Call call) {
  join_streams(true);
  ends_ ? call_for_groups(call) : call_for_slices(only_first, call);
  join_streams(false);
  weight_.record_stream(x_, options_.stream);
}

nb::object Product::run() {
  for_each_call(false, [](const Dense& x, const Packed& weight, const Dense& out, const MultiplyOptions& options) {
    options.ends ? grouped_linear(x, weight, *options.ends, out, options) : linear(x, weight, out, options);
  });
  return out_.object;
}

std::string Product::explain() {
  std::string text = "none: the result is empty";
  for_each_call(true, [&](const auto&... arguments) { text = spmul::explain(arguments...); });
  return text;
}

Tuned Product::tune() {
  if (out_.is_empty()) fail(Status::argument, "the result is ", shape_, "; expected something to time");
  Tuned tuned;
  for_each_call(true, [&](const auto&... arguments) { tuned = spmul::tune(arguments...); });
  return tuned;
}

}  // namespace spmul::python
