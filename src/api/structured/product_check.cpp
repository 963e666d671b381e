// The checks of a 2:4 multiply's arguments.
#include <cstdlib>
#include <string_view>

#include "api/structured/checks.hpp"
#include "api/structured/plan.hpp"
#include "core/log.hpp"

namespace spmul::api {
namespace {

void check_types(Type weight, const DenseOperand& input, Type out) {
  require_type(input, input.view.type == weight, "the weight's, ", weight);
  const auto expect = [&](bool is_supported, const auto&... supported) {
    if (!is_supported) fail(Status::type, "out has type ", out, "; a product of ", weight, " gives ", supported...);
  };
  const bool is_wider_float = out == Type::fp16 || out == Type::bf16 || out == Type::fp32;
  if (weight == Type::int8) {
    expect(is_wider_float || out == Type::int32 || out == Type::int8, "int32, int8, fp16, bf16 or fp32");
  } else if (is_fp8(weight)) {
    expect(is_wider_float || is_fp8(out), "fp16, bf16, fp32, fp8_e4m3 or fp8_e5m2");
  } else if (weight == Type::fp32) {
    expect(out == Type::fp32, "fp32");
  } else {
    expect(out == weight || out == Type::fp32, weight, " or fp32");
  }
}

/// An int8 product sums in int32, which holds 131,071 products of -128 and -128. A group of four columns makes two.
void check_sums_fit(const PackedView& weight) {
  constexpr std::int64_t most_cols = INT32_MAX / (128 * 128) / 2 * 4;
  require(weight.type != Type::int8 || weight.cols <= most_cols, "the int8 weight has ", weight.cols,
          " columns, so its sums could overflow int32; expected at most ", most_cols,
          ". Multiply it in slices of columns and add them in a wider type, or use bf16");
}

void check_shapes(Side side, const PackedView& weight, const DenseOperand& input, const View& out,
                  const spmul_multiply_options& options) {
  const bool is_left = side == Side::left;
  const View x = is_left ? input.view.transposed() : input.view;
  require(x.cols == weight.cols, input.name, " is ", shape_of(input.view), ", but the weight is ", shape_of(weight),
          "; expected ", weight.cols, is_left ? " rows" : " columns");
  require(options.gated == 0 || weight.rows % 2 == 0, "the gated weight is ", shape_of(weight),
          "; expected an even number of rows, the gate's and then as many more");
  require(x.batches == weight.batches || x.batches == 1 || weight.batches == 1, input.name, " has ", x.batches,
          " batches, but the weight has ", weight.batches, "; expected equal counts, or 1");
  const bool is_grouped = options.ends != nullptr;
  require(!is_grouped || x.batches == 1, input.name, " is ", shape_of(input.view),
          "; expected one matrix for all groups");
  // With one weight and one input, the batches may still differ in their epilogues.
  const std::int64_t most = std::max(x.batches, weight.batches),
                     batches = is_grouped ? 1 : (most > 1 ? most : out.batches);
  const std::int64_t features = options.gated != 0 ? weight.rows / 2 : weight.rows;
  const Shape expected = is_left ? Shape{batches, features, x.rows} : Shape{batches, x.rows, features};
  require(shape_of(out) == expected, "out is ", shape_of(out), "; expected ", expected);
}

/// Makes a product of one x and one output into a grouped one.
void add_groups(Product& product, const spmul_dense* given, const DenseOperand& out) {
  const DenseOperand ends = check_input(given, "ends");
  const std::int64_t groups = product.weight.batches;
  require_type(ends, ends.view.type == Type::int32 || ends.view.type == Type::int64, "int32 or int64");
  require(shape_of(ends.view) == Shape{1, 1, groups}, "ends is ", shape_of(ends.view), "; expected ",
          Shape{1, 1, groups}, ", an end for each of the weight's groups");
  require_same_device(ends, out);
  require_disjoint(out, ends);
  product.ends = ends.view;
  product.out.batches = groups;
  if (ends.device.kind != SPMUL_CPU) return;
  for (std::int64_t group = 0, start = 0; group < groups; start = product.end_of(group++)) {
    const std::int64_t end = product.end_of(group);
    require(start <= end && end <= product.tokens(), "ends[", group, "] is ", end, "; expected at least ", start,
            " and at most ", product.tokens(), ", since ends may not fall or pass the last row");
  }
}

/// Gives the epilogue's operands their full shape, as tokens by features.
class Broadcaster {
 public:
  Broadcaster(Side side, const DenseOperand& out, const Product& product, std::int64_t features)
      : side_(side), out_(out), full_{product.batches(), product.tokens(), features} {
    if (side == Side::left) std::swap(full_.rows, full_.cols);
  }

