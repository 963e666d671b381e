// Converting rows to 8 bits: the meaning on each device, in every layout, and the arguments' checks.
#include "core/structured/row_quantization.hpp"
#include "spmul/quantize.hpp"
#include "support/matrix.hpp"

namespace spmul::test {
namespace {

class QuantizeRows : public DeviceTest {};

/// One element at a time, in the plainest order.
void quantize_plainly(const RowQuantization& call) {
  visit_types(call, [&]<class Wide, class Narrow>() {
    for (std::int64_t index = 0; index < call.x.batches * call.x.rows; ++index) {
      const std::int64_t batch = index / call.x.rows, row = index % call.x.rows;
      std::uint32_t largest = 0;
      for (int col = 0; col < call.x.cols; ++col) {
        largest = std::max(largest, magnitude_key(call.x.at<Wide>(batch, row, col)));
      }
      const float scale = call.scales.at<float>(batch, row, 0) = row_scale<Wide, Narrow>(largest);
      for (int col = 0; col < call.x.cols; ++col) {
        call.quantized.at<Narrow>(batch, row, col) =
            quantize_value<Narrow>(call.x.at<Wide>(batch, row, col), 1 / scale);
      }
    }
  });
}

TEST_P(QuantizeRows, EveryLayoutGivesTheSameBitsAndNothingElseIsWritten) {
  for (std::uint32_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Random random(seed);
    const auto layout = [&] { return static_cast<Layout>(random.between(0, 4)); };
    const bool is_long = random.one_in(10);
    const Shape shape{random.between(0, is_long ? 3 : 70), random.between(0, is_long ? 20000 : 100),
                      random.pick({1, 3})};
    Matrix x(GetParam(), random.pick({Type::fp16, Type::bf16, Type::fp32}), shape, layout());
    Matrix quantized(GetParam(), random.pick({Type::int8, Type::fp8_e4m3, Type::fp8_e5m2}), shape, layout());
    Matrix scales(GetParam(), Type::fp32, {shape.rows, 1, shape.batches}, layout());
    x.fill([&](auto, auto row, auto) { return static_cast<double>(row % 7) * random.real(); });

    const Bytes values = quantized.host_bytes(), factors = scales.host_bytes();
    quantize_plainly({x.host_view(), quantized.view_of(values), scales.view_of(factors)});
    quantize_rows(x.dense(), quantized.upload().dense(), scales.upload().dense());
    EXPECT_TRUE(quantized.device_bytes() == values);
    EXPECT_TRUE(scales.device_bytes() == factors);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, QuantizeRows, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, QuantizeRows, testing::Values(gpu()));

TEST(QuantizeRowsArguments, AWrongOneIsNamedBeforeAnythingIsWritten) {
  Matrix input(host, Type::fp32, {2, 8}), output(host, Type::int8, {2, 8}), factors(host, Type::fp32, {2, 1});
  const Dense x = input.fill([](auto...) { return 1; }).dense();
  const Dense quantized = output.upload().dense(), scales = factors.upload().dense();
  const auto with = [](Dense matrix, auto field, auto value) {
    matrix.*field = value;
    return matrix;
  };
  const auto expect_refused = [&](const Dense& from, const Dense& to, const Dense& by, std::string_view text) {
    EXPECT_THROW(quantize_rows(from, to, by), Error) << text;
    EXPECT_NE(std::string_view(spmul_last_error()).find(text), std::string_view::npos) << spmul_last_error();
    EXPECT_TRUE(output.device_bytes() == output.host_bytes() && factors.device_bytes() == factors.host_bytes());
  };
  expect_refused(with(x, &Dense::type, Type::int32), quantized, scales, "x has type");
  expect_refused(x, with(quantized, &Dense::type, Type::uint8), scales, "quantized has type");
  expect_refused(x, quantized, with(scales, &Dense::type, Type::fp16), "scales has type");
  expect_refused(x, with(quantized, &Dense::cols, 7), scales, "quantized is");
  expect_refused(x, quantized, with(scales, &Dense::rows, 1), "scales is");
  expect_refused(x, with(quantized, &Dense::bytes, 15), scales, "quantized");
  expect_refused(x, with(quantized, &Dense::data, x.data), scales, "overlap");
  EXPECT_EQ(spmul_quantize_rows(nullptr, nullptr, nullptr, nullptr), static_cast<spmul_status>(Status::argument));
}

}  // namespace
}  // namespace spmul::test
