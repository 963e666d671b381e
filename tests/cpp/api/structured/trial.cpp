#include "api/structured/trial.hpp"

#include <algorithm>
#include <utility>

#include "reference/structured/backend.hpp"

namespace spmul::test {
namespace {

Type draw_out_type(Random& random, Type type) {
  if (type == Type::int8)
    return random.pick({Type::int32, Type::int32, Type::int8, Type::fp16, Type::bf16, Type::fp32});
  if (is_fp8(type))
    return random.pick({Type::bf16, Type::bf16, Type::fp16, Type::fp32, Type::fp8_e4m3, Type::fp8_e5m2});
  return random.pick({type, type, Type::fp32});
}

void draw_epilogue(Random& random, Recipe& r) {
  const std::int64_t batches = random.one_in(2) ? 1 : std::max(r.weight_batches, r.x_batches);
  r.gated = random.one_in(3);
  using enum Recipe::Residual;
  r.residual = random.pick({none, none, none, like_out, is_out, any});
  r.residual_is_factor = r.residual != none && random.one_in(3);
  r.alpha = random.pick({1.0F, 0.5F, -0.125F});
  r.beta = random.pick({0.0F, 0.0F, 0.0F, 1.0F, -0.5F});
  r.c_is_out = !r.gated && random.one_in(2);
  r.beta_scale = random.one_in(3);
  r.feature_scale = random.one_in(3);
  r.token_scale = random.one_in(3);
  if (!random.one_in(4)) {
    r.bias = random.pick<Shape>({{1, r.rows(), batches},
                                 {1, r.rows(), batches},
                                 {r.tokens, 1, batches},
                                 {r.tokens, r.rows(), batches},
                                 {1, 1, batches}});
  }
  r.activation = {static_cast<Activation::Kind>(random.between(SPMUL_IDENTITY, SPMUL_TANH)), random.pick({0.0F, -1.0F}),
                  random.pick({INFINITY, 6.0F}), 0.25F, random.pick({1.0F, 1.0F, 2.0F})};
}

std::vector<double> as_doubles(const Matrix& matrix) {
  std::vector<double> values;
  const View view = matrix.host_view();
  matrix.for_each([&](auto batch, auto row, auto col) { values.push_back(view.load<double>(batch, row, col)); });
  return values;
}

double rounded(double value, Type type) {
  std::int64_t element = 0;
  store_real(&element, type, 0, value);
  return load_real<double>(&element, type, 0);
}

/// A sum's error over the sum of its terms' magnitudes.
double relative_sum_error(const Recipe& r, Device device) {
  if (r.exact || r.type == Type::int8) return 0;
  const auto k = static_cast<double>(r.k);
  double error = (k / 2 + 16) * 0x1p-23;  // Tensor cores truncate, so a whole last place a term.
  if (device.kind == SPMUL_CPU) return error;
  if (r.type == Type::fp32 && r.fast) error += 0x1p-10;
  if (is_fp8(r.type)) error += (r.fast ? k / 64 + 4 : 8) * 0x1p-13;
  return error;
}

bool is_piecewise_linear(Activation::Kind kind) {
  return kind == Activation::identity || kind == Activation::relu || kind == Activation::abs ||
         kind == Activation::leaky_relu;
}

View view_of(const std::optional<Matrix>& matrix) { return matrix ? matrix->host_view() : View{}; }
std::optional<Dense> dense_of(const std::optional<Matrix>& matrix) {
  return matrix ? std::optional(matrix->dense()) : std::nullopt;
}

}  // namespace

Recipe Recipe::draw(Random& random, std::int64_t features, std::int64_t tokens, std::int64_t k) {
  Recipe r{.features = features, .tokens = tokens, .k = k};
  r.type = random.pick({Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2});
  r.out_type = draw_out_type(random, r.type);
  r.pattern = r.type == Type::fp32 && !random.one_in(3) ? Pattern::one_of_two : Pattern::two_of_four;
  if (size_of(r.type) == 2 && random.one_in(2)) {
    r.bits = random.pick({4, 8});
    r.group_size = random.pick({0, 32, 64, 128, 256});
  }
  if (random.one_in(4)) {
    r.weight_batches = random.pick({1, 3});
    r.x_batches = r.weight_batches == 1 ? 3 : random.pick({1, 3});
  }
  for (Layout* layout : {&r.x_layout, &r.out_layout}) {
    *layout = random.pick({Layout::rows, Layout::padded_rows, Layout::padded_rows, Layout::padded_rows,
                           Layout::padded_cols, Layout::padded_cols, Layout::unaligned, Layout::scattered});
  }
  r.exact = random.one_in(2);
  r.fast = random.one_in(2);
  r.on_left = random.one_in(2);
  r.has_workspace = random.one_in(2);
  if (random.one_in(4)) {
    std::vector<std::int64_t> ends(random.pick({1, 2, 5}));
    for (std::int64_t& end : ends)
      end = std::min<std::int64_t>(random.between(0, static_cast<int>(tokens * 5 / 4)), tokens);
    std::ranges::sort(ends);
    r.group(ends);
  }
  if (!random.one_in(3)) draw_epilogue(random, r);
  return r;
}

Recipe& Recipe::group(std::vector<std::int64_t> group_ends) {
  ends = std::move(group_ends);
  weight_batches = std::ssize(ends);
  x_batches = 1;
  on_left = false;
  return *this;
}

Recipe plain(Type type, std::int64_t features, std::int64_t tokens, std::int64_t k) {
  Recipe recipe{type, size_of(type) == 1 ? Type::bf16 : type, features, tokens, k};
  recipe.pattern = type == Type::fp32 ? Pattern::one_of_two : Pattern::two_of_four;
  recipe.fast = true;
  return recipe;
}

std::ostream& operator<<(std::ostream& out, const Recipe& r) {
  out << r.type << ' ' << r.pattern << " to " << r.out_type << ", " << r.features << " features, " << r.tokens
      << " tokens, k " << r.k << ", batches " << r.weight_batches << " and " << r.x_batches << ", layouts "
      << static_cast<int>(r.x_layout) << " and " << static_cast<int>(r.out_layout) << (r.exact ? ", exact" : "")
      << (r.fast ? ", fast" : "") << ", alpha " << r.alpha << ", beta " << r.beta << ", activation "
      << r.activation.kind;
  if (r.bits != 0) out << ", " << r.bits << " bits in groups of " << r.group_size;
  if (r.bias) out << ", bias " << r.bias->rows << " x " << r.bias->cols;
  if (!r.ends.empty()) out << ", " << r.ends.size() << " groups that end at " << r.ends.back();
  out << (r.gated ? ", gated" : "") << (r.residual_is_factor ? ", factor " : ", residual ")
      << static_cast<int>(r.residual) << (r.has_workspace ? ", workspace" : "");
  return out << (r.feature_scale ? ", feature scale" : "") << (r.token_scale ? ", token scale" : "");
}

Trial::Trial(Device device, const Recipe& recipe, std::uint32_t seed)
    : recipe_(recipe),
      device_(device),
      weight_(device, recipe.type, {recipe.rows(), recipe.k, recipe.weight_batches}),
      x_(device, recipe.type, {recipe.tokens, recipe.k, recipe.x_batches}, recipe.x_layout),
      out_(device, recipe.out_type, {recipe.tokens, recipe.features, recipe.ends.empty() ? recipe.batches() : 1},
           recipe.out_layout),
      packed_(weight_.dense(), recipe.pattern, recipe.bits, recipe.group_size) {
  Random random(seed);
  fill_operands(random);
  recipe.bits != 0 ? quantize_weight() : compress(weight_.dense(), packed_.packed());
  work_out_ranges();
  const std::size_t wanted =
      workspace_bytes(x_.dense(), packed_.packed(), out_.dense(), options(Kernel::automatic, {}));
  if (recipe.has_workspace && wanted > 0) workspace_.emplace(device, wanted);
}

void Trial::fill_operands(Random& random) {
  const Recipe& r = recipe_;
  const auto element = [&](auto...) -> double {
    if (r.exact) return random.between(-2, 2);
    return r.type == Type::int8 ? random.between(-128, 127) : random.real();
  };
  fill_pruned(weight_, r.pattern, random, element);
  x_.fill(element);

  const auto term = [&](auto...) { return r.exact ? random.between(-4, 4) / 2.0 : 2 * random.real(); };
  const auto make = [&](std::optional<Matrix>& matrix, Shape shape) {
    const Type type = random.pick({Type::fp32, Type::fp32, Type::bf16, Type::fp16, Type::int32, Type::int8});
    matrix.emplace(device_, type, shape, random.pick({Layout::rows, Layout::scattered})).fill(term);
  };
  const std::int64_t batches = r.batches();
  if (r.bias) make(bias_, *r.bias);
  if (r.feature_scale) make(feature_scale_, {1, r.rows(), batches});
  if (r.token_scale) make(token_scale_, {r.tokens, 1, batches});
  if (r.beta != 0 && r.beta_scale) make(beta_scale_, {1, r.rows()});
  if (r.beta != 0 && !r.c_is_out) make(c_, {r.tokens, r.rows(), batches});
  if ((r.beta != 0 && r.c_is_out) || r.residual == Recipe::Residual::is_out) out_.fill(term);
  const Shape result{r.tokens, r.features, out_.dense().batches};
  if (r.residual == Recipe::Residual::any) make(residual_, result);
  if (r.residual == Recipe::Residual::like_out) residual_.emplace(device_, r.out_type, result, r.out_layout).fill(term);
  if (!r.ends.empty()) {
    ends_
        .emplace(device_, random.pick({Type::int32, Type::int64}), Shape{1, batches},
                 random.pick({Layout::rows, Layout::scattered}))
        .fill([&](auto, auto, auto group) { return r.ends.at(group); });
  }
  out_.upload();
}

/// Gives neighbouring groups different scales, and leaves the dense weight with the values that the packed one has.
void Trial::quantize_weight() {
  const View dense = weight_.host_view();
  weight_.fill([&](auto batch, auto row, auto col) {
    return dense.load<double>(batch, row, col) / (1 << (row + col / 32) % 3);
  });
  Bytes bytes(packed_.buffer().size());
  reference::compress(dense, packed_.view_of(bytes));
  reference::to_dense(packed_.view_of(bytes), dense);
  packed_.buffer().write(bytes);
  weight_.upload();
}

Epilogue Trial::host_epilogue() const {
  const View c = recipe_.beta != 0 && recipe_.c_is_out ? out_.host_view() : view_of(c_);
  return {recipe_.alpha,
          recipe_.beta,
          view_of(feature_scale_),
          view_of(token_scale_),
          view_of(bias_),
          c,
          view_of(beta_scale_),
          recipe_.activation,
          recipe_.residual == Recipe::Residual::is_out ? out_.host_view() : view_of(residual_),
          recipe_.gated ? recipe_.features : 0,
          recipe_.residual_is_factor};
}

/// From the dense weight, so that the packed layout is under test too.
void Trial::work_out_ranges() {
  const Recipe& r = recipe_;
  const std::vector<double> weight = as_doubles(weight_), x = as_doubles(x_);
  const Epilogue epilogue = host_epilogue();
  const auto z_at = [&](std::int64_t batch, std::int64_t token, std::int64_t row) {
    const double* a = weight.data() + (batch % r.weight_batches * r.rows() + row) * r.k;
    const double* b = x.data() + (batch % r.x_batches * r.tokens + token) * r.k;
    double sum = 0, magnitude = 0;
    for (std::int64_t i = 0; i < r.k; ++i) {
      sum += a[i] * b[i];
      magnitude += std::fabs(a[i] * b[i]);
    }
    return z_range(sum, magnitude, epilogue, batch, token, row);
  };
  // One more step in fp32, which may be fused with the one before.
  const auto widened = [&](Range range, double magnitude) {
    const double error =
        r.out_type == Type::int32 && r.exact && is_piecewise_linear(r.activation.kind) ? 0 : magnitude * 0x1p-23;
    return Range{range.least - error, range.most + error};
  };
  out_.for_each([&](std::int64_t batch, std::int64_t token, std::int64_t feature) {
    if (!r.ends.empty()) batch = std::ranges::upper_bound(r.ends, token) - r.ends.begin();
    if (batch == r.batches()) return ranges_.push_back({0, 0});
    Range y = activated(z_at(batch, token, feature));
    const auto multiply = [&](Range by) {
      const auto [least, most] =
          std::minmax({y.least * by.least, y.least * by.most, y.most * by.least, y.most * by.most});
      y = widened({least, most}, std::max(-least, most));
    };
    if (r.gated) multiply(z_at(batch, token, r.features + feature));
    if (r.residual_is_factor) {
      const auto factor = epilogue.residual.load<double>(batch, token, feature);
      multiply({factor, factor});
    } else if (epilogue.residual.is_present()) {
      const auto term = epilogue.residual.load<double>(batch, token, feature);
      y = widened({y.least + term, y.most + term}, std::max(-y.least, y.most) + std::fabs(term));
    }
    ranges_.push_back({rounded(y.least, r.out_type), rounded(y.most, r.out_type)});
  });
}

Trial::Range Trial::z_range(double sum, double magnitude, const Epilogue& epilogue, std::int64_t batch,
                            std::int64_t token, std::int64_t row) const {
  const double value = epilogue.z(sum, batch, token, row), offset = epilogue.z(0.0, batch, token, row);
  const double scale = std::fabs(epilogue.z(1.0, batch, token, row) - offset);
  double error = scale * magnitude * relative_sum_error(recipe_, device_);
  // The terms added are at most 2 and 4.
  if (!recipe_.exact && !epilogue.is_trivial()) error += (scale * std::fabs(sum) + 6) * 0x1p-21;
  return {value - error, value + error};
}

Trial::Range Trial::activated(Range z) const {
  const Activation& activation = recipe_.activation;
  const double value = (z.least + z.most) / 2, error = (z.most - z.least) / 2;
  auto [least, most] =
      std::minmax({activate(activation, z.least), activate(activation, value), activate(activation, z.most)});
  // Some activations turn at 0, and ReLU jumps just above its threshold.
  for (const double corner : {0.0, std::nextafter(double{activation.threshold}, INFINITY)}) {
    if (std::fabs(value - corner) >= error) continue;
    least = std::min(least, activate(activation, corner));
    most = std::max(most, activate(activation, corner));
  }
  if (is_piecewise_linear(activation.kind)) return {least, most};
  // A narrow output may get a quicker approximation, good to a third of fp16's last place.
  const bool is_wide = size_of(recipe_.out_type) == 4;
  const double slack = std::max(-least, most) * (is_wide ? 2e-6 : 3e-4) + (is_wide ? 2e-6 : 1e-4) + error * error;
  return {least - slack, most + slack};
}

MultiplyOptions Trial::options(Kernel kernel, const std::optional<Plan>& plan) const {
  // With beta 0, C is the output's NaNs, which must not be read.
  return {.alpha = recipe_.alpha,
          .beta = recipe_.beta,
          .c = recipe_.c_is_out ? std::optional(out_.dense()) : dense_of(c_),
          .bias = dense_of(bias_),
          .row_scale = dense_of(token_scale_),
          .col_scale = dense_of(feature_scale_),
          .beta_scale = dense_of(beta_scale_),
          .activation = recipe_.activation,
          .fast = recipe_.fast,
          .kernel = kernel,
          .plan = plan,
          .residual = recipe_.residual == Recipe::Residual::is_out ? std::optional(out_.dense()) : dense_of(residual_),
          .ends = dense_of(ends_),
          .gated = recipe_.gated,
          .residual_is_factor = recipe_.residual_is_factor,
          .workspace = workspace_ ? workspace_->data() : nullptr,
          .workspace_bytes = workspace_ ? workspace_->size() : 0};
}

void Trial::multiply(MultiplyOptions options) const {
  if (const auto ends = std::exchange(options.ends, {}))
    return grouped_linear(x_.dense(), packed_.packed(), *ends, out_.dense(), options);
  if (!recipe_.on_left) return linear(x_.dense(), packed_.packed(), out_.dense(), options);
  std::swap(options.row_scale, options.col_scale);
  for (auto* operand :
       {&options.c, &options.bias, &options.row_scale, &options.col_scale, &options.beta_scale, &options.residual}) {
    if (*operand) *operand = (*operand)->transposed();
  }
  matmul(packed_.packed(), x_.dense().transposed(), out_.dense().transposed(), options);
}

void Trial::launch(Stream stream) const {
  MultiplyOptions on_stream = options(Kernel::automatic, {});
  on_stream.stream = stream;
  multiply(on_stream);
}

testing::AssertionResult Trial::run(Kernel kernel, const std::optional<Plan>& plan) {
  out_.upload();
  multiply(options(kernel, plan));
  testing::AssertionResult verdict = judge();
  return verdict ? verdict : verdict << "\n  by " << explanation(kernel, plan);
}

testing::AssertionResult Trial::run_reference() {
  Bytes weight = packed_.buffer().read(), result = out_.host_bytes();
  View out = out_.view_of(result);
  out.batches = recipe_.batches();
  reference::multiply({packed_.view_of(weight), x_.host_view(), out, host_epilogue(), false, view_of(ends_)});
  return judge(std::move(result));
}

testing::AssertionResult Trial::judge() { return judge(out_.device_bytes()); }

testing::AssertionResult Trial::judge(Bytes result) {
  if (result == accepted_) return testing::AssertionSuccess();
  Bytes restored = result;
  const View got = out_.view_of(restored), before = out_.host_view();
  const int element = size_of(got.type);
  std::string first;
  std::int64_t wrong = 0;
  auto range = ranges_.begin();
  out_.for_each([&](std::int64_t batch, std::int64_t token, std::int64_t feature) {
    const auto value = got.load<double>(batch, token, feature);
    if (!(range->least <= value && value <= range->most) && wrong++ == 0) {
      first = concat("batch ", batch, ", token ", token, ", feature ", feature, " is ", value, ", not ", range->least,
                     " to ", range->most);
    }
    ++range;
    const std::int64_t byte = got.offset(batch, token, feature) * element;
    std::memcpy(static_cast<std::byte*>(got.data) + byte, static_cast<std::byte*>(before.data) + byte, element);
  });
  if (wrong > 0) return testing::AssertionFailure() << wrong << " wrong; " << first << "\n  in " << concat(recipe_);
  if (restored != out_.host_bytes())
    return testing::AssertionFailure() << "wrote outside the output\n  in " << concat(recipe_);
  accepted_ = std::move(result);
  return testing::AssertionSuccess();
}

std::vector<Plan> Trial::plans(Kernel kernel) const {
  return list_plans(x_.dense(), packed_.packed(), out_.dense(), options(kernel, {}));
}

Tuned Trial::tune() const {
  return spmul::tune(x_.dense(), packed_.packed(), out_.dense(), options(Kernel::automatic, {}));
}

std::string Trial::explanation(Kernel kernel, const std::optional<Plan>& plan) const {
  return explain(x_.dense(), packed_.packed(), out_.dense(), options(kernel, plan));
}

void expect_every_plan_right(Trial& trial, std::span<const Kernel> kernels) {
  for (const Kernel kernel : kernels) {
    int failures = 0;
    for (const Plan& plan : trial.plans(kernel)) {
      const testing::AssertionResult verdict = trial.run(kernel, plan);
      EXPECT_TRUE(verdict);
      if (!verdict && ++failures == 5) break;
    }
  }
}

void expect_some_plans_right(Trial& trial, int count) {
  for (const Kernel kernel : every_kernel) {
    const std::vector<Plan> plans = trial.plans(kernel);
    for (int i = 0; i < count; ++i) EXPECT_TRUE(trial.run(kernel, plans[i * (plans.size() - 1) / (count - 1)]));
  }
}

}  // namespace spmul::test
