// What only a GPU has: streams, graphs, allocators, and an order of additions of its own.
#include <atomic>
#include <thread>

#include "api/general/entries.hpp"

/// Null, or what went wrong.
extern "C" const char* make_the_calls_of_cuda_jl(void);

namespace spmul::test {
namespace {

class OwnStream {
 public:
  explicit OwnStream(unsigned flags = cudaStreamNonBlocking) {
    cuda::check(cudaStreamCreateWithFlags(&stream_, flags), "making a stream");
  }
  ~OwnStream() { cudaStreamDestroy(stream_); }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;

  [[nodiscard]] cudaStream_t get() const { return stream_; }
  void wait() const { cuda::check(cudaStreamSynchronize(stream_), "waiting"); }

 private:
  cudaStream_t stream_ = nullptr;
};

class GpuGeneral : public GpuTest {
 protected:
  Random random{3};

  /// Its first row is split among blocks, and is heavy in its square.
  Entries skewed(Type type, std::int64_t order = 12'000) {
    return random_entries(random, type, {order, order}, [&](auto row) {
      return row == 0 ? order : row < 40 ? 100 : 3;
    });
  }

  Entries dense_entries(Shape shape) {
    return full(shape, [&] { return small_number(random, Type::fp32); });
  }
};

Entries exported(const SparseMatrix& matrix) {
  const Arrays arrays(matrix.device(), matrix.type(),
                      {matrix.rows(), matrix.cols(), std::vector<Entry>(matrix.entries())});
  matrix.export_to(arrays.view());
  return arrays.read();
}

TEST_F(GpuGeneral, CallsOfTheCudaJlExtension) { EXPECT_STREQ(make_the_calls_of_cuda_jl(), nullptr); }

TEST_F(GpuGeneral, FractionsAgreeWithTheCpuAndRepeatExactly) {
  Entries a = skewed(Type::fp32);
  for (Entry& entry : a.list) entry.value = 1.5 + random.real();
  const auto product_on = [&](Device device, int dense_cols) {
    const SparseMatrix matrix = make_sparse(device, Type::fp32, a);
    if (dense_cols == 0) return exported(multiply_to_sparse(matrix, matrix, {.scratch_bytes = 1 << 20}));
    const Matrix b = make_dense(device, Type::fp32, full({a.cols, dense_cols}, [] { return 0.7; }));
    return exported(multiply_to_sparse(matrix, b.dense()));
  };
  for (const int dense_cols : {0, 1, 4}) {
    const Entries expected = product_on(host, dense_cols), found = product_on(gpu(), dense_cols);
    ASSERT_EQ(found.list.size(), expected.list.size());
    for (std::size_t i = 0; i < found.list.size(); ++i) {
      ASSERT_EQ(found.list[i].col, expected.list[i].col);
      ASSERT_NEAR(found.list[i].value.real() / expected.list[i].value.real(), 1, 1e-4);
    }
    for (int run = 0; run < 3; ++run) ASSERT_TRUE(product_on(gpu(), dense_cols).list == found.list);
  }
}

TEST_F(GpuGeneral, FullTilesOfALargeMatrix) {
  const Entries a = random_entries(random, Type::fp32, {30'000, 5000}, [&](auto row) {
    return row < 1000 ? 600 : row < 20'000 ? 27 : random.between(0, 1);
  });
  const SparseMatrix matrix = make_sparse(gpu(), Type::fp32, a), on_host = make_sparse(host, Type::fp32, a);
  for (const int cols : {1, 4, 64}) {
    const Entries b = dense_entries({5000, cols});
    Matrix found(gpu(), Type::fp32, {30'000, cols}), expected(host, Type::fp32, {30'000, cols});
    multiply(matrix, make_dense(gpu(), Type::fp32, b).dense(), found.upload().dense());
    multiply(on_host, make_dense(host, Type::fp32, b).dense(), expected.upload().dense());
    EXPECT_TRUE(found.device_bytes() == expected.device_bytes()) << cols;
  }
}

TEST_F(GpuGeneral, AfterItsFirstCallAProductCanBeCaptured) {
  const Entries a = skewed(Type::int32), b = dense_entries({a.cols, 3});
  const SparseMatrix matrix = make_sparse(gpu(), Type::int32, a);
  std::optional<SparseMatrix> garbage = make_sparse(gpu(), Type::int32, identity(3));
  (void)exported(*garbage);
  const Matrix x = make_dense(gpu(), Type::fp32, b, Layout::padded_cols);
  Matrix y(gpu(), Type::fp64, {a.rows, 3});
  const OwnStream stream(cudaStreamDefault);
  const GeneralOptions options{.stream = stream.get()};
  multiply(matrix, x.dense(), y.dense(), options);

  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  multiply(matrix, x.dense(), y.dense(), options);
  // None of these may spoil the capture.
  EXPECT_TRUE(
      is_refused(Status::argument, "first use", [&] { multiply(matrix.transposed(), x.dense(), y.dense(), options); }));
  EXPECT_TRUE(is_refused(Status::argument, "captured", [&] { (void)multiply_to_sparse(matrix, matrix, options); }));
  garbage.reset();
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);

