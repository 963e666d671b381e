// Bad arguments to the C interface: a status, a message that names them, and nothing written.
#include "support/matrix.hpp"

namespace spmul::test {
namespace {

/// A good call, for a test to spoil.
struct Call {
  Matrix weight_values{host, Type::fp16, {24, 40}}, x_values{host, Type::fp16, {5, 40}},
      out_values{host, Type::fp16, {5, 24}};
  PackedWeight storage = PackedWeight::of(weight_values.fill([](auto, auto, auto col) { return col % 2; }));
  spmul_packed packed = *detail::to_c(storage.packed()).value;
  spmul_dense weight = to_c(weight_values), x = to_c(x_values.upload()), out = to_c(out_values.upload());
  spmul_dense bias = to_c(weight_values);
  spmul_multiply_options options = spmul_multiply_defaults();

  static spmul_dense to_c(const Matrix& matrix) { return *detail::to_c(matrix.dense()).value; }

  spmul_status linear() { return spmul_linear(&x, &packed, &out, &options); }
  [[nodiscard]] bool out_is_untouched() const { return out_values.device_bytes() == out_values.host_bytes(); }
};

TEST(Arguments, ABadProductIsNamedAndWritesNothing) {
  struct Case {
    void (*spoil)(Call&);
    spmul_status status;
    const char* words;
  };
  const std::initializer_list<Case> cases{
      {[](Call& c) { c.x.cols = 36; }, SPMUL_ERROR_ARGUMENT, "expected 40 columns"},
      {[](Call& c) { c.out.rows = 4; }, SPMUL_ERROR_ARGUMENT, "out is [4, 24]; expected [5, 24]"},
      {[](Call& c) { c.x.rows = -1; }, SPMUL_ERROR_ARGUMENT, "x is [-1, 40]"},
      {[](Call& c) { c.x.type = SPMUL_BF16; }, SPMUL_ERROR_TYPE, "x has type bf16"},
      {[](Call& c) { c.out.type = SPMUL_INT8; }, SPMUL_ERROR_TYPE, "fp16 or fp32"},
      {[](Call& c) { c.packed.pattern = SPMUL_PATTERN_1_2; }, SPMUL_ERROR_TYPE, "fp32 alone"},
      {[](Call& c) { --c.x.bytes; }, SPMUL_ERROR_ARGUMENT, "x needs 400 bytes, but its buffer has 399"},
      {[](Call& c) { --c.out.bytes; }, SPMUL_ERROR_ARGUMENT, "out needs"},
      {[](Call& c) { --c.packed.bytes; }, SPMUL_ERROR_ARGUMENT, "weight needs"},
      {[](Call& c) { c.x.data = nullptr; }, SPMUL_ERROR_ARGUMENT, "x.data is null"},
      {[](Call& c) { c.packed.data = static_cast<char*>(c.packed.data) + 8; }, SPMUL_ERROR_ARGUMENT, "aligned to 16"},
      {[](Call& c) { c.out.data = c.x.data; }, SPMUL_ERROR_ARGUMENT, "out overlaps x"},
      {[](Call& c) { c.out.row_stride = 23; }, SPMUL_ERROR_ARGUMENT, "must not overlap one another"},
      {[](Call& c) { c.x.device = {SPMUL_CUDA, 1 << 20}; }, SPMUL_ERROR_DEVICE, ""},
      {[](Call& c) { c.options.bias = &c.bias; }, SPMUL_ERROR_ARGUMENT, "bias is [24, 40]"},
      {[](Call& c) { c.options.beta = 1; }, SPMUL_ERROR_ARGUMENT, "no c"},
      {[](Call& c) { c.options.activation.kind = 99; }, SPMUL_ERROR_ARGUMENT, "activation.kind is 99"},
      {[](Call& c) { c.options.activation = {SPMUL_RELU}; }, SPMUL_ERROR_ARGUMENT, "spmul_multiply_defaults"},
      {[](Call& c) { c.options.gated = 1; }, SPMUL_ERROR_ARGUMENT, "out is [5, 24]; expected [5, 12]"},
      {[](Call& c) { c.options.gated = 1, c.packed.rows = 23; }, SPMUL_ERROR_ARGUMENT, "an even number of rows"},
      {[](Call& c) { c.options.residual_is_factor = 1; }, SPMUL_ERROR_ARGUMENT, "there is no residual"},
      {[](Call& c) { c.options.residual = &c.bias; }, SPMUL_ERROR_ARGUMENT, "residual is [24, 40]"},
      {[](Call& c) { c.options.ends = &c.bias; }, SPMUL_ERROR_TYPE, "ends has type fp16"},
      {[](Call& c) { c.options.workspace_bytes = 16; }, SPMUL_ERROR_ARGUMENT, "aligned to 16"},
      {[](Call& c) { c.options.workspace = c.x.data, c.options.workspace_bytes = 16; }, SPMUL_ERROR_ARGUMENT,
       "workspace overlaps x"},
      {[](Call& c) { c.options.workspace = c.x.data, c.options.workspace_bytes = (1ULL << 56) + 1; },
       SPMUL_ERROR_ARGUMENT, "at most 2^56"},
      {[](Call& c) { c.options.struct_size = 0; }, SPMUL_ERROR_ARGUMENT, "struct_size"},
  };
  EXPECT_EQ(Call().linear(), SPMUL_SUCCESS);
  for (const auto& [spoil, status, words] : cases) {
    Call call;
    spoil(call);
    EXPECT_EQ(call.linear(), status) << words;
    EXPECT_NE(std::string(spmul_last_error()).find(words), std::string::npos) << spmul_last_error();
    EXPECT_TRUE(call.out_is_untouched()) << words;
  }
}

TEST(Arguments, OptionsMayHaveTheSizeOfTheFirstRelease) {
  Call call;
  call.options.gated = 1;  // What follows the old struct is not the program's.
  call.options.struct_size = offsetof(spmul_multiply_options, residual);
  EXPECT_EQ(call.linear(), SPMUL_SUCCESS);
}

TEST(Arguments, BadEndsAreRefusedOnTheCpu) {
  Matrix weight(host, Type::fp16, {8, 8, 3}), x(host, Type::fp16, {5, 8}), out(host, Type::fp16, {5, 8});
  const PackedWeight packed = PackedWeight::of(weight.fill([](auto, auto, auto col) { return col % 2; }));
  for (const std::array<std::int64_t, 3> values :
       {std::array<std::int64_t, 3>{3, 2, 5}, {-1, 2, 5}, {1, 2, 6}, {1, 2, 1L << 32}}) {
    Matrix ends(host, Type::int64, {1, 3});
    ends.fill([&](auto, auto, auto group) { return values.at(group); });
    EXPECT_THROW(grouped_linear(x.upload().dense(), packed.packed(), ends.dense(), out.upload().dense()), Error);
    EXPECT_EQ(out.device_bytes(), out.host_bytes());
  }
}

TEST(Arguments, NullPointersAreErrors) {
  const Call c;
  for (const spmul_status status :
       {spmul_linear(nullptr, &c.packed, &c.out, nullptr), spmul_linear(&c.x, nullptr, &c.out, nullptr),
        spmul_matmul(&c.packed, &c.x, nullptr, nullptr), spmul_prune(&c.weight, nullptr, nullptr),
        spmul_is_pruned(&c.weight, nullptr, nullptr), spmul_compress(nullptr, &c.packed, nullptr, nullptr),
        spmul_to_dense(&c.packed, nullptr, nullptr), spmul_packed_bytes(&c.packed, nullptr),
        spmul_explain(&c.x, &c.packed, &c.out, nullptr, nullptr, 8), spmul_plan_from_json(nullptr, nullptr)}) {
    EXPECT_EQ(status, SPMUL_ERROR_ARGUMENT);
  }
}

}  // namespace
}  // namespace spmul::test
