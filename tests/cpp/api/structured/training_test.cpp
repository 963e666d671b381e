// Packing under a mask, transposing and masking: each device against the reference, bit for bit.
#include "spmul/training.hpp"

#include "reference/structured/backend.hpp"
#include "support/fuzz.hpp"
#include "support/matrix.hpp"

namespace spmul::test {
namespace {

/// A packed weight on the device, beside what the reference writes to a copy of it.
struct Twin {
  PackedWeight weight;
  Bytes expected;

  explicit Twin(const Dense& dense) : weight(dense), expected(weight.buffer().size(), std::byte{0x5A}) {
    weight.buffer().write(expected);
  }

  TwoFour on_host(bool is_written) {
    TwoFour view{weight.view_of(expected)};
    if (!is_written) view.data = nullptr;
    return view;
  }
  [[nodiscard]] std::optional<Packed> on_device(bool is_written) const {
    return is_written ? std::optional(weight.packed()) : std::nullopt;
  }
  [[nodiscard]] bool agrees() const { return weight.buffer().read() == expected; }
};

class Training : public DeviceTest {
 protected:
  /// Calls body(random, weight, mask). A mask is 2:4 both ways, with some gaps, but for the strays that half have.
  template <class Body>
  static void for_each_weight(Body body) {
    fuzz(60, [&](int seed) {
      Random random(seed);
      const Type type = random.pick({Type::fp16, Type::bf16, Type::fp32});
      const Shape shape{random.pick({0, 1, 7, 64, 130, 136, 200}), random.pick({1, 6, 64, 72, 133, 264}),
                        random.pick({1, 1, 2})};
      SCOPED_TRACE(concat(type, ' ', shape.rows, " x ", shape.cols));
      Matrix weight(GetParam(), type, shape, draw_layout(random));
      weight.fill([&](auto...) {
        return random.one_in(20) ? random.pick<double>({0, -0.0, INFINITY, 1e-7}) : 100 * random.real();
      });
      Matrix scores(host, Type::fp32, shape), mask(GetParam(), Type::boolean, shape, draw_layout(random));
      const View kept = scores.fill([&](auto...) { return random.real(); }).host_view();
      reference::prune(kept, kept, Pattern::two_of_four, PruneMethod::tile);
      const int strays = random.pick({0, 0, 1, 2});
      mask.for_each([&](auto... at) {
        const bool is_kept = kept.at<float>(at...) != 0 ? !random.one_in(8) : strays == 1 && random.one_in(3000);
        mask.host_view().at<std::uint8_t>(at...) = is_kept ? random.pick({1, 1, 2, 128}) : 0;
      });
      if (strays == 2)
        mask.for_each([&](auto b, auto r, auto c) { mask.host_view().at<std::uint8_t>(b, r, c) = c % 2; });
      body(random, weight, mask.upload());
    });
  }

  static Layout draw_layout(Random& random) { return static_cast<Layout>(random.between(0, 4)); }

