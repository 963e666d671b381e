// Operands for calling the CPU back end directly, beneath the front door.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/product.hpp"

namespace spmul::testing {

struct Format {
  Type type;
  Pattern pattern = Pattern::two_of_four;
};

inline constexpr Format all_formats[] = {
    {Type::fp32},    {Type::fp32, Pattern::one_of_two}, {Type::bf16}, {Type::fp16}, {Type::int8}, {Type::fp8_e4m3},
    {Type::fp8_e5m2}};

/// Memory that ends at a page which may not be touched, so that a vector past the end faults. It starts as all ones,
/// which every float type reads as NaN.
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

struct Shape {
  std::int64_t rows, cols, batches = 1;
};

struct Matrix : View {
  FencedBytes memory;

  Matrix(Type element, Shape shape, Order order = Order::rows);

  /// Visits the elements in row-major order, whatever their order in memory.
  Matrix& fill(const std::function<double()>& next);
  /// Whole numbers from -4 to 4, whose products sum exactly in any order.
  Matrix& fill_small();
  Matrix& fill_real();
  /// Any bits, and often a zero of either sign, a tie, an infinity or a NaN.
  Matrix& fill_awkward();

  [[nodiscard]] std::vector<double> values() const;
};

struct Packed : PackedView {
  FencedBytes memory;

  Packed(const View& shape, Pattern of);
};

/// Prunes `weight` in place and compresses it, by the reference.
Packed pack(const View& weight, Pattern pattern);

/// The first element that differs by more than `absolute + relative * |expected|`, or nothing. NaNs are equal.
std::string first_difference(const Matrix& actual, const Matrix& expected, double absolute = 0, double relative = 0);

}  // namespace spmul::testing
