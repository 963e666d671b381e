#include "core/error.hpp"
#include "cpu/each_set.hpp"
#include "cpu/structured/backend.hpp"
#include "cpu/structured/operands.hpp"
#include "reference/structured/backend.hpp"

namespace spmul::test {
namespace {

/// A product whose sums are exact, so that only the epilogue can differ from the reference.
struct Case {
  FencedWeight weight;
  FencedMatrix x;
  Epilogue epilogue;

  Case(Type type, Extent out)
      : weight(pack(FencedMatrix(type, {out.cols, 12}).fill_small(), Pattern::two_of_four)),
        x(FencedMatrix(type, {out.rows, 12, out.batches}).fill_small()) {}

  [[nodiscard]] std::string difference(Type type, Order order, double absolute = 0, double relative = 0) const {
    const Extent shape{x.rows, weight.rows, x.batches};
    const FencedMatrix expected(type, shape, order), out(type, shape, order);
    reference::multiply({weight, x, expected, epilogue});
    const Product product{weight, x, out, epilogue};
    cpu::multiply(product, cpu::choose_kernel(product));
    return first_difference(out, expected, absolute, relative);
  }
};

/// Passes `values` to the activation and the output's rounding, as the bias of a product that is zero.
std::string difference_on(const FencedMatrix& values, Activation activation, Type out, double absolute = 0,
                          double relative = 0) {
  Case zero(Type::fp8_e4m3, {values.rows, values.cols});
  zero.epilogue = {.alpha = 0, .bias = values, .activation = activation};
  return zero.difference(out, Order::rows, absolute, relative);
}

using CpuEpilogue = EachSet;

TEST_P(CpuEpilogue, AppliesEveryOperandInEveryOrder) {
  for (const int tokens : {1, 3, 37}) {
    const Extent shape{tokens, 41, 2};
    for (const Order order : all_orders) {
      for (const Type type : {Type::fp32, Type::bf16, Type::fp16, Type::int32, Type::int8}) {
        const FencedMatrix features = FencedMatrix(Type::fp32, {1, 41}).fill_small(),
                           c = FencedMatrix(type, shape, order).fill_small();
        const FencedMatrix by_token = FencedMatrix(Type::fp32, {tokens, 1, 2}).fill_small();
        const FencedMatrix bias = FencedMatrix(type, {1, 41}).fill_small();
        Case product(Type::int8, shape);
        product.epilogue = {0.5, 2, features, by_token, bias, c, features, {Activation::relu, -3, 500}};
        for (const Order out : all_orders) EXPECT_EQ(product.difference(type, out), "") << type << ", " << tokens;
      }
    }
  }
}

TEST_P(CpuEpilogue, IgnoresCWhereItsScaleIsZero) {
  const FencedMatrix nans(Type::fp32, {3, 20}), zeros = FencedMatrix(Type::fp32, {1, 20}).fill([] { return 0; });
  Case product(Type::fp32, {3, 20});
  product.epilogue = {.beta = 1, .c = nans, .beta_scale = zeros};
  EXPECT_EQ(product.difference(Type::fp32, Order::rows), "");
}

TEST_P(CpuEpilogue, AddsToTheOutputInPlace) {
  for (const int tokens : {2, 70}) {
    const Case product(Type::fp32, {tokens, 45});
    const FencedMatrix out = FencedMatrix(Type::fp32, {tokens, 45}).fill_small(), expected(Type::fp32, {tokens, 45});
    const Product in_place{product.weight, product.x, out, {.beta = 3, .c = out}};
    reference::multiply({product.weight, product.x, expected, in_place.epilogue});
    cpu::multiply(in_place, cpu::choose_kernel(in_place));
    EXPECT_EQ(first_difference(out, expected), "");
  }
}

TEST_P(CpuEpilogue, KeepsInt32Exact) {
  const FencedMatrix bias = FencedMatrix(Type::int32, {1, 30}).fill([] { return (1 << 30) + 1; });
  Case product(Type::int8, {5, 30});
  product.epilogue.bias = bias;
  EXPECT_EQ(product.difference(Type::int32, Order::rows), "");
}

TEST_P(CpuEpilogue, RoundsAndSaturatesAsTheReferenceDoes) {
  const FencedMatrix awkward = FencedMatrix(Type::fp32, {40, 100}).fill_awkward();
  const FencedMatrix halves = FencedMatrix(Type::fp32, {50, 200}).fill([i = -5000]() mutable { return i++ / 2.0; });
  for (const Type out : {Type::bf16, Type::fp16, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2}) {
    EXPECT_EQ(difference_on(awkward, {}, out), "") << out;
    EXPECT_EQ(difference_on(halves, {}, out), "") << out;
  }
}

TEST_P(CpuEpilogue, ActivatesAccurately) {
  const FencedMatrix awkward = FencedMatrix(Type::fp32, {20, 100}).fill_awkward();
  const FencedMatrix middle = FencedMatrix(Type::fp32, {80, 100}).fill([i = -4000]() mutable { return i++ / 2000.0; });
  const FencedMatrix tails = FencedMatrix(Type::fp32, {80, 100}).fill([i = -4000]() mutable { return i++ / 30.0; });
  using enum Activation::Kind;
  for (const Activation::Kind kind : {relu, gelu, gelu_tanh, silu, abs, leaky_relu, sigmoid, tanh}) {
    const Activation activation{.kind = kind, .slope = 0.75, .scale = 0.5};
    EXPECT_EQ(difference_on(middle, activation, Type::fp32, 0, 1e-6), "") << kind;
    // Far out, an exponential magnifies the rounding of its argument.
    EXPECT_EQ(difference_on(tails, activation, Type::fp32, 1e-35, 2e-5), "") << kind;
    EXPECT_EQ(difference_on(awkward, activation, Type::fp32, 1e-35, 2e-5), "") << kind;
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuEpilogue, EachSet::all(), EachSet::name);

}  // namespace
}  // namespace spmul::test