  static std::int32_t* flags_of(const Buffer& buffer) { return reinterpret_cast<std::int32_t*>(buffer.data()); }
  static double read_flags(const Buffer& buffer) { return load_real<double>(buffer.read().data(), Type::int32, 0); }
};

TEST_P(Training, PackingUnderAMaskMatchesTheReference) {
  int seen = 0;
  for_each_weight([&](Random& random, Matrix& weight, Matrix& mask) {
    Dense rounded = weight.dense();
    if (rounded.type == Type::fp32) rounded.type = random.pick({Type::fp32, Type::bf16, Type::fp16});
    Twin packed(rounded), transposed(rounded.transposed());
    const bool transposes = !random.one_in(4);
    const Buffer overfull(GetParam(), Bytes(4, std::byte{7}));
    std::int32_t expected = 0;
    reference::pack_both_ways(
        {weight.host_view(), mask.host_view(), {}, packed.on_host(true), transposed.on_host(transposes), &expected});
    compress_masked(weight.dense(), mask.dense(), packed.weight.packed(), transposed.on_device(transposes),
                    flags_of(overfull));
    EXPECT_TRUE(packed.agrees());
    EXPECT_TRUE(transposed.agrees());
    EXPECT_EQ(read_flags(overfull), expected);
    seen |= 1 << expected;
  });
  EXPECT_EQ(seen & 0b1101, 0b1101);
}

TEST_P(Training, TransposingMatchesTheReference) {
  for_each_weight([](Random& random, Matrix& weight, Matrix& mask) {
    Twin source(weight.dense()), transposed(weight.dense().transposed());
    reference::apply_mask(weight.host_view(), mask.host_view(), weight.host_view());
    reference::compress(weight.host_view(), source.on_host(true));
    source.weight.buffer().write(source.expected);
    const bool transposes = !random.one_in(4);
    const Buffer overfull(GetParam(), Bytes(4, std::byte{7}));
    std::int32_t expected = 0;
    reference::pack_both_ways(
        {{}, {}, source.on_host(true), source.on_host(false), transposed.on_host(transposes), &expected});
    transpose(source.weight.packed(), transposed.on_device(transposes), flags_of(overfull));
    EXPECT_TRUE(transposed.agrees());
    EXPECT_EQ(read_flags(overfull), expected);
  });
}

TEST_P(Training, MaskingMatchesTheReference) {
  for_each_weight([](Random& random, Matrix& weight, Matrix& mask) {
    const Dense dense = weight.dense();
    Matrix other(GetParam(), dense.type, {dense.rows, dense.cols, dense.batches}, draw_layout(random));
    const Matrix& masked = random.one_in(2) ? weight : other.upload();
    const Bytes expected = masked.host_bytes();
    reference::apply_mask(weight.host_view(), mask.host_view(), masked.view_of(expected));
    apply_mask(dense, mask.dense(), masked.dense());
    EXPECT_TRUE(masked.device_bytes() == expected);
  });
}

TEST_P(Training, OperandsThatDoNotFitAreRefused) {
  const Matrix weight(GetParam(), Type::bf16, {8, 16}), mask(GetParam(), Type::boolean, {8, 16});
  const Matrix other(GetParam(), Type::fp16, {8, 16}), square(GetParam(), Type::bf16, {8, 8});
  const PackedWeight plain(weight.dense()), levels(weight.dense(), Pattern::two_of_four, 4), half(other.dense()),
      symmetric(square.dense());
  const Buffer overfull(GetParam(), 4);
  std::int32_t* flags = flags_of(overfull);
  EXPECT_THROW(compress_masked(weight.dense(), weight.dense(), plain.packed(), {}, flags), Error);
  EXPECT_THROW(compress_masked(weight.dense(), mask.dense().transposed(), plain.packed(), {}, flags), Error);
  EXPECT_THROW(compress_masked(weight.dense(), mask.dense(), half.packed(), {}, flags), Error);
  EXPECT_THROW(compress_masked(weight.dense(), mask.dense(), levels.packed(), {}, flags), Error);
  EXPECT_THROW(compress_masked(weight.dense(), mask.dense(), plain.packed(), {}, nullptr), Error);
  EXPECT_THROW(transpose(plain.packed(), symmetric.packed(), flags), Error);
  EXPECT_THROW(transpose(symmetric.packed(), symmetric.packed(), flags), Error);
  EXPECT_THROW(apply_mask(weight.dense(), mask.dense(), other.dense()), Error);
}

INSTANTIATE_TEST_SUITE_P(Cpu, Training, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, Training, testing::Values(gpu()));

TEST(Transpose, AnEmptyWeightTakesNoTimeHoweverLongItsOtherAxes) {
  constexpr std::int64_t longest = api::largest_dimension;
  std::int32_t overfull = 7;
  transpose({nullptr, 0, Type::bf16, host, longest, 0, Pattern::two_of_four, longest}, {}, &overfull);
  EXPECT_EQ(overfull, 0);
}

}  // namespace
}  // namespace spmul::test
