// In C++ the arrays' own types decide how they are read, and a stated type may not contradict them.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <spmul/general.hpp>

namespace spmul {
namespace {

template <class T, std::size_t N>
Array typed(const std::array<T, N>& array) {
  return {.data = array.data(), .bytes = sizeof(array)};
}

template <class T, std::size_t N>
Array untyped(const std::array<T, N>& array) {
  return {static_cast<const void*>(array.data()), sizeof(array)};
}

template <class Index>
constexpr std::array<Index, 3> places{0, 1, 2};
constexpr std::array<double, 3> values{1, 2, 3};

SparseArrays diagonal(Array rows, Array cols, Array entries = typed(values), Type type = {}, Type index_type = {}) {
  return {Layout::coo, type, index_type, 0, host, 3, 3, 3, rows, cols, entries};
}

void expect_diagonal(const SparseArrays& arrays) {
  std::array<double, 3> x{1, 10, 100}, y{};
  multiply(SparseMatrix(arrays), Dense::col_major(x.data(), sizeof(x), Type::fp64, 3, 1),
           Dense::col_major(y.data(), sizeof(y), Type::fp64, 3, 1));
  EXPECT_EQ(y, (std::array<double, 3>{1, 20, 300}));
}

template <class Call>
void expect_refusal(const Call& call, const char* words) {
  try {
    call();
    ADD_FAILURE() << "accepted; expected: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), Status::type);
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

void expect_refusal(const SparseArrays& arrays, const char* words) {
  expect_refusal([&] { return SparseMatrix(arrays); }, words);
}

TEST(PointerTypes, DecideWhatIsLeftOut) {
  expect_diagonal(diagonal(typed(places<std::int32_t>), typed(places<std::int32_t>)));
  expect_diagonal(diagonal(typed(places<std::int64_t>), typed(places<long long>)));
  expect_diagonal(diagonal(untyped(places<std::size_t>), typed(places<std::size_t>)));
}

TEST(PointerTypes, DecideWhatIsExported) {
  const SparseMatrix matrix(diagonal(typed(places<int>), typed(places<int>)));
  std::array<std::int64_t, 3> rows{}, cols{};
  std::array<float, 3> narrow{};
  matrix.export_to(diagonal(typed(rows), typed(cols), typed(narrow)));
  EXPECT_EQ(rows, places<std::int64_t>);
  EXPECT_EQ(narrow, (std::array<float, 3>{1, 2, 3}));
}

TEST(PointerTypes, UntypedIndicesAreNeverGuessed) {
  const Array wide = untyped(places<std::int64_t>), narrow = untyped(places<std::int32_t>);
  expect_refusal(diagonal(wide, wide), "index_type is left out");
  expect_diagonal(diagonal(wide, wide, untyped(values), Type::fp64, Type::int64));
  expect_diagonal(diagonal(narrow, narrow));
}

TEST(PointerTypes, ContradictionsAreRefused) {
  const Array wide = typed(places<std::int64_t>), narrow = typed(places<std::int32_t>);
  expect_refusal(diagonal(wide, narrow), "disagree");
  expect_refusal(diagonal(wide, wide, typed(values), {}, Type::int32), "disagree");
  expect_refusal(diagonal(wide, wide, typed(values), Type::fp32), "values points to");
  expect_refusal(diagonal(wide, wide, typed(values), Type::int64), "values points to");
  expect_refusal([] { return Dense::row_major(values.data(), sizeof(values), Type::fp32, 1, 3); }, "data points to");
}

TEST(PointerTypes, BitsAndPartsMayStandForOtherTypes) {
  const Array indices = typed(places<int>);
  const std::array<std::uint16_t, 3> ones{0x3C00, 0x3C00, 0x3C00};
  const std::array<float, 6> parts{};
  EXPECT_EQ(SparseMatrix(diagonal(indices, indices, typed(ones), Type::fp16)).type(), Type::fp16);
  EXPECT_EQ(SparseMatrix(diagonal(indices, indices, typed(parts), Type::complex64)).type(), Type::complex64);
}

}  // namespace
}  // namespace spmul
