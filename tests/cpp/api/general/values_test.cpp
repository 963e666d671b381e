// Matrices that share a pattern: lent values, sums, sampled and repeated products.
#include <deque>
#include <map>
#include <set>

#include "api/general/entries.hpp"
#include "support/fuzz.hpp"

namespace spmul::test {
namespace {

class GeneralValues : public DeviceTest {
 protected:
  Device device = GetParam();
  Random random{5};

  Entries sparse_entries(Type type, Shape shape) {
    const auto length = [&](std::int64_t row) { return row == 1 ? 3 * shape.cols : random.between(0, 4); };
    return random_entries(random, type, shape, length).as(type);
  }

  Entries dense_entries(Type type, Shape shape) {
    return full(shape, [&] { return small_number(random, type); });
  }

  /// Other values for the same places.
  Entries redrawn(Entries entries, Type type) {
    for (Entry& entry : entries.list) entry.value = small_number(random, type);
    return entries;
  }

  static Entries values_of(const Entries& sorted) {
    return full({1, std::ssize(sorted.list)}, [next = sorted.list.begin()]() mutable { return next++->value; });
  }

  /// The elements of `product` at the places of `pattern`.
  static Entries sampled(Entries pattern, const Entries& product, Type type) {
    std::map<std::pair<std::int64_t, std::int64_t>, Number> elements;
    for (const Entry& entry : product.as(type).list) elements[{entry.row, entry.col}] = entry.value;
    for (Entry& entry : pattern.list) entry.value = elements[{entry.row, entry.col}];
    return pattern;
  }

  /// The matrix, stored either way round, and perhaps over values that are lent.
  SparseMatrix held_anyhow(Type type, const Entries& sorted) {
    if (random.one_in(2)) return make_sparse(device, type, sorted, Format::pick(random));
    const SparseMatrix matrix = make_sparse(device, Type::int8, redrawn(sorted, Type::int8), Format::pick(random));
    return matrix.with_values(lent.emplace_back(make_dense(device, type, values_of(sorted))).dense());
  }

  Layout any_layout() { return static_cast<Layout>(random.between(0, 4)); }

