// One product with random operands, and the range in which each element of its result must lie.
#pragma once

#include <optional>

#include "core/structured/epilogue.hpp"
#include "support/matrix.hpp"

namespace spmul::test {

struct Recipe {
  Type type = Type::bf16, out_type = Type::bf16;
  std::int64_t features = 1, tokens = 1, k = 1;
  Pattern pattern = Pattern::two_of_four;
  int bits = 0, group_size = 0;
  std::int64_t weight_batches = 1, x_batches = 1;
  Layout x_layout = Layout::padded_rows, out_layout = Layout::padded_rows;
  bool exact = true;  ///< Small integers and powers of two, so that only the output's own rounding is left.
  bool fast = false;
  bool on_left = false;  ///< Goes through matmul.

  float alpha = 1, beta = 0;
  Activation activation{};
  std::optional<Shape> bias{};
  bool feature_scale = false, token_scale = false, beta_scale = false, c_is_out = false;

  enum class Residual : std::uint8_t { none, like_out, is_out, any };
  Residual residual = Residual::none;
  bool residual_is_factor = false;
  bool gated = false, has_workspace = false;
  std::vector<std::int64_t> ends{};  ///< A grouped product has one for each of the weight's batches.

  [[nodiscard]] std::int64_t rows() const { return gated ? 2 * features : features; }
  [[nodiscard]] std::int64_t batches() const { return std::max(weight_batches, x_batches); }
  Recipe& group(std::vector<std::int64_t> group_ends);

  /// Draws everything but the sizes.
  static Recipe draw(Random& random, std::int64_t features, std::int64_t tokens, std::int64_t k);
};

/// A product of `type` that the tensor cores take as it is.
Recipe plain(Type type, std::int64_t features, std::int64_t tokens, std::int64_t k);

std::ostream& operator<<(std::ostream& out, const Recipe& recipe);

class Trial {
 public:
  Trial(Device device, const Recipe& recipe, std::uint32_t seed);

  /// Multiplies, and judges the whole of the output's buffer.
  testing::AssertionResult run(Kernel kernel = Kernel::automatic, const std::optional<Plan>& plan = {});
  testing::AssertionResult run_reference();

  /// For tests that launch in their own way.
  void launch(Stream stream) const;
  testing::AssertionResult judge();

  [[nodiscard]] std::vector<Plan> plans(Kernel kernel) const;
  [[nodiscard]] Tuned tune() const;
  [[nodiscard]] std::string explanation(Kernel kernel, const std::optional<Plan>& plan = {}) const;

  [[nodiscard]] const Matrix& weight() const { return weight_; }
  [[nodiscard]] const PackedWeight& packed() const { return packed_; }
  [[nodiscard]] Matrix& out() { return out_; }
  [[nodiscard]] Matrix& ends() { return ends_.value(); }  // NOLINT(bugprone-unchecked-optional-access)

 private:
  struct Range {
    double least, most;
  };

  void fill_operands(Random& random);
  void quantize_weight();
  void work_out_ranges();
  [[nodiscard]] Range z_range(double sum, double magnitude, const Epilogue& epilogue, std::int64_t batch,
                              std::int64_t token, std::int64_t row) const;
  [[nodiscard]] Range activated(Range z) const;
  [[nodiscard]] Epilogue host_epilogue() const;
  [[nodiscard]] MultiplyOptions options(Kernel kernel, const std::optional<Plan>& plan) const;
  void multiply(MultiplyOptions options) const;
  testing::AssertionResult judge(Bytes result);

  Recipe recipe_;
  Device device_;
  Matrix weight_, x_, out_;
  PackedWeight packed_;
  std::optional<Matrix> bias_, feature_scale_, token_scale_, beta_scale_, c_, residual_, ends_;
  std::optional<Buffer> workspace_;
  std::vector<Range> ranges_;
  Bytes accepted_;
};

inline constexpr std::array every_kernel{Kernel::narrow, Kernel::wide, Kernel::mma};

void expect_every_plan_right(Trial& trial, std::span<const Kernel> kernels = every_kernel);
/// Takes `count` of each kernel's, from the best estimate to the worst.
void expect_some_plans_right(Trial& trial, int count);

}  // namespace spmul::test
