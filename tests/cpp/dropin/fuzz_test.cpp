// Calls the drop-in's functions in random order with random arguments, in its CPU mode.
#include <cusparseLt.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <random>
#include <vector>

#include "support/fuzz.hpp"

namespace {

constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max(), least = -most - 1;
constexpr std::size_t object_bytes = 512, guard_bytes = 64;

// No descriptor that is accepted reaches further than 3 batches of 8192 elements of 4 bytes.
constexpr std::size_t buffer_bytes = 3 * 8192 * 4;

enum Slot { handle, sparse, dense, result, matmul, selection, plan, slot_count };

/// Converts to a pointer to any object, or to any enumeration or integer.
struct Pointer {
  void* address;
  template <class T>
  operator T*() const {  // NOLINT(google-explicit-constructor)
    return static_cast<T*>(address);
  }
};

struct Number {
  std::int64_t value;
  template <class T>
  operator T() const {  // NOLINT(google-explicit-constructor)
    return static_cast<T>(static_cast<std::conditional_t<std::is_enum_v<T>, int, T>>(value));
  }
};

class Fuzzer {
 public:
  static constexpr int function_count = 29;

  Fuzzer() {
    for (std::vector<unsigned char>& buffer : buffers_) buffer.resize(buffer_bytes + guard_bytes);
  }

  /// The objects lie back to back at an odd address, so a write past one spoils the next.
  std::array<unsigned char, 1 + slot_count * object_bytes + guard_bytes> objects{};

  [[nodiscard]] bool guards_are_whole() const {
    const auto is_clear = [](const auto& bytes) {
      return std::all_of(bytes.end() - guard_bytes, bytes.end(), [](unsigned char byte) { return byte == 0; });
    };
    return is_clear(objects) && std::ranges::all_of(buffers_, is_clear);
  }

  /// Destroying calls are rare, so that most others find live objects.
  int pick_function() { return static_cast<int>(random_() % (one_in(20) ? function_count : function_count - 4)); }

  cusparseStatus_t call(int function) {
    const Pointer h = object(handle), value = attribute_value();
    const Pointer matrix = object(static_cast<Slot>(sparse + random_() % 3));
    const Number bytes = number({4, 8}), op = number({0, 1}), side = number({0, 1}), method = number({0, 1});
    switch (function) {
      case 0: return cusparseLtInit(object(handle));
      case 1: return cusparseLtGetVersion(h, answer());
      case 2: return cusparseLtGetProperty(number({0, 1, 2}), answer());
      case 3:
        return cusparseLtDenseDescriptorInit(h, object(one_in(2) ? dense : result), size(), size(), size(),
                                             number({16}), type(), number({1, 2}));
      case 4:
        return cusparseLtStructuredDescriptorInit(h, object(sparse), size(), size(), size(), number({16}), type(),
                                                  number({1, 2}), number({0}));
      case 5: return set_batches(h, matrix);
      case 6: return cusparseLtMatDescGetAttribute(h, matrix, number({0, 1}), answer(), bytes);
      case 7: {
        const bool is_a = one_in(2);
        return cusparseLtMatmulDescriptorInit(h, object(matmul), op, number({0, 1}), object(is_a ? sparse : dense),
                                              object(is_a ? dense : sparse), object(result), object(result),
                                              number({0, 1, 2, 2}));
      }
      case 8: return set_epilogue(h);
      case 9: return cusparseLtMatmulDescGetAttribute(h, object(matmul), below(21), answer(), bytes);
      case 10: return cusparseLtMatmulAlgSelectionInit(h, object(selection), object(matmul), number({0}));
      case 11: return cusparseLtMatmulAlgSetAttribute(h, object(selection), below(7), value, bytes);
      case 12: return cusparseLtMatmulAlgGetAttribute(h, object(selection), below(7), answer(), bytes);
      case 13: return cusparseLtMatmulPlanInit(h, object(plan), object(matmul), object(selection));
      case 14: return cusparseLtMatmulGetWorkspace(h, object(plan), answer());
      case 15: return multiply(cusparseLtMatmul, h);
      case 16: return multiply(cusparseLtMatmulSearch, h);
      case 17: return cusparseLtSpMMAPrune(h, object(matmul), data(0), data(1), method, nullptr);
      case 18: return cusparseLtSpMMAPrune2(h, matrix, side, op, data(0), data(0), method, nullptr);
      case 19: return cusparseLtSpMMAPruneCheck(h, object(matmul), data(0), answer(), nullptr);
      case 20: return cusparseLtSpMMAPruneCheck2(h, matrix, side, op, data(0), answer(), nullptr);
      case 21: return cusparseLtSpMMACompressedSize(h, object(plan), answer(), answer());
      case 22: return cusparseLtSpMMACompressedSize2(h, matrix, answer(), answer());
      case 23: return cusparseLtSpMMACompress(h, object(plan), data(0), data(1), nullptr, nullptr);
      case 24: return cusparseLtSpMMACompress2(h, matrix, side, op, data(0), data(1), nullptr, nullptr);
      case 25: return cusparseLtDestroy(h);
      case 26: return cusparseLtMatDescriptorDestroy(matrix);
      case 27: return cusparseLtMatmulAlgSelectionDestroy(object(selection));
      default: return cusparseLtMatmulPlanDestroy(object(plan));
    }
  }

