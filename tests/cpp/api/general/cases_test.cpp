// Faults that users met in other libraries.
#include "api/general/entries.hpp"

namespace spmul::test {
namespace {

using namespace std::complex_literals;

constexpr Format csc{spmul::Layout::csc};

Entries ones(std::int64_t rows, std::int64_t cols) {
  return full({rows, cols}, [] { return 1.0; });
}

class GeneralCases : public DeviceTest {
 protected:
  Device device = GetParam();
};

TEST_P(GeneralCases, IntegerMatrixTimesFloatVector) {
  const auto a = make_sparse(device, Type::int64, {3, 3, {{0, 0, 1}, {1, 1, 2}, {2, 2, 3}}}, csc);
  const Matrix x = make_dense(device, Type::fp32, {3, 1, {{0, 0, 0.5}, {1, 0, 1}, {2, 0, 2}}});
  for (const Type type : {Type::fp64, Type::fp32}) {
    const Matrix y = make_dense(device, type, ones(3, 1));
    multiply(a, x.dense(), y.dense());
    EXPECT_TRUE(holds(y, {3, 1, {{0, 0, 0.5}, {1, 0, 2}, {2, 0, 6}}}));
  }
}

TEST_P(GeneralCases, BoolIdentitySquared) {
  const SparseMatrix a = make_sparse(device, Type::boolean, identity(8000), csc);
  const SparseMatrix squared = multiply_to_sparse(a, a),
                     as_floats = multiply_to_sparse(a, a, {.result_type = Type::fp32});
  EXPECT_EQ(squared.type(), Type::boolean);
  EXPECT_EQ(as_floats.type(), Type::fp32);
  EXPECT_TRUE(holds(squared, identity(8000), csc));
  EXPECT_TRUE(holds(as_floats, identity(8000), csc));
}

TEST_P(GeneralCases, ComplexMatrixTimesRealVector) {
  const SparseMatrix a = make_sparse(device, Type::complex128, {2, 2, {{0, 0, 1.0 + 3i}, {1, 1, 3}}});
  const Matrix x = make_dense(device, Type::fp64, {2, 1, {{0, 0, 1}, {1, 0, 2}}});
  const Matrix y = make_dense(device, Type::complex128, ones(2, 1));
  multiply(a, x.dense(), y.dense());
  EXPECT_TRUE(holds(y, {2, 1, {{0, 0, 1.0 + 3i}, {1, 0, 6}}}));
}

TEST_P(GeneralCases, OnesSquared) {
  const SparseMatrix a = make_sparse(device, Type::fp32, ones(600, 600));
  EXPECT_TRUE(holds(multiply_to_sparse(a, a), 600.0 * ones(600, 600)));
}

TEST_P(GeneralCases, ResultBeyondMemoryIsRefusedWithItsSize) {
  const SparseMatrix a = make_sparse(device, Type::fp32, ones(500'000, 1));
  EXPECT_TRUE(is_refused(Status::memory, "250000000000 entries", [&] { (void)multiply_to_sparse(a, a.transposed()); }));
  EXPECT_TRUE(holds(multiply_to_sparse(a.transposed(), a), {1, 1, {{0, 0, 500'000}}}));
}

TEST_P(GeneralCases, SameBitsEveryTime) {
  Random random(6);
  Entries entries = random_entries(random, Type::fp32, {1000, 1000}, [](auto) { return 288; });
  for (Entry& entry : entries.list) entry.value = random.real();
  const SparseMatrix a = make_sparse(device, Type::fp32, entries);
  const Matrix b = make_dense(device, Type::fp32, full({1000, 16}, [&] { return random.real(); }));
  Matrix d(device, Type::fp32, {1000, 16});
  multiply(a, b.dense(), d.upload().dense());
  const Bytes first = d.device_bytes();
  ASSERT_NE(first, d.host_bytes());
  for (int run = 1; run < 50; ++run) {
    multiply(a, b.dense(), d.upload().dense());
    ASSERT_EQ(d.device_bytes(), first);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, GeneralCases, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, GeneralCases, testing::Values(gpu()));

}  // namespace
}  // namespace spmul::test
