// Random damage to the arguments of the 2:4 interface. Pointers and buffer sizes stay true, so under AddressSanitizer
// whatever is accepted must stay inside them.
#include "support/fuzz.hpp"

#include <array>
#include <deque>

#include "spmul/quantize.h"
#include "spmul/training.h"
#include "support/matrix.hpp"

namespace spmul::test {
namespace {

using api::largest_dimension;

/// The arguments of every function, for a random kind of weight. They agree until they are damaged.
class Operands {
 public:
  explicit Operands(Random& random) {
    const Type type = random.pick({Type::fp16, Type::bf16, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2});
    const bool is_half = size_of(type) == 2;
    const Pattern pattern = type == Type::fp32 && random.one_in(2) ? Pattern::one_of_two : Pattern::two_of_four;
    const int bits = is_half ? random.pick({0, 4, 8}) : 0, group_size = bits != 0 ? random.pick({0, 32}) : 0;
    const int rows = random.pick({1, 5, 24}), cols = random.pick({2, 16, 39, 40}), tokens = random.pick({1, 5, 23});
    const int batches = random.pick({1, 1, 2}), groups = group_size != 0 && cols > group_size ? 2 : 1;

    weight = add(random, type, {rows, cols, batches});
    storage_.emplace(PackedWeight::of(matrices_.back(), pattern, bits, group_size));
    packed = *detail::to_c(storage_->packed()).value;
    x = add(random, type, {tokens, cols, batches});
    out = add(random, is_half ? type : Type::fp32, {tokens, rows, batches});
    c = add(random, Type::fp32, {tokens, rows, batches});
    bias = add(random, Type::fp16, {1, rows});
    quantized = add(random, Type::int8, {tokens, cols, batches});
    token_scales = add(random, Type::fp32, {tokens, 1, batches});
    levels = add(random, Type::int8, {rows, cols, batches});
    scales = add(random, type, {rows, groups, batches});
    ends = add(random, random.pick({Type::int32, Type::int64}), {1, batches});
    matrices_.back().fill(
        [&](auto, auto, auto group) { return (group + 1) * tokens / batches - random.between(0, 1); });
    residual = add(random, Type::bf16, {tokens, rows / 2});
    mask = add(random, Type::int8, {rows, cols, batches});
    mask.type = SPMUL_BOOL;  // A Matrix is filled only with numbers.
    transposed_storage_.emplace(matrices_.front().dense().transposed());
    packed_transpose = *detail::to_c(transposed_storage_->packed()).value;

    pruning.pattern = packed.pattern;
    pruning.method = random.between(0, 1);
    options.beta = 2;
    options.c = &c;
    options.bias = &bias;
    options.row_scale = &token_scales;
    options.activation.kind = random.between(SPMUL_IDENTITY, SPMUL_TANH);
    for (const spmul_dense** vector : {&options.col_scale, &options.beta_scale}) {
      if (random.one_in(2)) *vector = &bias;
    }
  }

  void damage(Random& random) {
    const auto odd_size = [&] {
      return random.pick<std::int64_t>({-40, -1, 0, 1, 2, 5, 16, 23, 24, 39, 40, 41, largest_dimension, INT32_MAX,
                                        1LL << 32, 1LL << 62, INT64_MAX, INT64_MIN});
    };
    const auto odd_code = [&] { return random.pick({random.between(-1, 18), 0, 1, 128, INT32_MIN, INT32_MAX}); };
    spmul_dense& m = *all()[random.between(0, std::ssize(all()) - 1)];
    spmul_packed& p = random.one_in(4) ? packed_transpose : packed;
    switch (random.between(0, 5)) {
      case 0:
        *random.pick({&p.type, &p.pattern, &p.bits, &p.group_size, &pruning.pattern, &pruning.method, &options.kernel,
                      &options.activation.kind}) = odd_code();
        break;
      case 1: *random.pick({&p.rows, &p.cols, &p.batches, &p.batch_bytes}) = odd_size(); break;
      case 2: resize_axis(random.pick({packed.rows, packed.cols, x.rows}), odd_size()); break;
      case 3: m.type = odd_code(); break;
      default: *random.pick({&m.rows, &m.cols, &m.batches, &m.row_stride, &m.col_stride, &m.batch_stride}) = odd_size();
    }
  }

  /// Moves each pointer so that its operand's lowest element, whatever the strides now are, starts the buffer.
  void aim() {
    for (std::size_t i = 0; spmul_dense* m : all()) {
      const Dense sound = matrices_[i++].dense();
      const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(sound.data) - bytes_below(to_c(sound));
      m->data = reinterpret_cast<void*>(start + bytes_below(*m));  // NOLINT(performance-no-int-to-ptr)
    }
  }

