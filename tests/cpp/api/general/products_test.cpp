// Every product and conversion, on each device, against exact arithmetic.
#include <limits>

#include "api/general/entries.hpp"
#include "core/general/types.hpp"

namespace spmul::test {
namespace {

constexpr std::array sum_types{Type::int32, Type::int64, Type::fp32, Type::fp64, Type::complex64, Type::complex128};

class GeneralProducts : public DeviceTest {
 protected:
  Device device = GetParam();
  Random random{1};

  Type any_type() { return general_types.at(random.between(0, general_types.size() - 1)); }
  Layout any_layout() { return static_cast<Layout>(random.between(0, 4)); }
  Operation any_operation() { return static_cast<Operation>(random.between(0, 3)); }

  Entries dense_entries(Type type, Shape shape) {
    return full(shape, [&] { return random.one_in(5) ? 0 : small_number(random, type); });
  }

  /// With empty rows, perhaps no entries at all, and perhaps one row much longer than the rest.
  Entries awkward_entries(Type type, Shape shape) {
    const int usual = random.pick({0, 1, 3, 10}), long_row = random.between(0, 2 * shape.rows);
    return random_entries(random, type, shape, [&](std::int64_t row) {
      return row == long_row ? 2 * static_cast<int>(shape.cols) : random.between(0, usual);
    });
  }

  /// An operand that is `entries` once its operation has been applied.
  struct Stored {
    Entries entries;
    std::shared_ptr<Matrix> memory;
    Operand operand;
  };

  Stored store(Type type, Shape shape, bool is_sparse) {
    const Operation operation = any_operation();
    const Entries entries = is_sparse ? awkward_entries(type, shape) : dense_entries(type, shape);
    if (is_sparse) {
      const SparseMatrix matrix = make_sparse(device, type, entries.with(operation), Format::pick(random));
      return {entries.as(type), nullptr, {matrix, operation}};
    }
    const auto matrix = std::make_shared<Matrix>(make_dense(device, type, entries.with(operation), any_layout()));
    return {entries, matrix, {matrix->dense(), operation}};
  }

  void check_dense_result(const Operand& a, const Operand& b, Type type, const Entries& expected) {
    const Matrix d = make_dense(device, type, dense_entries(type, {expected.rows, expected.cols}), any_layout());
    multiply(a, b, d.dense());
    EXPECT_TRUE(holds(d, expected));
  }