  cudaGraphExec_t runnable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&runnable, graph), cudaSuccess);
  for (int run = 0; run < 2; ++run) {
    y.upload();
    ASSERT_EQ(cudaGraphLaunch(runnable, stream.get()), cudaSuccess);
    stream.wait();
    EXPECT_TRUE(holds(y, a * b));
  }
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

TEST_F(GpuGeneral, ThreadsShareOneMatrixFromItsFirstUse) {
  const Entries a = skewed(Type::fp32, 4000), b = dense_entries({a.cols, 4});
  const SparseMatrix matrix = make_sparse(gpu(), Type::fp32, a, {spmul::Layout::csc});
  const Matrix x = make_dense(gpu(), Type::fp32, b);
  const Entries product = a * b, square = a * a;
  std::array<std::jthread, 4> threads;
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const OwnStream stream;
      const Matrix y = make_dense(gpu(), Type::fp32, {a.rows, 4});
      for (int run = 0; run < 20; ++run) multiply(matrix, x.dense(), y.dense(), {.beta = 1, .stream = stream.get()});
      EXPECT_TRUE(holds(multiply_to_sparse(matrix, matrix, {.stream = stream.get()}), square));
      EXPECT_TRUE(holds(y, 20.0 * product));
    });
  }
}

TEST_F(GpuGeneral, DestroyingAMatrixWaitsForItsProducts) {
  std::optional<SparseMatrix> matrix = make_sparse(gpu(), Type::fp32, identity(4));
  const Matrix x = make_dense(gpu(), Type::fp32, identity(4)), y = make_dense(gpu(), Type::fp32, {4, 4});
  const OwnStream stream;
  multiply(*matrix, x.dense(), y.dense(), {.stream = stream.get()});
  const auto delay = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  ASSERT_EQ(cudaLaunchHostFunc(stream.get(), delay, nullptr), cudaSuccess);
  multiply(*matrix, x.dense(), y.dense(), {.beta = 1, .stream = stream.get()});
  matrix.reset();
  EXPECT_TRUE(holds(y, 2.0 * identity(4)));
}

TEST_F(GpuGeneral, DestroyingAFactorWaitsForAProductThatFailed) {
  // The product is left with work queued behind a delay, by an allocator that then refuses it.
  struct Trap {
    cudaStream_t stream;
    bool is_set = false;
    std::atomic<bool> has_drained = false;
  };
  const OwnStream stream;
  Trap trap{stream.get()};
  const auto allocate = [](std::size_t bytes, int, Stream, void* self) -> void* {
    const auto delay = [](void* sprung) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      static_cast<Trap*>(sprung)->has_drained = true;
    };
    void* data = nullptr;
    if (const auto* found = static_cast<Trap*>(self); found->is_set)
      cudaLaunchHostFunc(found->stream, delay, self);
    else
      cudaMalloc(&data, bytes);
    return data;
  };
  const auto deallocate = [](void* data, std::size_t, int, Stream, void*) { cudaFree(data); };
  const auto a = make_sparse(gpu(), Type::fp32, identity(4), {}, {.allocator = {allocate, deallocate, &trap}});
  std::optional<SparseMatrix> b = make_sparse(gpu(), Type::fp32, identity(4));
  trap.is_set = true;
  EXPECT_TRUE(
      is_refused(Status::memory, "out of memory", [&] { (void)multiply_to_sparse(a, *b, {.stream = stream.get()}); }));
  b.reset();
  EXPECT_TRUE(trap.has_drained);
  stream.wait();
}

