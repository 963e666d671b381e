// 4- and 8-bit weights: their arithmetic, and each device's bits against the reference's.
#include "core/structured/formats/quantized.hpp"
#include "cpu/each_set.hpp"
#include "reference/structured/backend.hpp"
#include "spmul/quantize.hpp"
#include "support/matrix.hpp"

namespace spmul::test {
namespace {

template <class T>
void check_every_largest_magnitude(int bits) {
  for (std::uint16_t key = 1; key <= T::largest_finite; ++key) {
    const T scale = scale_for<T>(key, bits);
    const auto largest = widen<float>(bit_cast<T>(key)), step = widen<float>(scale);
    const int level = level_of(largest, step, bits);
    ASSERT_LE(std::fabs(static_cast<double>(level) * step - largest), 0.5 * step) << largest;
    ASSERT_TRUE(std::isfinite(widen<float>(value_of(level, scale)))) << largest;
    // Only a subnormal scale may leave levels unused.
    if (scale.bits >> T::fraction_bits != 0) {
      ASSERT_EQ(level, highest_level(bits)) << largest;
    }
  }
}

TEST(QuantizedScales, NoFiniteValueIsClippedOrBecomesInfinite) {
  for (const int bits : {4, 8}) {
    check_every_largest_magnitude<Fp16>(bits);
    check_every_largest_magnitude<Bf16>(bits);
  }
}

struct Case {
  Type type;
  int bits, group_size;
  Shape shape;
  Layout layout;

  explicit Case(Random& random)
      : type(random.pick({Type::fp16, Type::bf16})),
        bits(random.pick({4, 8})),
        group_size(random.pick({0, 32, 64, 128, 384, 1 << 30})),
        shape{random.pick({0, 1, 9, 64, 65, 131}), random.pick({0, 1, 7, 33, 128, 250, 640, 1101}),
              random.pick({1, 1, 2})},
        layout(random.pick(
            {Layout::rows, Layout::padded_rows, Layout::padded_cols, Layout::unaligned, Layout::scattered})) {}

