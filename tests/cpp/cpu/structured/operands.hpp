// Operands for calling the CPU back end directly, in memory where a vector that runs past the end faults.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/structured/product.hpp"

namespace spmul::test {

struct Format {
  Type type;
  Pattern pattern = Pattern::two_of_four;
};

inline constexpr Format all_formats[] = {
    {Type::fp32},    {Type::fp32, Pattern::one_of_two}, {Type::bf16}, {Type::fp16}, {Type::int8}, {Type::fp8_e4m3},
    {Type::fp8_e5m2}};

/// Memory that ends at a page which may not be touched. It starts as all ones, which every float type reads as NaN.
class FencedBytes {
 public:
  explicit FencedBytes(std::size_t size);

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  bool operator==(const FencedBytes& other) const;

 private:
  std::shared_ptr<void> mapping_;
  std::byte* data_;
  std::size_t size_;
};

enum class Order { rows, cols, spread };
inline constexpr Order all_orders[] = {Order::rows, Order::cols, Order::spread};

struct Extent {
  std::int64_t rows, cols, batches = 1;
};

struct FencedMatrix : View {
  FencedBytes memory;

  FencedMatrix(Type element, Extent shape, Order order = Order::rows);

  /// Visits the elements in row-major order, whatever their order in memory.
  FencedMatrix& fill(const std::function<double()>& next);
  /// Whole numbers from -4 to 4, whose products sum exactly in any order.
  FencedMatrix& fill_small();
  FencedMatrix& fill_real();
  /// Any bits, and often a zero of either sign, a tie, an infinity or a NaN.
  FencedMatrix& fill_awkward();

  [[nodiscard]] std::vector<double> values() const;
};

struct FencedWeight : TwoFour {
  FencedBytes memory;

  FencedWeight(const View& shape, Pattern of);
};

/// Prunes `weight` in place and compresses it, by the reference.
FencedWeight pack(const View& weight, Pattern pattern);

/// The first element that differs by more than `absolute + relative * |expected|`, or nothing. NaNs are equal.
std::string first_difference(const FencedMatrix& actual, const FencedMatrix& expected, double absolute = 0,
                             double relative = 0);

}  // namespace spmul::test
