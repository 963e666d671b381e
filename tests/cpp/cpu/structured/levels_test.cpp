// Each kernel on quantized weights, against the reference.
#include <random>

#include "core/error.hpp"
#include "cpu/each_set.hpp"
#include "cpu/structured/backend.hpp"
#include "cpu/structured/each_kernel.hpp"
#include "cpu/structured/operands.hpp"
#include "cpu/threads.hpp"
#include "reference/structured/backend.hpp"

namespace spmul::test {
namespace {

using cpu::TileKernel;

struct Kind {
  Type type;
  int bits, scale_cols;
};

std::vector<Kind> all_kinds() {
  std::vector<Kind> kinds;
  for (const Type type : {Type::bf16, Type::fp16}) {
    for (const int bits : {4, 8}) {
      for (const int scale_cols : {32, 64, 128, 256}) kinds.push_back({type, bits, scale_cols});
    }
  }
  return kinds;
}

struct FencedLevels : Quantized {
  FencedBytes memory;

  FencedLevels(Kind kind, const View& levels, const View& scales)
      : Quantized{{.type = kind.type,
                   .pattern = Pattern::two_of_four,
                   .rows = levels.rows,
                   .cols = levels.cols,
                   .bits = kind.bits,
                   .scale_cols = kind.scale_cols}},
        memory(bytes()) {
    data = memory.data();
    cpu::prune(levels, levels, pattern, PruneMethod::strip);
    cpu::from_levels(levels, scales, *this);
  }
};

/// Any levels, and scales that `next` gives.
FencedLevels draw(Kind kind, Extent shape, const std::function<double()>& next) {
  std::mt19937 bits(shape.rows + shape.cols);
  const int half = 1 << (kind.bits - 1);
  return {kind, FencedMatrix(Type::int8, shape).fill([&] { return static_cast<int>(bits() % (2 * half)) - half; }),
          FencedMatrix(kind.type, {shape.rows, ceil_div(shape.cols, kind.scale_cols)}).fill(next)};
}

void expect_reference(const Quantized& weight, const View& x, double tolerance = 0, const Epilogue& epilogue = {}) {
  const Extent shape{x.rows, weight.rows - epilogue.up_rows};
  const FencedMatrix expected(Type::fp32, shape);
  reference::multiply({weight, x, expected, epilogue});
  for (const TileKernel& kernel : kernels_for(weight)) {
    const FencedMatrix out(Type::fp32, shape);
    cpu::multiply({weight, x, out, epilogue}, kernel);
    EXPECT_EQ(first_difference(out, expected, tolerance), "")
        << kernel.description << ", " << weight.type << ", " << weight.bits << " bits by " << weight.scale_cols << ", "
        << weight.rows << " x " << weight.cols << ", " << x.rows << " tokens";
  }
}

class CpuLevels : public EachSet {};

TEST_P(CpuLevels, TakesEveryKindShapeAndStride) {
  const Threads threads(3);
  int turn = 0;
  for (const Kind kind : all_kinds()) {
    for (const auto& [shape, tokens] :
         {std::pair{Extent{1, 3}, 1 + turn % 9}, {Extent{37, 150}, 9 - turn % 9}, {Extent{419, 390}, 2 + turn % 3}}) {
      expect_reference(draw(kind, shape, [&] { return 1 + turn++ % 7; }),
                       FencedMatrix(kind.type, {tokens, shape.cols}, all_orders[turn % 3]).fill_small());
    }
  }
  const Kind usual{Type::bf16, 4, 128};
  expect_reference(draw(usual, {33, 8192 + 70}, [&] { return 1 + turn++ % 7; }),
                   FencedMatrix(usual.type, {4, 8192 + 70}).fill_small());
  for (const Kind kind : {usual, Kind{Type::bf16, 8, 128}}) {  // AMX reads these rows of whole cache lines in place.
    expect_reference(draw(kind, {70, 864}, [&] { return 1 + turn++ % 7; }),
                     FencedMatrix(kind.type, {75, 864}).fill_small());
  }
  expect_reference(draw(usual, {161, 400}, [&] { return 1 + turn++ % 7; }),
                   FencedMatrix(usual.type, {113, 400}).fill_small());
}

TEST_P(CpuLevels, RoundsEachValueAsTheFormatDoes) {
  for (const Kind kind : all_kinds()) {
    if (kind.scale_cols != 128) continue;
    // A row for each scale. The dot product counts bf16's subnormals as zeros, which the tolerance allows.
    const FencedMatrix scales(kind.type, {1 << 16, 1});
    for (std::int64_t bits = 0; bits < scales.rows; ++bits) std::memcpy(scales.memory.data() + 2 * bits, &bits, 2);
    const FencedMatrix one = FencedMatrix(kind.type, {1, 1}).fill([] { return 1; });
    for (const int level : kind.bits == 4 ? std::array{-8, -7, 3, 5} : std::array{-128, -85, 33, 127}) {
      const FencedMatrix levels = FencedMatrix(Type::int8, {scales.rows, 1}).fill([=] { return level; });
      expect_reference(FencedLevels(kind, levels, scales), one, 0x1p-120);
    }
  }
}

TEST_P(CpuLevels, TakesEachTokenCountWithAGate) {
  const Threads threads(3);
  int turn = 0;
  const FencedLevels weight = draw({Type::bf16, 4, 128}, {342, 2200}, [&] { return 1 + turn++ % 3; });
  for (int tokens = 1; tokens <= 18; ++tokens)
    expect_reference(weight, FencedMatrix(Type::bf16, {tokens, weight.cols}).fill_small(), 0, {.up_rows = 171});
}

TEST_P(CpuLevels, FitsTheStackThatTheManualAsksFor) {
  on_the_smallest_stack([] {
    const FencedLevels weight = draw({Type::bf16, 4, 128}, {66, 70}, [] { return 1; });
    const FencedMatrix x = FencedMatrix(Type::bf16, {5, weight.cols}).fill_small();
    expect_reference(weight, x, 0, {.up_rows = 33});
    x.at<Bf16>(0, 0, 0) = Bf16(NAN);  // AMX then calls another kernel.
    expect_reference(weight, x, 0, {.up_rows = 33});
  });
}

TEST_P(CpuLevels, LetsAnInfinityMeetOnlyKeptValues) {
  const FencedLevels weight = draw({Type::bf16, 4, 128}, {100, 8400}, [] { return 1; });
  for (const std::int64_t col : {2, 8399}) {
    const FencedMatrix x = FencedMatrix(Type::bf16, {3, weight.cols}).fill_small();
    x.at<Bf16>(0, 1, col) = Bf16(INFINITY);
    expect_reference(weight, x);
  }
}

TEST_P(CpuLevels, GivesTheSameBitsOnAnyThreadCount) {
  int turn = 0;
  const FencedLevels weight = draw({Type::bf16, 4, 128}, {700, 900}, [&] { return 1.0 / (1 + turn++ % 97); });
  const FencedMatrix x = FencedMatrix(Type::bf16, {3, weight.cols}).fill_real();
  for (const TileKernel& kernel : kernels_for(weight)) {
    const auto product_on = [&](int count) {
      const Threads threads(count);
      const FencedMatrix out(Type::fp32, {x.rows, weight.rows});
      cpu::multiply({weight, x, out}, kernel);
      return out.memory;
    };
    for (const int count : {2, 7}) EXPECT_TRUE(product_on(count) == product_on(1)) << kernel.description;
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuLevels, EachSet::all(), EachSet::name);

}  // namespace
}  // namespace spmul::test