  [[nodiscard]] std::vector<Bytes> contents() const {
    std::vector<Bytes> bytes{storage_->buffer().read(), transposed_storage_->buffer().read()};
    for (const Matrix& matrix : matrices_) bytes.push_back(matrix.device_bytes());
    return bytes;
  }

  spmul_dense weight{}, x{}, out{}, c{}, bias{}, quantized{}, token_scales{}, levels{}, scales{}, ends{}, residual{},
      mask{};
  spmul_packed packed{}, packed_transpose{};
  spmul_prune_options pruning{sizeof(spmul_prune_options)};
  spmul_multiply_options options = spmul_multiply_defaults();

 private:
  static spmul_dense to_c(const Dense& matrix) { return *detail::to_c(matrix).value; }

  /// It wraps only for an operand that must be refused.
  static std::uint64_t bytes_below(const spmul_dense& m) {
    const auto below = [](std::int64_t stride, std::int64_t size) {
      return stride < 0 && size > 1 ? -static_cast<std::uint64_t>(stride) * (size - 1) : 0;
    };
    return (below(m.row_stride, m.rows) + below(m.col_stride, m.cols) + below(m.batch_stride, m.batches)) *
           size_of(static_cast<Type>(m.type));
  }

  /// In the order that they were added.
  std::array<spmul_dense*, 12> all() {
    return {&weight, &x, &out, &c, &bias, &quantized, &token_scales, &levels, &scales, &ends, &residual, &mask};
  }

  spmul_dense add(Random& random, Type type, Shape shape) {
    const Layout layout = random.pick({Layout::rows, Layout::padded_rows, Layout::padded_cols, Layout::scattered});
    Matrix& matrix = matrices_.emplace_back(host, type, shape, layout);
    return to_c(matrix.fill([](auto, auto, auto col) { return col % 2; }).dense());
  }

  /// The shapes still agree, so the call gets past their check.
  void resize_axis(std::int64_t from, std::int64_t to) {
    const auto resize = [&](auto& m) {
      for (std::int64_t* size : {&m.rows, &m.cols}) *size = *size == from ? to : *size;
    };
    resize(packed);
    resize(packed_transpose);
    for (spmul_dense* m : all()) resize(*m);
  }