  void check_sparse_product(Type type, const Entries& a, const Entries& b, std::size_t scratch_bytes = 0) {
    const SparseMatrix product = multiply_to_sparse(make_sparse(device, type, a), make_sparse(device, type, b),
                                                    {.scratch_bytes = scratch_bytes});
    EXPECT_TRUE(holds(product, a.as(type) * b.as(type))) << concat(type);
  }
};

TEST_P(GeneralProducts, TableOfTypesByLayoutByProduct) {
  for (const Type left : general_types) {
    for (const auto layout : {spmul::Layout::csr, spmul::Layout::csc, spmul::Layout::coo}) {
      const Entries a = random_entries(random, left, {7, 7}, [](auto row) { return row; });
      const SparseMatrix sparse = make_sparse(device, left, a, {layout});
      for (const Type right : general_types) {
        SCOPED_TRACE(concat(left, " by ", right, " in layout ", static_cast<int>(layout)));
        const Type type = promote_types(left, right);
        const Entries x = dense_entries(right, {7, 1}), b = dense_entries(right, {7, 7});
        const Matrix vector = make_dense(device, right, x), matrix = make_dense(device, right, b);
        check_dense_result(sparse, vector.dense(), type, a.as(left) * x);
        check_dense_result(sparse, matrix.dense(), type, a.as(left) * b);
        check_dense_result(matrix.dense(), sparse, type, b * a.as(left));
        const SparseMatrix product = multiply_to_sparse(sparse, make_sparse(device, right, b.nonzeros(), {layout}));
        ASSERT_EQ(product.type(), type);
        ASSERT_TRUE(holds(product, a.as(left) * b.nonzeros(), {layout}));
      }
    }
  }
}

TEST_P(GeneralProducts, RandomCalls) {
  for (int seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random = Random(seed);
    const auto any_size = [&] { return random.pick({0, 1, 2, 3, 8, 16, 33, 70}); };
    const int m = any_size(), k = any_size(), n = any_size(), dense_factor = random.between(0, 2);
    const Type a_type = any_type(), b_type = random.one_in(2) ? a_type : any_type();
    const Type type = promote_types(a_type, b_type);
    const bool has_c = random.one_in(2), c_is_sparse = random.one_in(2);
    const Stored a = store(a_type, {m, k}, dense_factor != 0), b = store(b_type, {k, n}, dense_factor != 1);
    const Stored c = store(type, {m, n}, c_is_sparse);

    const auto scalar = [&](Number value) { return is_complex(type) ? Scalar(value) : static_cast<int>(value.real()); };
    const Number alpha = random.one_in(2) ? 1 : small_number(random, type), beta = small_number(random, type);
    const GeneralOptions options{.alpha = scalar(alpha), .beta = has_c ? scalar(beta) : 0, .c = c.operand};
    Entries expected = alpha * (a.entries * b.entries);
    if (has_c) expected = expected + beta * c.entries;

    const Matrix d = make_dense(device, type, dense_entries(type, {m, n}), any_layout());
    multiply(a.operand, b.operand, d.dense(), options);
    EXPECT_TRUE(holds(d, expected));
    const bool keeps_zeros = dense_factor == 2 && (!has_c || c_is_sparse);
    EXPECT_TRUE(holds(multiply_to_sparse(a.operand, b.operand, options),
                      keeps_zeros ? expected : expected.as(type).nonzeros(), Format::pick(random)));
  }
}

TEST_P(GeneralProducts, RandomConversions) {
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random = Random(seed);
    const Type type = any_type();
    const Shape shape{random.pick({0, 1, 5, 64, 130}), random.pick({0, 1, 5, 64, 600})};
    const Entries loose = awkward_entries(type, shape), entries = loose.as(type);
    const Operation operation = any_operation();
    const SparseMatrix matrix = make_sparse(device, type, random.one_in(2) ? loose : entries, Format::pick(random));
    EXPECT_TRUE(holds(matrix.view(operation), entries.with(operation), Format::pick(random)));

    Matrix dense(device, random.one_in(2) ? type : promote_types(type, any_type()), shape, any_layout());
    matrix.to_dense(dense.upload().dense());
    EXPECT_TRUE(holds(dense, entries));
    EXPECT_TRUE(holds(SparseMatrix(dense.dense()), entries.nonzeros()));
  }
}

/// Rows on both sides of each length at which a kernel shares a row among more threads or blocks.
TEST_P(GeneralProducts, RowsOfEveryLengthTimesDense) {
  constexpr std::array lengths{9000, 0, 1, 33, 2100, 2100, 0, 70, 300, 1100, 5, 1900};
  for (const Type type : general_types) {
    const Entries entries = random_entries(random, type, {400, 12'000}, [&](std::int64_t row) {
      return row == 399 ? 2500 : row % 20 == 0 && row < 240 ? lengths.at(row / 20) : random.between(0, 2);
    });
    const SparseMatrix a = make_sparse(device, type, entries);
    for (const int cols : {1, type == Type::fp32 ? 136 : random.pick({2, 8, 11})}) {
      SCOPED_TRACE(concat(type, " with ", cols, " columns"));
      const Entries b = dense_entries(type, {12'000, cols}), c = dense_entries(type, {400, cols});
      const Matrix dense = make_dense(device, type, b, any_layout()), d = make_dense(device, type, c, any_layout());
      const Entries product = entries.as(type) * b;
      multiply(a, dense.dense(), d.dense(), {.beta = 1});
      EXPECT_TRUE(holds(d, product + c));
      check_dense_result(a, dense.dense(), type, product);
    }
  }
}

TEST_P(GeneralProducts, MoreColumnsThanOneLaunchTakes) {
  const Entries a{2, 3, {{0, 0, 2}, {0, 2, 3}, {1, 1, -1}}}, b = dense_entries(Type::fp32, {3, 66'001});
  const Matrix dense = make_dense(device, Type::fp32, b);
  check_dense_result(make_sparse(device, Type::fp32, a), dense.dense(), Type::fp32, a * b);
}

/// Narrow, middling and wide results, whose columns a GPU collects in different ways, with few repeats and with many.
TEST_P(GeneralProducts, RowsOfEveryLengthTimesSparse) {
  constexpr std::array lengths{0, 1, 2, 5, 9, 30, 45, 80, 200, 400, 900};
  int turn = 0;
  for (const int cols : {40, 3000, 200'000, 2'000'000'000}) {
    for (const int spread : {1, 400}) {
      SCOPED_TRACE(concat(cols, " columns, of which every ", spread, " is used"));
      const Type type = sum_types.at(turn++ % sum_types.size());
      const Entries a =
          random_entries(random, type, {33, 2000}, [&](auto row) { return lengths.at(row % lengths.size()); });
      Entries b = random_entries(random, type, {2000, cols}, [&](auto) { return random.between(0, 20); });
      for (Entry& entry : b.list) entry.col = spread == 1 ? entry.col : entry.col % 1500 * spread % cols;
      check_sparse_product(type, a, b);
    }
  }
}

TEST_P(GeneralProducts, HugeRowsWithinAnyBudget) {
  for (const int cols : {1, 5000, 1'000'000}) {
    const Type type = cols == 1 ? Type::int32 : cols == 5000 ? Type::complex64 : Type::fp64;
    const Entries a = random_entries(random, type, {9, 30'000}, [](auto row) { return row % 4 == 0 ? 12'000 : row; });
    Entries b =
        random_entries(random, type, {30'000, cols}, [&](auto row) { return row == 7 ? 6000 : random.between(0, 3); });
    for (const std::size_t scratch_bytes : {1, 1 << 20, 0}) {
      SCOPED_TRACE(concat(cols, " columns in ", scratch_bytes, " bytes"));
      check_sparse_product(type, a + Entries{9, 30'000, {{2, 7, 1}}}, b, scratch_bytes);
    }
  }
}

/// Each of a GPU's ways of using shared memory, on as little data as reaches it, since racecheck is slow.
TEST_P(GeneralProducts, EveryKernelInBrief) {
  const auto rows_of = [&](Type type, std::vector<int> lengths, int cols) {
    return random_entries(random, type, {std::ssize(lengths), cols}, [&](auto row) { return lengths[row]; });
  };
  for (const Type type : {Type::boolean, Type::fp16, Type::fp32, Type::complex128}) {
    const Entries a = rows_of(type, {2, 0, 5, 1, 1, 3, 3, 2, 7, 1000, 40, 4000}, 3000).as(type);
    for (const int cols : {1, 3}) {
      const Entries b = dense_entries(type, {3000, cols});
      check_dense_result(make_sparse(device, type, a), make_dense(device, type, b).dense(), type, a * b);
    }
  }
  for (const int cols : {200, 200'000, 2'000'000}) {
    const Entries b = random_entries(random, Type::fp32, {1000, cols}, [](auto) { return 12; });
    Entries repeating = b;
    for (Entry& entry : repeating.list) entry.col = entry.col % 150 * (cols / 150);
    const Entries a = rows_of(Type::fp32, {1, 2, 4, 20, 30, 60, 120}, 1000);
    check_sparse_product(Type::fp32, a, repeating);
    check_sparse_product(Type::fp32, a + Entries{7, 1000, rows_of(Type::fp32, {700}, 1000).list}, b);
  }
}

TEST_P(GeneralProducts, IntegersWrapAndKeepAllTheirBits) {
  const std::array<std::uint64_t, 2> values{0xfedcba9876543211, 0x8000000000000003};
  const Buffer memory(device, std::as_bytes(std::span(values))), sum(device, sizeof(std::uint64_t));
  const Dense row = Dense::row_major(memory.data(), memory.size(), Type::int64, 1, 2, device);
  const std::uint64_t expected = (values[0] * values[0] + values[1] * values[1]) * values[1];
  const SparseMatrix a(row);
  for (const Operand& b : {Operand(row.transposed()), Operand(a.transposed())}) {
    multiply(a, b, Dense::row_major(sum.data(), sum.size(), Type::int64, 1, 1, device), {.alpha = values[1]});
    EXPECT_EQ(std::memcmp(sum.read().data(), &expected, sizeof(expected)), 0);
  }
}

TEST_P(GeneralProducts, BoolIsOrOfAndsUnlessAnotherTypeIsNamed) {
  const Entries row = full({1, 256}, [] { return 1.0; });
  const SparseMatrix a = make_sparse(device, Type::boolean, row);
  const Buffer twos(device, Bytes(256 * 8, std::byte{2}));
  const Dense b = Dense::row_major(twos.data(), twos.size(), Type::boolean, 256, 8, device);
  check_dense_result(a, b, Type::boolean, full({1, 8}, [] { return 1.0; }));
  check_dense_result(a, b, Type::int64, full({1, 8}, [] { return 256.0; }));
  EXPECT_TRUE(holds(multiply_to_sparse(a, b, {.compute_type = Type::int64}), full({1, 8}, [] { return 256.0; })));
  EXPECT_TRUE(holds(multiply_to_sparse(a, a.transposed(), {.compute_type = Type::int64}), {1, 1, {{0, 0, 256}}}));
}

TEST_P(GeneralProducts, SumsAreAsWideAsTheResult) {
  const Entries row{1, 2, {{0, 0, 300}, {0, 1, 400}}}, square{1, 1, {{0, 0, 250'000}}};
  const SparseMatrix a = make_sparse(device, Type::uint16, row);
  for (const Type type : {Type::int32, Type::uint64, Type::fp32, Type::complex128}) {
    check_dense_result(a, a.transposed(), type, square);
    EXPECT_TRUE(holds(multiply_to_sparse(a, a.transposed(), {.result_type = type}), square));
  }
  const GeneralOptions narrow{.compute_type = Type::uint16, .result_type = Type::int64};
  EXPECT_TRUE(holds(multiply_to_sparse(a, a.transposed(), narrow), {1, 1, {{0, 0, 250'000 % 65'536}}}));
}

TEST_P(GeneralProducts, InfinityMeetsOnlyStoredEntries) {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  const SparseMatrix a = make_sparse(device, Type::fp32, {3, 2, {{0, 1, 2}, {2, 0, 1}}});
  for (const int cols : {1, 4}) {
    const Matrix b = make_dense(device, Type::fp32, {2, cols, {{0, 0, infinity}, {1, 0, 3}}});
    Matrix d(device, Type::fp32, {3, cols});  // All NaN, which a beta of zero must not read.
    multiply(a, b.dense(), d.upload().dense());
    EXPECT_TRUE(holds(d, {3, cols, {{0, 0, 6}, {2, 0, infinity}}}));
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, GeneralProducts, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, GeneralProducts, testing::Values(gpu()));

}  // namespace
}  // namespace spmul::test