  void scramble_data() {
    for (std::vector<unsigned char>& buffer : buffers_) {
      std::generate(buffer.begin(), buffer.end() - guard_bytes, [&] { return static_cast<unsigned char>(random_()); });
    }
    type_ = pick({0, 2, 3, 14, 28, 29});
  }

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }
  std::int64_t pick(std::initializer_list<std::int64_t> choices) { return choices.begin()[random_() % choices.size()]; }
  std::int64_t wild() { return pick({-1, 0, 7, std::int64_t{1} << 31, std::int64_t{1} << 62, most, least}); }

  Number number(std::initializer_list<std::int64_t> usual) { return {one_in(40) ? wild() : pick(usual)}; }
  Number below(int count) { return number({static_cast<std::int64_t>(random_() % count)}); }
  Number size() { return one_in(10) ? number({8, 16, 64}) : number({32}); }
  Number type() { return one_in(5) ? number({0, 2, 3, 10, 14, 28, 29, 33}) : Number{type_}; }

  /// Now and then null, or an object of another kind.
  Pointer object(Slot slot) {
    if (one_in(100)) return {nullptr};
    return {&objects[1 + (one_in(100) ? random_() % slot_count : static_cast<std::size_t>(slot)) * object_bytes]};
  }

  /// Now and then null, or another operand's buffer.
  Pointer data(std::size_t index) {
    if (one_in(50)) return {nullptr};
    return {buffers_[one_in(50) ? random_() % buffers_.size() : index].data()};
  }

  Pointer answer() { return {one_in(50) ? nullptr : &answer_}; }

  Pointer attribute_value() {
    value_ = number({0, 1, 2, 128, 129, 511});
    return {one_in(50) ? nullptr : &value_};
  }

  cusparseStatus_t set_batches(Pointer h, Pointer matrix) {
    const std::int32_t count = static_cast<std::int32_t>(one_in(10) ? pick({-1, 0, 2}) : type_ % 2 * 2 + 1);
    const std::int64_t stride = one_in(10) ? pick({-1, 7, std::int64_t{1} << 62, most}) : pick({0, 4096, 8192});
    if (one_in(2)) return cusparseLtMatDescSetAttribute(h, matrix, CUSPARSELT_MAT_NUM_BATCHES, &count, number({4}));
    return cusparseLtMatDescSetAttribute(h, matrix, CUSPARSELT_MAT_BATCH_STRIDE, &stride, number({8}));
  }

  cusparseStatus_t set_epilogue(Pointer h) {
    const cusparseLtMatmulDescAttribute_t attribute = below(21);
    if (attribute == CUSPARSELT_MATMUL_BIAS_STRIDE) {
      const std::int64_t stride = pick({-1, 0, 1, 64, std::int64_t{1} << 62, most});
      return cusparseLtMatmulDescSetAttribute(h, object(matmul), attribute, &stride, number({8}));
    }
    // Only a real address has 8 bytes, since nothing can check one.
    const void* address = data(4).address;
    if (one_in(2)) return cusparseLtMatmulDescSetAttribute(h, object(matmul), attribute, &address, sizeof(address));
    return cusparseLtMatmulDescSetAttribute(h, object(matmul), attribute, attribute_value(), 4);
  }

  template <class Function>
  cusparseStatus_t multiply(Function function, Pointer h) {
    cudaStream_t stream = nullptr;
    return function(h, object(plan), data(4), data(0), data(1), data(4), data(2), data(one_in(2) ? 2 : 3), nullptr,
                    one_in(10) ? nullptr : &stream, number({0, 1}));
  }

  std::mt19937_64 random_{1};
  std::array<std::vector<unsigned char>, 5> buffers_;
  std::int64_t answer_ = 0, value_ = 0, type_ = 2;
};

TEST(Dropin, RandomCallsSucceedOrChangeNoObject) {
  setenv("SPMUL_DROPIN_DEVICE", "cpu", 1);
  setenv("CUSPARSELT_LOG_LEVEL", "0", 1);

  Fuzzer fuzzer;
  std::array<long, Fuzzer::function_count> successes{};
  spmul::test::fuzz(50'000, [&](int call) {
    if (call % 2000 == 0) fuzzer.scramble_data();
    const int function = fuzzer.pick_function();
    const auto before = fuzzer.objects;
    const cusparseStatus_t status = fuzzer.call(function);
    if (status == CUSPARSE_STATUS_SUCCESS) ++successes[function];
    const bool is_refusal = status == CUSPARSE_STATUS_INVALID_VALUE || status == CUSPARSE_STATUS_NOT_SUPPORTED;
    ASSERT_TRUE(status == CUSPARSE_STATUS_SUCCESS || (is_refusal && fuzzer.objects == before))
        << "function " << function << " gave " << cusparseLtGetErrorName(status);
    ASSERT_TRUE(fuzzer.guards_are_whole()) << "function " << function;
  });
  for (int function = 0; function < Fuzzer::function_count; ++function) {
    EXPECT_GT(successes[function], 0) << "function " << function;
  }
}

}  // namespace
