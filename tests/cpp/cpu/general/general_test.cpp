// The CPU's general sparse back end against the reference, for each instruction set that this processor has.
#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <vector>

#include "cpu/each_set.hpp"
#include "cpu/general/backend.hpp"
#include "cpu/general/pieces.hpp"
#include "cpu/threads.hpp"
#include "reference/general/backend.hpp"

namespace spmul::test {
namespace {

using namespace general;
using Bytes = std::vector<std::uint8_t>;

constexpr std::array types{Type::boolean, Type::int8, Type::uint16, Type::int32,     Type::uint64,    Type::fp16,
                           Type::bf16,    Type::fp32, Type::fp64,   Type::complex64, Type::complex128};
constexpr std::size_t ample_scratch = 256 << 20;

const Backend& tested() { return cpu::general_backend(); }
const reference::GeneralBackend oracle;
Context context() { return {{}, tested().allocator({})}; }

Bytes bytes_of(const Csr& matrix) {
  Bytes all;
  const auto append = [&](const void* data, std::int64_t size) {
    all.insert(all.end(), static_cast<const std::uint8_t*>(data), static_cast<const std::uint8_t*>(data) + size);
  };
  append(matrix.offsets, (matrix.rows + 1) * 8);
  append(matrix.columns, matrix.entries * 4);
  append(matrix.values, matrix.entries * size_of(matrix.type));
  return all;
}

void expect_same(const OwnedCsr& found, const OwnedCsr& expected) {
  EXPECT_TRUE(bytes_of(found.view()) == bytes_of(expected.view()));
}

class CpuGeneral : public EachSet {
 protected:
  /// Small whole numbers, whose sums are exact in any order; or else fractions, which show the order.
  Bytes random_values(Type type, std::int64_t count, bool are_exact = true) {
    Bytes values(count * size_of(type));
    const auto number = [&] { return (static_cast<double>(random_() % 7) - 3) / (are_exact ? 1 : 7); };
    for (std::int64_t i = 0; i < count; ++i) {
      if (is_complex(type)) {
        store_wide(values.data(), type, i, Complex<double>{number(), number()});
      } else if (kind_of(type) == Kind::real) {
        store_wide(values.data(), type, i, number());
      } else {
        store_wide(values.data(), type, i, type == Type::boolean ? random_() % 2 : random_());
      }
    }
    return values;
  }

  struct Pattern {
    std::int64_t rows, cols, entries;
    std::int64_t band = cols;     ///< Each row's columns lie this close together.
    std::int64_t in_one_row = 0;  ///< How many of the entries.
  };

  /// Unsorted and repeated entries, with every third row empty. Importing them is checked on the way.
  OwnedCsr random_matrix(Type type, const Pattern& pattern, bool are_exact = true) {
    std::vector<std::int64_t> rows(pattern.entries), cols(pattern.entries);
    for (std::int64_t i = 0; i < pattern.entries; ++i) {
      const auto row = static_cast<std::int64_t>(random_() % pattern.rows);
      rows[i] = i < pattern.in_one_row ? pattern.rows / 2 : row - (row % 3 == 1 ? 1 : 0);
      cols[i] =
          (rows[i] * pattern.cols / pattern.rows + static_cast<std::int64_t>(random_() % pattern.band)) % pattern.cols;
    }
    Bytes values = random_values(type, pattern.entries, are_exact);
    const ForeignArrays arrays{type,  pattern.rows,        pattern.cols,        pattern.entries,
                               false, {rows.data(), true}, {cols.data(), true}, values.data()};
    OwnedCsr matrix = tested().import_arrays(context(), arrays);
    expect_same(matrix, oracle.import_arrays(context(), arrays));
    return matrix;
  }

  /// With a gap after each row or column, which must stay as it is.
  static View view_of(Bytes& memory, Type type, std::int64_t rows, std::int64_t cols, bool is_by_rows) {
    const std::int64_t row_stride = is_by_rows ? cols + 1 : 1, col_stride = is_by_rows ? 1 : rows + 1;
    return {memory.data(), type, 1, rows, cols, 0, rows > 1 ? row_stride : 0, cols > 1 ? col_stride : 0};
  }

  static Bytes product(const Backend& backend, const Csr& a, const View& b, Bytes out, bool is_by_rows, bool scales) {
    const View view = view_of(out, a.type, a.rows, b.cols, is_by_rows);
    const Scaling scaling = scales ? Scaling{view, {2, 2}, Factor::one(), view} : Scaling{view};
    backend.multiply_dense(context(), a, backend.analyse(context(), a).get(), b, scaling, {});
    return out;
  }