TEST_F(GpuGeneral, RunningOutOfMemoryAtAnyStepLosesNothing) {
  const Entries a = skewed(Type::fp32);
  const Arrays arrays(gpu(), Type::fp32, a, {spmul::Layout::coo});
  const Matrix x = make_dense(gpu(), Type::fp32, dense_entries({a.cols, 3})),
               y = make_dense(gpu(), Type::fp32, {a.rows, 3});
  for (int grants = 0;; ++grants) {
    Ledger ledger{.grants_left = grants};
    try {
      const SparseMatrix matrix(arrays.view(), ledger.options());
      multiply(matrix.transposed(), x.dense(), y.dense());
      multiply(matrix, x.dense(), y.dense());
      const SparseMatrix result = multiply_to_sparse(matrix, matrix, {.beta = 2, .c = matrix});
      ledger.grants_left = INT32_MAX;
      EXPECT_TRUE(holds(result, a * a + 2.0 * a));
      EXPECT_GT(grants, 20);
      return;
    } catch (const Error& error) {
      ASSERT_EQ(error.status(), Status::memory) << error.what();
      ASSERT_EQ(ledger.live, 0);
    }
  }
}

TEST_F(GpuGeneral, SlicesKeepToTheBudget) {
  constexpr std::size_t budget = 4 << 20;
  Ledger ledger;
  const auto a = make_sparse(gpu(), Type::fp32, full({2, 1000}, [] { return 1.0; }), {}, ledger.options());
  const auto b = make_sparse(gpu(), Type::fp32, full({1000, 500}, [] { return 1.0; }));
  EXPECT_TRUE(holds(multiply_to_sparse(a, b, {.scratch_bytes = budget}), full({2, 500}, [] { return 1000.0; })));
  EXPECT_GT(ledger.peak, budget / 2);
  EXPECT_LT(ledger.peak, budget + (256 << 10));
}

TEST_F(GpuGeneral, SmallProductTakesLittleMemory) {
  Ledger ledger;
  const auto a = make_sparse(gpu(), Type::int64, identity(3), {spmul::Layout::csc}, ledger.options());
  const Matrix x = make_dense(gpu(), Type::fp32, full({3, 1}, [] { return 0.5; }));
  const Matrix y = make_dense(gpu(), Type::fp64, {3, 1, {}});
  multiply(a, x.dense(), y.dense());
  EXPECT_GT(ledger.peak, 0);
  EXPECT_LT(ledger.peak, 64 << 10);
}

/// Listing all 216 million products before adding them would take gigabytes.
TEST_F(GpuGeneral, FullMatrixSquaredTakesLittleMemory) {
  Ledger ledger;
  const auto a = make_sparse(gpu(), Type::fp32, full({600, 600}, [] { return 1.0; }), {}, ledger.options());
  const SparseMatrix square = multiply_to_sparse(a, a);
  EXPECT_GE(ledger.peak, square.bytes());
  EXPECT_LT(ledger.peak, 16 << 20);
}

TEST_F(GpuGeneral, ResultWithMoreThan2To31Entries) {
  constexpr std::int64_t order = 50'000;
  const SparseMatrix a = make_sparse(gpu(), Type::fp32, full({order, 1}, [] { return 1.0; }));
  const Entries x = full({order, 1}, [&] { return random.between(0, 3); });
  std::optional<SparseMatrix> outer;
  try {
    outer = multiply_to_sparse(a, a.transposed());
  } catch (const Error& error) {
    EXPECT_NE(std::string_view(error.what()).find("2500000000 entries"), std::string_view::npos) << error.what();
    return;
  }
  EXPECT_EQ(outer->entries(), order * order);
  Number total = 0;
  for (const Entry& entry : x.list) total += entry.value;
  const Matrix vector = make_dense(gpu(), Type::fp32, x);
  EXPECT_TRUE(holds(multiply_to_sparse(*outer, vector.dense()), full({order, 1}, [&] { return total; })));
}

}  // namespace
}  // namespace spmul::test