  View anywhere(const spmul_dense* matrix, const char* name) const { return read(matrix, name, full_, false); }
  View in_place(const spmul_dense* matrix, const char* name) const { return read(matrix, name, full_, true); }
  View by_row(const spmul_dense* matrix, const char* name) const {
    return read(matrix, name, {full_.batches, full_.rows, 1}, false);
  }
  View by_col(const spmul_dense* matrix, const char* name) const {
    return read(matrix, name, {full_.batches, 1, full_.cols}, false);
  }

 private:
  View read(const spmul_dense* matrix, const char* name, Shape largest, bool may_be_out) const {
    if (matrix == nullptr) return {};
    const DenseOperand operand = check_input(matrix, name);
    View view = operand.view;
    require_type(operand, !is_complex(view.type), "a real type");
    const auto fits = [](std::int64_t size, std::int64_t target) { return size == target || size == 1; };
    require(fits(view.batches, largest.batches) && fits(view.rows, largest.rows) && fits(view.cols, largest.cols), name,
            " is ", shape_of(view), "; expected a shape that broadcasts to ", largest);
    require_same_device(operand, out_);
    const bool may_coincide = may_be_out && shape_of(view) == shape_of(out_.view);
    may_coincide ? require_same_or_disjoint(out_, operand) : require_disjoint(out_, operand);
    view.batches = full_.batches;
    view.rows = full_.rows;
    view.cols = full_.cols;
    return side_ == Side::left ? view.transposed() : view;
  }

