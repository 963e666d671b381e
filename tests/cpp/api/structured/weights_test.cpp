// Pruning, checking, compressing and expanding: each device against the reference, bit for bit.
#include "reference/structured/backend.hpp"
#include "support/matrix.hpp"

namespace spmul::test {
namespace {

class Weights : public DeviceTest {
 protected:
  /// Calls body(random, weight, pattern) with seeded types, shapes and layouts.
  template <class Body>
  static void for_each_weight(Body body) {
    for (std::uint32_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
      Random random(seed);
      const Type type =
          random.pick({Type::fp16, Type::bf16, Type::fp32, Type::fp32, Type::int8, Type::fp8_e4m3, Type::fp8_e5m2});
      const Pattern pattern = type == Type::fp32 && random.one_in(2) ? Pattern::one_of_two : Pattern::two_of_four;
      const Shape shape{random.between(0, 140), random.between(0, 200), random.pick({1, 1, 3})};
      Matrix weight(GetParam(), type, shape, draw_layout(random));
      SCOPED_TRACE(concat("seed ", seed, ": ", type, ' ', pattern, ' ', shape.rows, " x ", shape.cols));
      body(random, weight, pattern);
    }
  }

  static Layout draw_layout(Random& random) { return static_cast<Layout>(random.between(0, 4)); }

  static Matrix like(const Matrix& weight, Random& random) {
    const Dense dense = weight.dense();
    Matrix other(GetParam(), dense.type, {dense.rows, dense.cols, dense.batches}, draw_layout(random));
    other.upload();
    return other;
  }

  /// Many ties, and the values that comparisons get wrong.
  static double awkward_value(Random& random) {
    if (random.one_in(20)) return random.pick<double>({NAN, INFINITY, -INFINITY, -0.0, -128, 1e-7});
    return random.one_in(2) ? random.between(-3, 3) : 100 * random.real();
  }
};

TEST_P(Weights, PruningMatchesTheReference) {
  for_each_weight([](Random& random, Matrix& weight, Pattern pattern) {
    weight.fill([&](auto...) { return awkward_value(random); });
    for (const PruneMethod method : {PruneMethod::strip, PruneMethod::tile}) {
      const Matrix other = like(weight, random);
      const Matrix& pruned = random.one_in(3) ? weight : other;
      const Bytes expected = pruned.host_bytes();
      reference::prune(weight.host_view(), pruned.view_of(expected), pattern, method);
      prune(weight.upload().dense(), pruned.dense(), {pattern, method});
      EXPECT_TRUE(pruned.device_bytes() == expected);
      EXPECT_TRUE(is_pruned(pruned.dense(), {pattern}));
      EXPECT_TRUE(method == PruneMethod::strip || is_pruned(pruned.dense().transposed(), {pattern}));
    }
  });
}

TEST_P(Weights, CompressingMatchesTheReferenceAndExpandingUndoesIt) {
  for_each_weight([](Random& random, Matrix& weight, Pattern pattern) {
    fill_pruned(weight, pattern, random, [&] { return awkward_value(random); });
    const PackedWeight packed = PackedWeight::of(weight, pattern);
    Bytes expected(packed.buffer().size());
    reference::compress(weight.host_view(), packed.view_of(expected));
    EXPECT_TRUE(packed.buffer().read() == expected);

    const Matrix expanded = like(weight, random);
    to_dense(packed.packed(), expanded.dense());
    const Bytes bytes = expanded.device_bytes();
    const View before = weight.host_view(), after = expanded.view_of(bytes);
    weight.for_each([&](auto... at) {
      const auto a = before.load<double>(at...), b = after.load<double>(at...);
      ASSERT_TRUE(a == b || (std::isnan(a) && std::isnan(b)));
    });
  });
}

TEST_P(Weights, TheFirstBadGroupIsReportedAndNothingIsWritten) {
  for_each_weight([](Random& random, Matrix& weight, Pattern pattern) {
    weight.fill([&](auto, auto, auto col) { return col % 2 == 0 || random.one_in(300) ? 1 : 0; });
    const std::int64_t first = reference::first_bad_group(weight.host_view(), pattern);
    EXPECT_EQ(is_pruned(weight.dense(), {pattern}), first == no_bad_group);

    const PackedWeight packed(weight.dense(), pattern);
    Bytes expected(packed.buffer().size(), std::byte{0x5A});
    packed.buffer().write(expected);
    try {
      compress(weight.dense(), packed.packed());
      EXPECT_EQ(first, no_bad_group);
    } catch (const PatternError& error) {
      const Position at = error.position();
      EXPECT_EQ((at.batch * weight.dense().rows + at.row) * weight.dense().cols + at.column, first);
      EXPECT_TRUE(packed.buffer().read() == expected);
    }

    const Buffer status(GetParam(), Bytes(16, std::byte{7}));
    compress_async(
        weight.dense(), packed.packed(),
        {reinterpret_cast<std::int32_t*>(status.data()), reinterpret_cast<std::int64_t*>(status.data()) + 1});
    reference::compress(weight.host_view(), packed.view_of(expected));
    EXPECT_TRUE(packed.buffer().read() == expected);
    EXPECT_EQ(load_real<double>(status.read().data(), Type::int32, 0), first != no_bad_group);
    EXPECT_EQ(load_real<double>(status.read().data(), Type::int64, 1), first);
  });
}

INSTANTIATE_TEST_SUITE_P(Cpu, Weights, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, Weights, testing::Values(gpu()));

}  // namespace
}  // namespace spmul::test