  [[nodiscard]] std::string name() const {
    return concat(type, ", ", bits, " bits by ", group_size, ", ", shape.batches, " x ", shape.rows, " x ", shape.cols,
                  ", layout ", static_cast<int>(layout));
  }
};

/// NaNs may differ in their bits.
bool are_equal(const Matrix& matrix, Bytes a, Bytes b) {
  matrix.for_each([&](auto... at) {
    for (const View& view : {matrix.view_of(a), matrix.view_of(b)}) {
      if (std::isnan(view.load<float>(at...))) view.at<std::uint16_t>(at...) = 0xFFFF;
    }
  });
  return a == b;
}

class Quantized : public DeviceTest {};

TEST_P(Quantized, RoundsToLevelsOfEachGroupsScale) {
  Matrix weight(GetParam(), Type::fp16, {2, 34}), back(GetParam(), Type::fp16, {2, 34});
  double given[2][34] = {{-14, 0, 0, 3, 5, 0.9, 0, 0, -0.0, 7.1}, {1, INFINITY}},
         expected[2][34] = {{-14, 0, 0, 4, 4, 0, 0, 0, 0, 8}, {NAN, NAN}};
  given[0][33] = expected[0][33] = 0.875;
  given[1][32] = expected[1][32] = -3.5;
  weight.fill([&](auto, auto row, auto col) { return given[row][col]; });
  to_dense(PackedWeight::of(weight, Pattern::two_of_four, 4, 32).packed(), back.upload().dense());
  const Bytes found = back.device_bytes();
  back.fill([&](auto, auto row, auto col) { return expected[row][col]; });
  EXPECT_TRUE(are_equal(back, found, back.host_bytes()));
}

void compare_with_reference(Device device) {
  Random random(1);
  for (int trial = 0; trial < 80; ++trial) {
    const Case c(random);
    SCOPED_TRACE(c.name());
    const bool is_half = c.type == Type::fp16;
    const double size = random.pick({1.0, 1.0, is_half ? 3e-6 : 1e-38, is_half ? 65504 : 3.38e38});
    Matrix weight(device, c.type, c.shape, c.layout), back(device, c.type, c.shape, c.layout);
    fill_pruned(weight, Pattern::two_of_four, random,
                [&] { return random.one_in(2000) ? random.pick<double>({NAN, -INFINITY}) : size * random.real(); });

    const PackedWeight packed(weight.dense(), Pattern::two_of_four, c.bits, c.group_size);
    Bytes expected(packed.buffer().size(), std::byte{0xFF});
    packed.buffer().write(expected);
    compress(weight.dense(), packed.packed());
    reference::compress(weight.host_view(), packed.view_of(expected));
    ASSERT_TRUE(packed.buffer().read() == expected);

    to_dense(packed.packed(), back.upload().dense());
    reference::to_dense(packed.view_of(expected), back.host_view());
    ASSERT_TRUE(are_equal(back, back.device_bytes(), back.host_bytes()));
  }
}

TEST_P(Quantized, GivesTheReferencesBits) { compare_with_reference(GetParam()); }

TEST_P(Quantized, ReportsAWeightThatIsNotPruned) {
  Matrix weight(GetParam(), Type::bf16, {70, 300});
  weight.fill([](auto, auto row, auto col) { return col % 2 == 0 || (row == 66 && col == 261) ? 1 : 0; });
  const PackedWeight packed(weight.dense(), Pattern::two_of_four, 4, 64);
  Bytes expected(packed.buffer().size(), std::byte{0xAB});
  packed.buffer().write(expected);
  EXPECT_THROW(compress(weight.dense(), packed.packed()), PatternError);
  EXPECT_TRUE(packed.buffer().read() == expected);

  const Buffer first(GetParam(), sizeof(std::int64_t));
  compress_async(weight.dense(), packed.packed(), {nullptr, reinterpret_cast<std::int64_t*>(first.data())});
  EXPECT_EQ(*reinterpret_cast<const std::int64_t*>(first.read().data()), 66 * 300 + 260);
  reference::compress(weight.host_view(), packed.view_of(expected));
  EXPECT_TRUE(packed.buffer().read() == expected);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Quantized, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, Quantized, testing::Values(gpu()));

using QuantizedOnTheCpu = EachSet;
INSTANTIATE_TEST_SUITE_P(, QuantizedOnTheCpu, EachSet::all(), EachSet::name);

TEST_P(QuantizedOnTheCpu, GivesTheReferencesBits) { compare_with_reference(host); }

TEST_P(QuantizedOnTheCpu, MultipliesAsItsDenseFormDoes) {
  Random random(2);
  for (int trial = 0; trial < 60; ++trial) {
    const Case c(random);
    SCOPED_TRACE(c.name());
    const Shape shape = c.shape;
    const int tokens = random.pick({1, 3, 9, 13, 70});
    Matrix weight(host, c.type, shape), x(host, c.type, {tokens, shape.cols, shape.batches}, c.layout);
    fill_pruned(weight, Pattern::two_of_four, random, [&] { return random.real(); });
    x.fill([&](auto...) { return random.real(); });
    const PackedWeight quantized = PackedWeight::of(weight, Pattern::two_of_four, c.bits, c.group_size);
    to_dense(quantized.packed(), weight.dense());

    const Matrix found(host, Type::fp32, {tokens, shape.rows, shape.batches});
    const Matrix expected(host, Type::fp32, {tokens, shape.rows, shape.batches});
    linear(x.dense(), quantized.packed(), found.dense());
    linear(x.dense(), PackedWeight::of(weight).packed(), expected.dense());
    const Bytes a = found.device_bytes(), b = expected.device_bytes();
    found.for_each([&](auto... at) {
      ASSERT_NEAR(found.view_of(a).load<float>(at...), expected.view_of(b).load<float>(at...), 1e-4);
    });
  }
}

TEST(QuantizedLevels, GoInAndComeOutExactly) {
  Random random(3);
  for (int trial = 0; trial < 40; ++trial) {
    const Case c(random);
    SCOPED_TRACE(c.name());
    const int span = c.group_size == 0 ? 1 << 30 : c.group_size, highest = highest_level(c.bits);
    const Shape scales_shape{c.shape.rows, ceil_div(c.shape.cols, span), c.shape.batches};
    Matrix levels(host, Type::int8, c.shape, c.layout), scales(host, c.type, scales_shape, c.layout);
    fill_pruned(levels, Pattern::two_of_four, random, [&] { return random.between(-highest - 1, highest); });
    scales.fill([&](auto...) { return random.real(); });
    Matrix found(host, c.type, c.shape), expected(host, c.type, c.shape);
    const PackedWeight weight(found.dense(), Pattern::two_of_four, c.bits, c.group_size);
    from_levels(levels.dense(), scales.dense(), weight.packed());

    to_dense(weight.packed(), found.upload().dense());
    expected.fill([&](auto batch, auto row, auto col) {
      return levels.host_view().load<double>(batch, row, col) *
                 scales.host_view().load<double>(batch, row, col / span) +
             0.0;
    });
    ASSERT_TRUE(found.device_bytes() == expected.host_bytes());

    Matrix levels_out(host, Type::int8, c.shape, c.layout), scales_out(host, c.type, scales_shape, c.layout);
    to_levels(weight.packed(), levels_out.upload().dense(), scales_out.upload().dense());
    ASSERT_TRUE(levels_out.device_bytes() == levels.host_bytes() && scales_out.device_bytes() == scales.host_bytes());
  }
}

TEST(QuantizedLevels, ThatDoNotFitAreRefused) {
  Matrix levels(host, Type::int8, {3, 200}), scales(host, Type::fp16, {3, 2});
  scales.fill([](auto...) { return 1; });
  const PackedWeight weight(Matrix(host, Type::fp16, {3, 200}).dense(), Pattern::two_of_four, 4, 128);
  const Bytes before(weight.buffer().size(), std::byte{0xAB});
  weight.buffer().write(before);
  const auto status = [&](int last_cols, int level, const Matrix& factors) {
    levels.fill([&](auto, auto row, auto col) { return row == 2 && col >= 200 - last_cols ? level : 0; });
    return spmul_from_levels(detail::to_c(levels.dense()), detail::to_c(factors.dense()),
                             detail::to_c(weight.packed()));
  };
  EXPECT_EQ(status(1, 8, scales), SPMUL_ERROR_ARGUMENT);
  EXPECT_EQ(status(1, -9, scales), SPMUL_ERROR_ARGUMENT);
  EXPECT_EQ(status(3, 1, scales), SPMUL_ERROR_PATTERN);
  EXPECT_EQ(status(1, 1, Matrix(host, Type::fp16, {3, 1})), SPMUL_ERROR_ARGUMENT);
  EXPECT_EQ(status(1, 1, Matrix(host, Type::bf16, {3, 2})), SPMUL_ERROR_TYPE);
  EXPECT_TRUE(weight.buffer().read() == before);
}

TEST(QuantizedArguments, AreChecked) {
  const auto status = [](Type type, int bits, int group_size) {
    std::size_t bytes = 0;
    const Packed weight{.type = type, .rows = 8, .cols = 8, .bits = bits, .group_size = group_size};
    return spmul_packed_bytes(detail::to_c(weight), &bytes);
  };
  EXPECT_EQ(status(Type::fp32, 4, 128), SPMUL_ERROR_TYPE);
  EXPECT_EQ(status(Type::fp16, 3, 128), SPMUL_ERROR_ARGUMENT);
  EXPECT_EQ(status(Type::fp16, 0, 128), SPMUL_ERROR_ARGUMENT);
  for (const int group_size : {-128, 16, 96, 192}) EXPECT_EQ(status(Type::fp16, 4, group_size), SPMUL_ERROR_ARGUMENT);
}

}  // namespace
}  // namespace spmul::test