  Side side_;
  const DenseOperand& out_;
  Shape full_;
};

Epilogue check_epilogue(Side side, const spmul_multiply_options& options, const DenseOperand& out,
                        const Product& product) {
  const spmul_activation& a = options.activation;
  require(a.kind >= SPMUL_IDENTITY && a.kind <= SPMUL_TANH, "activation.kind is ", a.kind,
          "; expected one of spmul_activation_kind's values");
  require(a.scale != 0 || a.upper_bound != 0,
          "activation.scale and activation.upper_bound are 0, as if never set; "
          "start from spmul_multiply_defaults() and set activation.kind");
  require(options.beta == 0 || options.c != nullptr, "beta is ", options.beta, ", but there is no c to scale");
  require(options.residual_is_factor == 0 || options.residual != nullptr,
          "residual_is_factor is set, but there is no residual");

  const Broadcaster broadcast(side, out, product, product.weight.rows);
  const View by_row = broadcast.by_row(options.row_scale, "row_scale");
  const View by_col = broadcast.by_col(options.col_scale, "col_scale");
  const bool reads_c = options.beta != 0;
  return {.alpha = options.alpha,
          .beta = options.beta,
          .feature_scale = side == Side::left ? by_row : by_col,
          .token_scale = side == Side::left ? by_col : by_row,
          .bias = broadcast.anywhere(options.bias, "bias"),
          .c = reads_c ? broadcast.in_place(options.c, "c") : View{},
          .beta_scale = reads_c ? broadcast.anywhere(options.beta_scale, "beta_scale") : View{},
          .activation = {static_cast<Activation::Kind>(a.kind), a.threshold, a.upper_bound, a.slope, a.scale},
          .residual = Broadcaster(side, out, product, product.features()).in_place(options.residual, "residual"),
          .up_rows = options.gated != 0 ? product.features() : 0,
          .residual_is_factor = options.residual_is_factor != 0};
}

Kernel kernel_from_environment() {
  const char* value = std::getenv("SPMUL_KERNEL");
  const std::string_view name = value == nullptr ? "" : value;
  if (name == "narrow") return Kernel::narrow;
  if (name == "wide") return Kernel::wide;
  if (name == "mma") return Kernel::mma;
  require(name.empty() || name == "auto", "SPMUL_KERNEL is '", name, "'; expected narrow, wide, mma or auto");
  return Kernel::automatic;
}

Request check_request(const spmul_multiply_options& options, Device device) {
  require(options.kernel >= SPMUL_KERNEL_AUTO && options.kernel <= SPMUL_KERNEL_MMA, "kernel is ", options.kernel,
          "; expected one of spmul_kernel's values");
  Request request;
  request.kernel =
      options.kernel == SPMUL_KERNEL_AUTO ? kernel_from_environment() : static_cast<Kernel>(options.kernel);
  if (options.plan != nullptr) {
    const PlanFields fields = PlanFields::from(*options.plan);
    if (const std::string mismatch = fields.mismatch(device); mismatch.empty()) {
      request.config = fields.config;
    } else {
      logging::write(LogLevel::warning, mismatch, "; using the default kernel");
    }
  }
  return request;
}

std::span<std::byte> check_workspace(const spmul_multiply_options& options, const DenseOperand& x,
                                     const PackedOperand& weight, const DenseOperand& out) {
  if (options.workspace_bytes == 0) return {};
  require(options.workspace != nullptr && is_aligned(options.workspace, 16), "workspace is ", options.workspace,
          "; expected an address aligned to 16 bytes");
  require(options.workspace_bytes <= largest_extent, "workspace_bytes is ", options.workspace_bytes,
          "; expected at most 2^56");
  const auto begin = reinterpret_cast<std::uintptr_t>(options.workspace);
  const Footprint workspace{"workspace", weight.device, begin, begin + options.workspace_bytes};
  for (const Footprint* operand : std::initializer_list<const Footprint*>{&x, &weight, &out})
    require_disjoint(workspace, *operand);
  for (const spmul_dense* operand : {options.c, options.bias, options.row_scale, options.col_scale, options.beta_scale,
                                     options.residual, options.ends}) {
    if (operand != nullptr) require_disjoint(workspace, check_input(operand, "an operand in the options"));
  }
  return {static_cast<std::byte*>(options.workspace), options.workspace_bytes};
}

}  // namespace

spmul_multiply_options read_multiply_options(const spmul_multiply_options* options) {
  return read_options(options, spmul_multiply_defaults(), offsetof(spmul_multiply_options, residual));
}

ProductCall check_product(Side side, const spmul_packed* weight, const spmul_dense* input, const spmul_dense* d,
                          const spmul_multiply_options* options) {
  const spmul_multiply_options given = read_multiply_options(options);
  const PackedOperand w = check_packed(weight, "weight");
  const DenseOperand x = check_input(input, side == Side::left ? "b" : "x");
  const DenseOperand out = check_output(d, "out");
  require_same_device(x, w);
  require_same_device(out, w);
  check_types(w.view.type, x, out.view.type);
  check_shapes(side, w.view, x, out.view, given);
  check_sums_fit(w.view);
  require_disjoint(out, x);
  require_disjoint(out, w);

  const auto oriented = [side](const View& view) { return side == Side::left ? view.transposed() : view; };
  ProductCall call{{w.device, given.stream},
                   {w.view, oriented(x.view), oriented(out.view), {}, given.fast != 0},
                   check_request(given, w.device)};
  if (given.ends != nullptr) add_groups(call.product, given.ends, out);
  call.product.epilogue = check_epilogue(side, given, out, call.product);
  call.request.workspace = check_workspace(given, x, w, out);
  return call;
}

}  // namespace spmul::api