  std::deque<Matrix> matrices_;
  std::optional<PackedWeight> storage_, transposed_storage_;
};

spmul_dense transposed(spmul_dense m) {
  std::swap(m.rows, m.cols);
  std::swap(m.row_stride, m.col_stride);
  return m;
}

/// Cuts an axis to `size`. One that runs backwards stays whole, since a view's lowest element must start its buffer.
spmul_dense cut(spmul_dense m, std::int64_t spmul_dense::* axis, std::int64_t stride, std::int64_t size) {
  if (stride >= 0) m.*axis = size;
  return m;
}

/// The first half of `out` takes a gated product, with a residual and a workspace.
spmul_status call_gated(const Operands& o) {
  alignas(16) std::array<std::byte, 64> workspace{};
  spmul_multiply_options options = o.options;
  options.gated = 1;
  options.residual = &o.residual;
  options.workspace = workspace.data();
  options.workspace_bytes = workspace.size();
  const spmul_dense half = cut(o.out, &spmul_dense::cols, o.out.col_stride, o.out.cols / 2);
  return spmul_linear(&o.x, &o.packed, &half, &options);
}

constexpr int function_count = 21;

spmul_status call(int function, const Operands& o) {
  std::int32_t flag = 0;
  std::int64_t first_group = 0;
  std::size_t count = 0;
  spmul_plan plan{};
  std::array<char, 9> text{};
  const spmul_dense b = transposed(o.x), d = transposed(o.out);
  const spmul_dense rows = cut(o.x, &spmul_dense::batches, o.x.batch_stride, 1);
  const spmul_dense results = cut(o.out, &spmul_dense::batches, o.out.batch_stride, 1);
  switch (function) {
    case 0: return spmul_packed_bytes(&o.packed, &count);
    case 1: return spmul_prune(&o.weight, &o.weight, &o.pruning);
    case 2: return spmul_is_pruned(&o.weight, &flag, &o.pruning);
    case 3: return spmul_check_async(&o.weight, {&flag, &first_group}, &o.pruning);
    case 4: return spmul_compress(&o.weight, &o.packed, nullptr, nullptr);
    case 5: return spmul_compress_async(&o.weight, &o.packed, {&flag, &first_group}, nullptr);
    case 6: return spmul_to_dense(&o.packed, &o.weight, nullptr);
    case 7: return spmul_linear(&o.x, &o.packed, &o.out, &o.options);
    case 8: return spmul_matmul(&o.packed, &b, &d, nullptr);
    case 9: return spmul_explain(&o.x, &o.packed, &o.out, &o.options, text.data(), text.size());
    case 10: return spmul_list_plans(&o.x, &o.packed, &o.out, &o.options, &plan, 1, &count);
    case 11: return spmul_tune(&o.x, &o.packed, &o.out, &o.options, &plan, nullptr);
    case 12: return spmul_quantize_rows(&o.x, &o.quantized, &o.token_scales, nullptr);
    case 13: return spmul_from_levels(&o.levels, &o.scales, &o.packed);
    case 14: return spmul_workspace_bytes(&o.x, &o.packed, &o.out, &o.options, &count);
    case 15: return call_gated(o);
    case 16: return spmul_grouped_linear(&rows, &o.packed, &o.ends, &results, &o.options);
    case 17: return spmul_compress_masked(&o.weight, &o.mask, &o.packed, &o.packed_transpose, &flag, nullptr);
    case 18: return spmul_transpose(&o.packed, &o.packed_transpose, &flag, nullptr);
    case 19: return spmul_apply_mask(&o.weight, &o.mask, &o.weight, nullptr);
    default: return spmul_to_levels(&o.packed, &o.levels, &o.scales);
  }
}

/// A zero stride makes a vast input valid, and reading it takes hours.
bool is_vast_and_repeated(const spmul_dense& m) {
  const auto is_vast = [](std::int64_t stride, std::int64_t size) { return stride == 0 && size == largest_dimension; };
  return is_vast(m.row_stride, m.rows) || is_vast(m.col_stride, m.cols) || is_vast(m.batch_stride, m.batches);
}

TEST(Fuzz, StructuredCallsSucceedOrWriteNothing) {
  std::array<int, function_count> successes{}, refusals{};
  fuzz(500, [&](int seed) {
    Random random(seed);
    Operands operands(random);
    for (int changes = random.between(1, 4); changes > 0; --changes) operands.damage(random);
    operands.aim();
    if (is_vast_and_repeated(operands.weight)) return;
    for (int function = 0; function < function_count; ++function) {
      const std::vector<Bytes> before = operands.contents();
      const spmul_status status = call(function, operands);
      ++(status == SPMUL_SUCCESS ? successes : refusals)[function];
      ASSERT_LE(status, SPMUL_ERROR_PATTERN) << "function " << function << ": " << spmul_last_error();
      ASSERT_TRUE(status == SPMUL_SUCCESS || operands.contents() == before) << "function " << function;
    }
  });
  for (int function = 0; function < function_count; ++function) {
    EXPECT_GT(std::min(successes[function], refusals[function]), 10) << "function " << function;
  }
}

TEST(Fuzz, DamagedPlanTextIsRefusedOrHarmless) {
  Random first(0);
  Operands o(first);
  spmul_plan plan{};
  ASSERT_EQ(spmul_tune(&o.x, &o.packed, &o.out, &o.options, &plan, nullptr), SPMUL_SUCCESS);
  ASSERT_EQ(spmul_linear(&o.x, &o.packed, &o.out, &o.options), SPMUL_SUCCESS);
  const std::vector<Bytes> expected = o.contents();
  const std::string good = plan_to_json(plan);
  o.options.plan = &plan;
  fuzz(3000, [&](int seed) {
    Random random(seed);
    std::string text = good;
    for (int changes = random.between(1, 3); changes > 0; --changes) {
      const int at = random.between(0, static_cast<int>(text.size())), length = random.pick({0, 1, 1, 30, 999});
      text.replace(at, length,
                   random.pick({"", "\"", "{", "}", ",", ":", "-", "7", "99999999999", " ", "\xFF", "1.5"}));
    }
    const spmul_status status = spmul_plan_from_json(text.c_str(), &plan);
    if (status == SPMUL_ERROR_ARGUMENT) return;
    ASSERT_EQ(status, SPMUL_SUCCESS) << text;
    EXPECT_EQ(plan_to_json(plan_from_json(plan_to_json(plan))), plan_to_json(plan));
    EXPECT_EQ(spmul_linear(&o.x, &o.packed, &o.out, &o.options), SPMUL_SUCCESS) << text;
    EXPECT_EQ(o.contents(), expected) << text;
  });
}

}  // namespace
}  // namespace spmul::test