  std::deque<Matrix> lent;
};

/// A product of real numbers by a minimum or a maximum.
Entries extreme_product(const Entries& a, const Entries& b, Semiring semiring) {
  const bool adds = semiring == Semiring::min_plus || semiring == Semiring::max_plus;
  const bool takes_min = semiring == Semiring::min_plus || semiring == Semiring::min_times;
  std::map<std::pair<std::int64_t, std::int64_t>, double> best;
  for (const Entry& left : a.list) {
    for (const Entry& right : b.list) {
      if (left.col != right.row) continue;
      const double term = (adds ? left.value + right.value : left.value * right.value).real();
      double& kept = best.try_emplace({left.row, right.col}, term).first->second;
      kept = takes_min ? std::min(kept, term) : std::max(kept, term);
    }
  }
  Entries result{a.rows, b.cols};
  for (const auto& [at, value] : best) result.list.push_back({at.first, at.second, value});
  return result;
}

Entries masked(Entries product, const Entries& mask) {
  std::set<std::pair<std::int64_t, std::int64_t>> places;
  for (const Entry& entry : mask.list) places.emplace(entry.row, entry.col);
  std::erase_if(product.list, [&](const Entry& entry) { return !places.contains({entry.row, entry.col}); });
  return product;
}

TEST_P(GeneralValues, FuzzedProductsAndSumsAreExact) {
  fuzz(150, [&](int seed) {
    random = Random(seed);
    lent.clear();
    const Type type = general_types[random.between(0, general_types.size() - 1)];
    const int m = random.between(0, 12), k = random.between(0, 20), n = random.pick({0, 1, 2, 5, 17, 70});
    SCOPED_TRACE(concat(type, ' ', m, " x ", k, " x ", n));
    const auto drawn = [&](Shape shape) {
      const int longest = random.pick({1, 4, 40});
      return random_entries(random, type, shape, [&](auto /*row*/) { return random.between(0, longest); }).as(type);
    };
    const Entries a = redrawn(drawn({m, k}), type), b = redrawn(drawn({k, n}), type), c = drawn({m, n});
    const SparseMatrix left = held_anyhow(type, a), right = held_anyhow(type, b), pattern = held_anyhow(type, c);
    const auto dense = [&](const Entries& entries) { return make_dense(device, type, entries, any_layout()); };

    EXPECT_TRUE(holds(multiply_to_sparse(left, right, {.mask = pattern}), masked(a * b, c)));
    const SparseMatrix product = multiply_to_sparse(left, right, {.one_off = random.one_in(2)});
    EXPECT_TRUE(holds(multiply_to_sparse(left, right), a * b));
    EXPECT_TRUE(holds(add(pattern, product), c + (a * b).as(type), Format::pick(random)));

    const Matrix values = make_dense(device, type, {1, pattern.entries()}), d = dense(c);
    random.one_in(2) ? sddmm(pattern, left, right, values.dense())
                     : sddmm(pattern, dense(a).dense(), dense(b).dense(), values.dense());
    EXPECT_TRUE(holds(values, values_of(sampled(c, a * b, type))));
    multiply_arrays(Arrays(device, type, a + a, Format::pick(random)).view(), dense(b).dense(), d.dense());
    EXPECT_TRUE(holds(d, (a + a).as(type) * b));

    if (type == Type::boolean || is_complex(type)) return;
    const auto semiring = static_cast<Semiring>(random.between(SPMUL_MIN_PLUS, SPMUL_MAX_TIMES));
    const Entries extremes = extreme_product(a, b, semiring);
    EXPECT_TRUE(holds(multiply_to_sparse(left, right, {.semiring = semiring}), extremes));
    EXPECT_TRUE(holds(multiply_to_sparse(left, right, {.semiring = semiring, .mask = pattern}), masked(extremes, c)));
    // With an entry in each row, no element holds the identity, which a Number cannot hold for every type.
    if (k == 0) return;
    const Entries filled =
        redrawn((a + random_entries(random, type, {m, k}, [](auto /*row*/) { return 1; })).as(type), type);
    const Entries x = dense_entries(type, {k, n});
    multiply(held_anyhow(type, filled), dense(x).dense(), d.dense(), {.semiring = semiring});
    EXPECT_TRUE(holds(d, extreme_product(filled, x, semiring)));
  });
}

TEST_P(GeneralValues, LentValuesAreReadByEachCall) {
  for (const Type type : general_types) {
    const Entries pattern = sparse_entries(Type::int8, {9, 12}), x = dense_entries(type, {9, 3});
    const Entries first = redrawn(pattern, type), second = redrawn(pattern, type);
    const Matrix values = make_dense(device, type, values_of(first));
    const SparseMatrix matrix =
        make_sparse(device, Type::int8, pattern, Format::pick(random)).with_values(values.dense());
    const auto check = [&](const Entries& expected) {
      EXPECT_TRUE(holds(matrix, expected, {spmul::Layout::csc}));
      const Matrix y = make_dense(device, type, {12, 3});
      multiply(matrix.adjoint(), make_dense(device, type, x).dense(), y.dense());
      EXPECT_TRUE(holds(y, expected.with(Operation::adjoint) * x)) << concat(type);
    };
    check(first);
    const SparseMatrix copy = scale(matrix, {});
    make_sparse(device, type, second).get_values(values.dense());
    check(second);
    EXPECT_TRUE(holds(copy, first));
  }
}

TEST_P(GeneralValues, SampledProductsOfEveryTypeAndDepth) {
  const Entries pattern = sparse_entries(Type::int8, {5, 300});
  const SparseMatrix matrix = make_sparse(device, Type::int8, pattern, {spmul::Layout::csc});
  for (const Type type : general_types) {
    for (const int depth : {0, 1, 8, 21, 136}) {
      const Entries a = dense_entries(type, {5, depth}), b = dense_entries(type, {depth, 300});
      const Matrix values = make_dense(device, type, {1, matrix.entries()});
      const Layout layout = any_layout();
      sddmm(matrix, make_dense(device, type, a).dense(), make_dense(device, type, b, layout).dense(), values.dense());
      EXPECT_TRUE(holds(values, values_of(sampled(pattern, a * b, type)))) << concat(type, ", depth ", depth);
    }
    const Entries a = sparse_entries(type, {5, 200}), b = sparse_entries(type, {300, 200}).with(Operation::transpose);
    const Matrix values = make_dense(device, type, {1, matrix.entries()});
    sddmm(matrix, make_sparse(device, type, a), make_sparse(device, type, b), values.dense());
    EXPECT_TRUE(holds(values, values_of(sampled(pattern, a * b, type)))) << concat(type);
  }
}

TEST_P(GeneralValues, ARepeatedProductSharesItsPattern) {
  for (const Type type : {Type::boolean, Type::int16, Type::fp32, Type::complex128}) {
    const Entries a = sparse_entries(type, {30, 40}), b = sparse_entries(type, {40, 50}), other = redrawn(a, type);
    const SparseMatrix left = make_sparse(device, type, a), right = make_sparse(device, type, b);
    EXPECT_TRUE(holds(multiply_to_sparse(left, right, {.one_off = true}), a * b));
    const std::size_t with_forms = left.bytes();
    const SparseMatrix first = multiply_to_sparse(left, right);
    EXPECT_GT(left.bytes(), with_forms);

    const Matrix values = make_dense(device, type, values_of(other));
    const std::size_t before = first.bytes();
    const SparseMatrix second = multiply_to_sparse(left.with_values(values.dense()), right);
    EXPECT_TRUE(holds(second, other * b, {spmul::Layout::csc}));
    EXPECT_GT(first.bytes(), before) << "the transpose that the second made is the first's too";
    EXPECT_TRUE(holds(first, a * b));
  }
}

TEST_P(GeneralValues, AChainOfPowersKeepsOnlyItsLastFewPatterns) {
  const SparseMatrix a = make_sparse(device, Type::fp32, identity(100));
  SparseMatrix power = a;
  const auto bytes_after = [&](int steps) {
    for (int step = 0; step < steps; ++step) power = multiply_to_sparse(power, a);
    return a.bytes();
  };
  const std::size_t soon = bytes_after(6);
  EXPECT_EQ(bytes_after(20), soon);
}

TEST_P(GeneralValues, SumsAndMultiples) {
  const Entries a = sparse_entries(Type::complex64, {9, 12}), b = sparse_entries(Type::int8, {12, 9});
  const SparseMatrix left = make_sparse(device, Type::complex64, a), right = make_sparse(device, Type::int8, b);
  EXPECT_TRUE(holds(add(left.adjoint(), right, {.alpha = 2, .beta = -1}), 2.0 * a.with(Operation::adjoint) + -1.0 * b));
  const SparseMatrix half = scale(right.transposed(), {.alpha = 0.5});
  EXPECT_EQ(half.type(), Type::fp64);
  EXPECT_TRUE(holds(half, 0.5 * b.with(Operation::transpose)));
  EXPECT_TRUE(is_refused(Status::argument, "expected one shape", [&] { (void)add(left, right); }));
  EXPECT_TRUE(is_refused(Status::type, "same-kind", [&] { (void)scale(left, {.result_type = Type::fp32}); }));
}

TEST_P(GeneralValues, TheCallersArraysAreMultipliedAsTheyAre) {
  for (int trial = 0; trial < 60; ++trial) {
    const Type type = random.pick({Type::bf16, Type::int64, Type::fp32, Type::complex128});
    const Entries a = random_entries(random, type, {9, 12}, [&](auto /*row*/) { return random.between(0, 9); });
    const Entries x = dense_entries(type, {12, random.pick({1, 3})});
    const Matrix y = make_dense(device, type, dense_entries(type, {9, x.cols}), static_cast<Layout>(trial % 5));
    multiply_arrays(Arrays(device, type, a, Format::pick(random)).view(), make_dense(device, type, x).dense(),
                    y.dense());
    EXPECT_TRUE(holds(y, a * x)) << trial;
  }
}

TEST_P(GeneralValues, TheCallersArraysMultiplyAVectorWithRowsOfAnyLength) {
  constexpr int rows = 20000;
  const Entries x = dense_entries(Type::fp64, {50, 1});
  const std::function<int(std::int64_t)> lengths[] = {[](auto row) { return row % 3; },
                                                      [](auto row) { return row == 7 ? 20001 : row % 10; }};
  for (const auto& length : lengths) {
    const Entries a = random_entries(random, Type::fp64, {rows, x.rows}, length), expected = a * x;
    for (const spmul::Layout layout : {spmul::Layout::csr, spmul::Layout::csc, spmul::Layout::coo}) {
      for (const Format format : {Format{layout, Type::int32, 0}, Format{layout, Type::int64, 1}}) {
        const Matrix y = make_dense(device, Type::fp64, dense_entries(Type::fp64, {rows, 1}));
        multiply_arrays(Arrays(device, Type::fp64, a, format).view(), make_dense(device, Type::fp64, x).dense(),
                        y.dense());
        EXPECT_TRUE(holds(y, expected));
      }
    }
  }
}

TEST_P(GeneralValues, BadArgumentsAreRefused) {
  const SparseMatrix a = make_sparse(device, Type::fp32, identity(3)), wide = make_sparse(device, Type::fp32, {3, 4});
  const Matrix values = make_dense(device, Type::fp32, {3, 1}), x = make_dense(device, Type::fp32, {3, 1});
  const Matrix square = make_dense(device, Type::fp32, {3, 3});
  const auto refuses = [](std::string_view text, const std::function<void()>& call) {
    EXPECT_TRUE(is_refused(Status::argument, text, call));
  };
  refuses("expected a vector of 3", [&] { (void)a.with_values(square.dense()); });
  refuses("d overlaps a", [&] { multiply(a.with_values(values.dense()), x.dense(), values.dense()); });
  refuses("both or neither", [&] { sddmm(a, a, square.dense(), values.dense()); });
  refuses("pattern is [3, 4]", [&] { sddmm(wide, square.dense(), square.dense(), values.dense()); });
  refuses("the mask is [3, 4]", [&] { (void)multiply_to_sparse(a, a, {.mask = wide}); });
  refuses("two sparse factors", [&] { (void)multiply_to_sparse(a, square.dense(), {.mask = a}); });
  refuses("cannot be scaled", [&] { (void)multiply_to_sparse(a, a, {.alpha = 2, .semiring = Semiring::min_plus}); });
  refuses("needs a dense result", [&] { (void)multiply_to_sparse(a, x.dense(), {.semiring = Semiring::min_plus}); });
  refuses("options.semiring is 9", [&] { (void)multiply_to_sparse(a, a, {.semiring = Semiring{9}}); });
}

INSTANTIATE_TEST_SUITE_P(Cpu, GeneralValues, testing::Values(host));
INSTANTIATE_TEST_SUITE_P(Gpu, GeneralValues, testing::Values(gpu()));

}  // namespace
}  // namespace spmul::test
