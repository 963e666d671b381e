#include "cpu/structured/backend.hpp"

#include "core/error.hpp"
#include "cpu/each_set.hpp"
#include "cpu/structured/each_kernel.hpp"
#include "cpu/structured/operands.hpp"
#include "cpu/threads.hpp"
#include "reference/structured/backend.hpp"

namespace spmul::test {
namespace {

using cpu::TileKernel;

FencedMatrix output_for(const PackedView& weight, const View& x, Order order = Order::rows) {
  const Type sums = weight.type == Type::int8 ? Type::int32 : Type::fp32;
  return {sums, {x.rows, weight.rows, std::max(x.batches, weight.batches)}, order};
}

void expect_reference(const PackedView& weight, const View& x, Order order = Order::rows, double tolerance = 0) {
  const FencedMatrix expected = output_for(weight, x, order);
  reference::multiply({weight, x, expected});
  for (const TileKernel& kernel : kernels_for(weight)) {
    const FencedMatrix out = output_for(weight, x, order);
    cpu::multiply({weight, x, out}, kernel);
    EXPECT_EQ(first_difference(out, expected, tolerance), "")
        << kernel.description << ", " << weight.type << " " << weight.pattern << ", " << weight.rows << " x "
        << weight.cols << ", " << x.rows << " tokens";
  }
}

void expect_exact(Format format, Extent weight, std::int64_t tokens) {
  expect_reference(pack(FencedMatrix(format.type, weight).fill_small(), format.pattern),
                   FencedMatrix(format.type, {tokens, weight.cols}).fill_small());
}

class CpuMultiply : public EachSet {
  const Threads threads_{1};
};

TEST_P(CpuMultiply, TakesEveryTokenCount) {
  for (int tokens = 1; tokens <= 70; ++tokens) {
    expect_exact(all_formats[tokens % std::size(all_formats)], {33, 135}, tokens);
  }
  for (const Format format : all_formats) {
    for (int tokens = 1; tokens <= 9; ++tokens) expect_exact(format, {27, 262}, tokens);
    expect_exact(format, {5, 70}, 131);
  }
}

TEST_P(CpuMultiply, TakesEveryRaggedEnd) {
  for (const Format format : all_formats) {
    for (int cols = 0; cols <= 132; ++cols) expect_exact(format, {1 + cols % 35, cols}, 2);
  }
}

TEST_P(CpuMultiply, CrossesStretchesStripsAndTiles) {
  for (const Format format : all_formats) {
    expect_exact(format, {34, 8192 + 70}, 1);
    expect_exact(format, {10, 4096 + 3}, 7);
    expect_exact(format, {161, 322}, 3);
    expect_exact(format, {290, 18}, 64);
  }
  for (const Type type : {Type::bf16, Type::int8}) {
    expect_exact({type}, {131, 530}, 128);
    expect_exact({type}, {33, 2100}, 49);
  }
  expect_exact({Type::bf16}, {cpu::Tile::most_sums + 40, 8}, 1);
}

// AMX reads such an x in place, in groups of 16 tokens.
TEST_P(CpuMultiply, TakesRowsOfWholeCacheLines) {
  for (const Type type : {Type::bf16, Type::int8}) {
    for (const int tokens : {15, 16, 17, 32, 47, 129, 140}) expect_exact({type}, {37, 64}, tokens);
    for (const int cols : {512, 576, 1024, 2368}) expect_exact({type}, {70, cols}, 35);
    const FencedWeight weight = pack(FencedMatrix(type, {150, 128, 2}).fill_small(), Pattern::two_of_four);
    const FencedMatrix x = FencedMatrix(type, {130, 128, 2}).fill_small();
    expect_reference(weight, x, Order::cols);
  }
}

TEST_P(CpuMultiply, GivesTheSameBitsWhereverXLies) {
  const FencedWeight weight = pack(FencedMatrix(Type::bf16, {70, 1120}).fill_real(), Pattern::two_of_four);
  const FencedMatrix x = FencedMatrix(Type::bf16, {40, 1120}).fill_real();
  const FencedMatrix spread =
      FencedMatrix(Type::bf16, {40, 1120}, Order::spread).fill([all = x.values(), i = 0]() mutable {
        return all[i++];
      });
  for (const TileKernel& kernel : kernels_for(weight)) {
    const FencedMatrix in_place = output_for(weight, x), copied = output_for(weight, x);
    cpu::multiply({weight, x, in_place}, kernel);
    cpu::multiply({weight, spread, copied}, kernel);
    EXPECT_TRUE(in_place.memory == copied.memory) << kernel.description;
  }
}

TEST_P(CpuMultiply, TakesAnyStrides) {
  for (const Format format : all_formats) {
    const FencedWeight weight = pack(FencedMatrix(format.type, {37, 150}).fill_small(), format.pattern);
    for (const Order in : all_orders) {
      for (const Order out : all_orders) {
        expect_reference(weight, FencedMatrix(format.type, {in == out ? 3 : 19, 150}, in).fill_small(), out);
      }
    }
  }
}

TEST_P(CpuMultiply, TakesNegativeAndZeroStrides) {
  const FencedWeight weight = pack(FencedMatrix(Type::bf16, {20, 100}).fill_small(), Pattern::two_of_four);
  const FencedMatrix x = FencedMatrix(Type::bf16, {18, 100}).fill_small();
  expect_reference(weight, {&x.at<Bf16>(0, 17, 99), x.type, 1, 18, 100, 0, -100, -1});
  expect_reference(weight, {x.data, x.type, 1, 18, 100, 0, 0, 1});
  expect_reference(weight, {x.data, x.type, 1, 18, 100, 0, 1, 0});
}

TEST_P(CpuMultiply, TakesBatchesOnEitherSide) {
  for (const auto& [weights, inputs] : {std::pair{3, 3}, {1, 3}, {3, 1}}) {
    expect_reference(pack(FencedMatrix(Type::fp16, {40, 90, weights}).fill_small(), Pattern::two_of_four),
                     FencedMatrix(Type::fp16, {6, 90, inputs}).fill_small());
  }
}

TEST_P(CpuMultiply, RoundsLittleOverLongSums) {
  for (const Format format : all_formats) {
    // The largest sums pass 64, whose last place is 8e-6.
    expect_reference(pack(FencedMatrix(format.type, {8, 14336}).fill_real(), format.pattern),
                     FencedMatrix(format.type, {3, 14336}).fill_real(), Order::rows, 1e-4);
  }
}

TEST_P(CpuMultiply, SumsInt8ExactlyPastTheReachOfFloats) {
  for (const double value : {-128, 127}) {
    const FencedWeight weight =
        pack(FencedMatrix(Type::int8, {3, 20002}).fill([=] { return value; }), Pattern::two_of_four);
    for (const double x : {-128, 127})
      expect_reference(weight, FencedMatrix(Type::int8, {2, 20002}).fill([=] { return x; }));
  }
}

TEST_P(CpuMultiply, DecodesEveryBitPattern) {
  for (const Type type : {Type::int8, Type::fp8_e4m3, Type::fp8_e5m2, Type::fp16}) {
    const FencedMatrix weight(type, {1 << 8 * size_of(type), 1});
    for (std::int64_t bits = 0; bits < weight.rows; ++bits) {
      std::memcpy(weight.memory.data() + bits * size_of(type), &bits, size_of(type));
    }
    expect_reference(pack(weight, Pattern::two_of_four), FencedMatrix(type, {1, 1}).fill([] { return 1; }));
  }
}

TEST_P(CpuMultiply, ReadsPositionsInAnyOrder) {
  for (const Type type : {Type::fp32, Type::bf16, Type::int8}) {
    const FencedWeight weight = pack(FencedMatrix(type, {40, 256}).fill_small(), Pattern::two_of_four);
    std::uint32_t* words = weight.words(0);
    for (std::uint32_t i = 0; i < (weight.bytes() - weight.value_bytes()) / 4; ++i) words[i] = i * 0x9E3779B9;
    for (const int tokens : {3, 20}) expect_reference(weight, FencedMatrix(type, {tokens, 256}).fill_small());
  }
}

TEST_P(CpuMultiply, KeepsANanToItsOwnRowAndToken) {
  for (const Type type : {Type::fp32, Type::bf16}) {
    FencedMatrix dense = FencedMatrix(type, {20, 24}).fill([] { return 1; }),
                 x = FencedMatrix(type, {3, 24}).fill_small();
    store_real(dense.data, type, dense.offset(0, 9, 0), NAN);
    store_real(x.data, type, x.offset(0, 1, 0), NAN);
    expect_reference(pack(dense, Pattern::two_of_four), x);
  }
}

TEST_P(CpuMultiply, LetsAnInfinityMeetOnlyKeptWeights) {
  for (const int cols : {1100, 1120}) {
    const FencedWeight weight = pack(FencedMatrix(Type::bf16, {70, cols}).fill_small(), Pattern::two_of_four);
    for (const Order order : all_orders) {
      for (const double value : {INFINITY, -INFINITY, NAN}) {
        for (const auto& [token, col] : {std::pair{3, 40}, {34, cols - 1}}) {
          const FencedMatrix x = FencedMatrix(Type::bf16, {35, cols}, order).fill_small();
          store_real(x.data, x.type, x.offset(0, token, col), value);
          expect_reference(weight, x);
        }
      }
    }
  }
}

TEST_P(CpuMultiply, GatesAcrossTiles) {
  for (const Type type : {Type::bf16, Type::int8}) {
    for (const auto& [features, tokens, cols] :
         {std::tuple{160, 128, 40}, {141, 140, 40}, {141, 140, 64}, {1100, 3, 40}}) {
      const FencedWeight weight = pack(FencedMatrix(type, {2 * features, cols}).fill_small(), Pattern::two_of_four);
      const FencedMatrix x = FencedMatrix(type, {tokens, cols}).fill_small(), expected(Type::fp32, {tokens, features});
      const FencedMatrix residual = FencedMatrix(Type::fp32, {tokens, features}).fill_small();
      const Epilogue epilogue{.activation = {Activation::relu}, .residual = residual, .up_rows = features};
      reference::multiply({weight, x, expected, epilogue});
      for (const TileKernel& kernel : kernels_for(weight)) {
        const FencedMatrix out(Type::fp32, {tokens, features});
        cpu::multiply({weight, x, out, epilogue}, kernel);
        EXPECT_EQ(first_difference(out, expected), "") << kernel.description << ", " << type << ", " << features;
      }
    }
  }
}

TEST_P(CpuMultiply, GivesTheSameBitsOnAnyThreadCount) {
  for (const auto& [shape, tokens] :
       {std::pair{Extent{300, 4200}, 3}, {Extent{600, 300}, 70}, {Extent{600, 320}, 70}}) {
    const FencedWeight weight = pack(FencedMatrix(Type::bf16, shape).fill_real(), Pattern::two_of_four);
    const FencedMatrix x = FencedMatrix(Type::bf16, {tokens, shape.cols}).fill_real();
    for (const TileKernel& kernel : kernels_for(weight)) {
      const FencedMatrix serial = output_for(weight, x);
      cpu::multiply({weight, x, serial}, kernel);
      for (const int count : {2, 3, 16}) {
        const Threads threads(count);
        const FencedMatrix out = output_for(weight, x);
        cpu::multiply({weight, x, out}, kernel);
        EXPECT_TRUE(out.memory == serial.memory) << kernel.description << " on " << count << " threads";
      }
    }
  }
}

TEST_P(CpuMultiply, FitsTheStackThatTheManualAsksFor) {
  on_the_smallest_stack([] {
    for (const Type type : {Type::fp32, Type::bf16, Type::int8}) {
      for (const auto& [tokens, cols] : {std::pair{5, 70}, {16, 64}}) {
        const FencedWeight weight = pack(FencedMatrix(type, {66, cols}).fill_small(), Pattern::two_of_four);
        const FencedMatrix x = FencedMatrix(type, {tokens, cols}).fill_small(), expected(Type::fp32, {tokens, 33});
        reference::multiply({weight, x, expected, {.up_rows = 33}});  // Gating takes the most.
        for (const TileKernel& kernel : kernels_for(weight)) {
          const FencedMatrix out(Type::fp32, {tokens, 33});
          cpu::multiply({weight, x, out, {.up_rows = 33}}, kernel);
          EXPECT_EQ(first_difference(out, expected), "") << kernel.description;
        }
      }
    }
  });
}

std::string explain(std::int64_t tokens, std::int64_t size) {
  const View x{nullptr, Type::fp32, 1, tokens, size};
  return cpu::explain({{Type::fp32, Pattern::two_of_four, size, size}, x, x});
}

TEST_P(CpuMultiply, ChoosesByTokensAndKeepsSmallWorkSerial) {
  const Threads threads(4);
  const std::string set = concat("cpu: ", cpu::name_of(GetParam()));
  const char* few = GetParam() == cpu::InstructionSet::portable ? ", wide" : ", narrow";
  EXPECT_TRUE(explain(4, 4096).starts_with(set + few)) << explain(4, 4096);
  EXPECT_TRUE(explain(128, 4096).starts_with(set + ", wide")) << explain(128, 4096);
  EXPECT_TRUE(explain(1, 256).ends_with(" 1 thread")) << explain(1, 256);
  EXPECT_NE(explain(1, 4096).find(concat(" ", cpu::thread_count(), " thread")), std::string::npos) << explain(1, 4096);
}

INSTANTIATE_TEST_SUITE_P(, CpuMultiply, EachSet::all(), EachSet::name);

}  // namespace
}  // namespace spmul::test