  /// The bits of `variant` choose the order of B, the order of the result, and whether it is scaled.
  void check_dense_product(const Csr& a, std::int64_t width, int variant) {
    Bytes b_memory = random_values(a.type, (a.cols + 1) * (width + 1));
    const Bytes out = random_values(a.type, (a.rows + 1) * (width + 1));
    const View b = view_of(b_memory, a.type, a.cols, width, (variant & 1) == 0);
    const bool is_by_rows = (variant & 2) == 0, scales = (variant & 4) != 0;
    const Bytes expected = product(oracle, a, b, out, is_by_rows, scales);
    EXPECT_TRUE(product(tested(), a, b, out, is_by_rows, scales) == expected)
        << "type " << static_cast<int>(a.type) << ", width " << width << ", variant " << variant;
  }

  static void check_sparse_product(SparseProduct product) {
    const OwnedCsr expected = oracle.multiply_sparse(context(), product).matrix;
    for (const std::size_t scratch : {ample_scratch, std::size_t{1}}) {
      const Threads threads(3);
      product.scratch_bytes = scratch;
      auto [found, plan] = tested().multiply_sparse(context(), product);
      expect_same(found, expected);
      found.values = tested().multiply_again(context(), product, found.view(), plan.get());
      expect_same(found, expected);
    }
  }

 private:
  std::mt19937_64 random_{1};
};

TEST_P(CpuGeneral, EveryWidthOfPanelMatchesTheReference) {
  for (const Type type : types) {
    const OwnedCsr a = random_matrix(type, {9, 30, 90});
    for (int width = 1; width <= 140; ++width) {
      for (const int variant : {0, 1 + width % 7}) check_dense_product(a.view(), width, variant);
    }
  }
}

TEST_P(CpuGeneral, EveryWayToDivideAndPackMatchesTheReference) {
  constexpr std::int64_t long_row = 3 * cpu::Piece::most_entries;
  const std::array<Pattern, 5> patterns{
      {{2500, 40, 9000}, {5, 20000, long_row + 50, 20000, long_row}, {6, 3000, 40}, {7, 5, 0}, {3, 0, 0}}};
  for (const Type type : {Type::boolean, Type::bf16, Type::fp32, Type::complex128}) {
    for (const Pattern& pattern : patterns) {
      const OwnedCsr a = random_matrix(type, pattern);
      for (int variant = 0; variant < 8; ++variant) check_dense_product(a.view(), 1 + variant % 3, variant);
      for (const int variant : {0, 7}) check_dense_product(a.view(), type == Type::complex128 ? 19 : 131, variant);
    }
  }
}

TEST_P(CpuGeneral, TheThreadCountDoesNotChangeTheBits) {
  const OwnedCsr a = random_matrix(Type::fp32, {3000, 40000, 90000, 40000, 40000}, false);
  for (const int width : {1, 20}) {
    Bytes b_memory = random_values(Type::fp32, (a.cols + 1) * (width + 1), false);
    const View b = view_of(b_memory, Type::fp32, a.cols, width, true);
    const auto with = [&](int count) {
      const Threads threads(count);
      return product(tested(), a.view(), b, Bytes((a.rows + 1) * (width + 1) * 4), true, false);
    };
    EXPECT_TRUE(with(1) == with(5));
  }
}

TEST_P(CpuGeneral, EveryAccumulatorGivesTheBitsOfTheReference) {
  // Scattered, clustered, and so wide that short rows merge, or that all do.
  const std::array<Pattern, 4> right_factors{
      {{200, 9000, 1500}, {200, 9000, 4000, 90}, {200, 300000, 30000, 300000, 29500}, {200, INT32_MAX, 900}}};
  for (const Type type : types) {
    for (const Pattern& pattern : right_factors) {
      if (pattern.in_one_row > 0 && type != Type::fp32) continue;
      const OwnedCsr a = random_matrix(sum_type(type), {500, 200, pattern.band == 90 ? 4000 : 1500}, false);
      const OwnedCsr b = random_matrix(sum_type(type), pattern, false);
      check_sparse_product({a.view(), b.view(), type});
      if (type == Type::fp32 || type == Type::uint64) {
        check_sparse_product({a.view(), b.view(), type, 0, Algebra::of(Semiring::min_plus, type)});
      }
    }
  }
}

TEST_P(CpuGeneral, SampledProductsMatchTheReference) {
  for (const Type type : types) {
    const OwnedCsr pattern = random_matrix(type, {20, 30, 200});
    const auto analysis = tested().analyse(context(), pattern.view());
    for (const int depth : {0, 1, 3, 4, 8, 13, 16, 31, 64, 95}) {
      Bytes a = random_values(type, 21 * (depth + 1)), b = random_values(type, 31 * (depth + 1));
      const auto sampled = [&](const Backend& backend) {
        Bytes values(pattern.entries * size_of(type));
        const View left = view_of(a, type, 20, depth, true), right = view_of(b, type, 30, depth, depth % 2 == 0);
        backend.sample_dense(context(), {pattern.view(), left, right, values.data()}, analysis.get());
        return values;
      };
      EXPECT_TRUE(sampled(tested()) == sampled(oracle)) << static_cast<int>(type) << ", depth " << depth;
    }
  }
}

TEST_P(CpuGeneral, MaskedProductsMatchTheReference) {
  const OwnedCsr mask = random_matrix(Type::fp32, {40, 50, 900});
  const OwnedCsr a = random_matrix(Type::fp32, {40, 400, 900, 400, 500});
  const OwnedCsr b = random_matrix(Type::fp32, {50, 400, 900, 400, 500});
  for (const Semiring semiring : {Semiring::plus_times, Semiring::max_plus}) {
    const auto masked = [&](const Backend& backend) {
      std::vector<float> values(mask.entries);
      std::vector<std::int64_t> flags(mask.entries + 1);
      backend.sample_sparse(context(), {mask.view(), a.view(), b.view(), values.data()}, {semiring}, flags.data());
      return backend.select(context(), mask.view().with_values(Type::fp32, values.data()), flags.data());
    };
    expect_same(masked(tested()), masked(oracle));
  }
}

TEST_P(CpuGeneral, ExtremaOfEveryWidthMatchTheReference) {
  for (const Type type : {Type::fp32, Type::fp64, Type::uint64}) {
    const OwnedCsr a = random_matrix(type, {9, 30, 90});
    for (const int width : {1, 2, 7, 16, 140}) {
      Bytes b_memory = random_values(type, 31 * (width + 1));
      const auto reduced = [&](const Backend& backend) {
        Bytes out(10 * (width + 1) * size_of(type));
        backend.multiply_dense(context(), a.view(), backend.analyse(context(), a.view()).get(),
                               view_of(b_memory, type, 30, width, true), {view_of(out, type, 9, width, true)},
                               Algebra::of(Semiring::max_plus, type));
        return out;
      };
      EXPECT_TRUE(reduced(tested()) == reduced(oracle)) << static_cast<int>(type) << ", width " << width;
    }
  }
}

TEST_P(CpuGeneral, ConversionsMatchTheReference) {
  for (const Type type : types) {
    const OwnedCsr a = random_matrix(type, {300, 200, 2000}), b = random_matrix(type, {300, 200, 3000});
    expect_same(tested().transpose(context(), a.view()), oracle.transpose(context(), a.view()));
    expect_same(tested().add(context(), a.view(), b.view()), oracle.add(context(), a.view(), b.view()));
    for (const bool is_by_rows : {true, false}) {
      Bytes found = random_values(type, 301 * 201), expected = found;
      const View dense = view_of(found, type, 300, 200, is_by_rows);
      expect_same(tested().from_dense(context(), dense), oracle.from_dense(context(), dense));
      tested().to_dense(context(), a.view(), dense, {});
      oracle.to_dense(context(), a.view(), view_of(expected, type, 300, 200, is_by_rows), {});
      EXPECT_TRUE(found == expected);
    }
  }
}

TEST_P(CpuGeneral, EveryCastMatchesTheReference) {
  for (const Type from : types) {
    for (const Type to : types) {
      if (kind_of(from) > kind_of(to)) continue;
      for (const bool is_by_rows : {true, false}) {
        Bytes source = random_values(from, 4 * 301, false), found = random_values(to, 4 * 301), expected = found;
        const View p = view_of(source, from, 3, 300, true);
        tested().combine(context(), Combination::cast(p, view_of(found, to, 3, 300, is_by_rows)));
        oracle.combine(context(), Combination::cast(p, view_of(expected, to, 3, 300, is_by_rows)));
        EXPECT_TRUE(found == expected) << static_cast<int>(from) << " to " << static_cast<int>(to);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuGeneral, CpuGeneral::all(), CpuGeneral::name);

}  // namespace
}  // namespace spmul::test
