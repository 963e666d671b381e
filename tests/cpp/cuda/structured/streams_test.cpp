// What only a GPU has: streams, graphs, overlapped launches and very large weights.
#include <algorithm>
#include <deque>
#include <thread>

#include "api/structured/trial.hpp"

namespace spmul::test {
namespace {

using cuda::check;

class OwnStream {
 public:
  OwnStream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "making a stream"); }
  ~OwnStream() { cudaStreamDestroy(stream_); }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;

  [[nodiscard]] cudaStream_t get() const { return stream_; }
  void wait() const { check(cudaStreamSynchronize(stream_), "waiting"); }

  /// Captures `work`, then for each of three replays calls before(), replays, waits and calls after().
  template <class Work, class Before, class After>
  void replay(Work work, Before before, After after) const {
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capturing");
    work();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replayable = nullptr;
    check(cudaStreamEndCapture(stream_, &graph), "ending a capture");
    check(cudaGraphInstantiate(&replayable, graph), "making a graph");
    for (int i = 0; i < 3; ++i) {
      before();
      check(cudaGraphLaunch(replayable, stream_), "replaying");
      wait();
      after();
    }
    cudaGraphExecDestroy(replayable);
    cudaGraphDestroy(graph);
  }

 private:
  cudaStream_t stream_ = nullptr;
};

class GpuStreams : public GpuTest {};

TEST_F(GpuStreams, EightThreadsShareThirtyTwoWeights) {
  constexpr int features = 200, k = 520;
  std::deque<PackedWeight> weights;
  for (int i = 0; i < 32; ++i) {
    weights.push_back(PackedWeight::of(Matrix(gpu(), Type::fp16, {features, k}).fill([&](auto, auto row, auto col) {
      return (col + row) % 2 * (i + 1);
    })));
  }
  const auto work = [&](int thread) {
    const OwnStream stream;
    const int tokens = 1 << thread;
    Matrix x(gpu(), Type::fp16, {tokens, k}), out(gpu(), Type::fp32, {tokens, features});
    x.fill([&](auto...) { return thread + 1; });
    for (int call = 0; call < 96; ++call) {
      const int i = (call + 4 * thread) % 32;
      linear(x.dense(), weights[i].packed(), out.dense(),
             {.kernel = static_cast<Kernel>(call % 4), .stream = stream.get()});
      stream.wait();
      const Bytes bytes = out.device_bytes();
      const std::span result(reinterpret_cast<const float*>(bytes.data()), bytes.size() / 4);
      ASSERT_EQ(std::ranges::count(result, k / 2 * (i + 1) * (thread + 1)), tokens * features);
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) threads.emplace_back(work, thread);
}

TEST_F(GpuStreams, AGraphCompressesAndMultipliesAtOnce) {
  for (const int tokens : {3, 700}) {
    Trial trial(gpu(), {.features = 1024, .tokens = tokens, .k = 512}, 1);
    const OwnStream stream;
    stream.replay(
        [&] {
          compress_async(trial.weight().dense(), trial.packed().packed(), {}, stream.get());
          trial.launch(stream.get());
        },
        [&] {
          trial.out().upload();
          trial.packed().buffer().write(Bytes(trial.packed().buffer().size(), std::byte{0x44}));
        },
        [&] { EXPECT_TRUE(trial.judge()); });
  }
}

TEST_F(GpuStreams, WaitingInACaptureIsRefusedAndTheCaptureSurvives) {
  Trial trial(gpu(), {.features = 64, .tokens = 8, .k = 64}, 1);
  const OwnStream stream;
  stream.replay(
      [&] {
        EXPECT_THROW(compress(trial.weight().dense(), trial.packed().packed(), stream.get()), Error);
        trial.launch(stream.get());
      },
      [&] { trial.out().upload(); }, [&] { EXPECT_TRUE(trial.judge()); });
}

/// Launches overlap, so each must wait for the one before it both to finish writing and to finish reading.
TEST_F(GpuStreams, AChainOfProductsKeepsItsOrder) {
  constexpr int size = 2048, links = 60;
  Matrix shift(gpu(), Type::fp16, {size, size});
  shift.fill([](auto, auto row, auto col) { return col == (row + 129) % size ? 1 : 0; });
  const PackedWeight weight = PackedWeight::of(shift);
  for (const int tokens : {2, 300}) {
    std::array buffers{Matrix(gpu(), Type::fp16, {tokens, size}), Matrix(gpu(), Type::fp16, {tokens, size})};
    Matrix expected(host, Type::fp16, {tokens, size});
    expected.fill([](auto, auto, auto col) { return (col + 129 * links) % size; });
    const OwnStream stream;
    stream.replay(
        [&] {
          for (int i = 0; i < links; ++i) {
            linear(buffers.at(i % 2).dense(), weight.packed(), buffers.at(1 - i % 2).dense(),
                   {.kernel = static_cast<Kernel>(i / 3 % 4), .stream = stream.get()});
          }
        },
        [&] { buffers[0].fill([](auto, auto, auto col) { return col; }); },
        [&] { EXPECT_TRUE(buffers[0].device_bytes() == expected.host_bytes()); });
  }
}

TEST_F(GpuStreams, AHundredCallsGiveTheSameBits) {
  Trial trial(gpu(), {.out_type = Type::fp32, .features = 256, .tokens = 40, .k = 4096, .exact = false}, 1);
  for (const Kernel kernel : {Kernel::narrow, Kernel::wide, Kernel::mma}) {
    ASSERT_TRUE(trial.run(kernel));
    const Bytes first = trial.out().device_bytes();
    for (int call = 1; call < 100; ++call) {
      ASSERT_TRUE(trial.run(kernel));
      ASSERT_TRUE(trial.out().device_bytes() == first);
    }
  }
}

class GpuLimits : public GpuTest {};

TEST_F(GpuLimits, AWeightMayHaveMoreThanTwoToTheThirtyOneElements) {
  // Row r is a window on one vector, so the dense weight takes no memory. Its packed values pass 2^32 bytes.
  constexpr std::int64_t features = 66000, k = 65536, tokens = 8;
  if (gpu_info().memory_bytes < std::size_t{6} << 30) GTEST_SKIP() << "needs 6 GB on the GPU";
  Matrix line(gpu(), Type::fp16, {1, k + 4 * features}), x(gpu(), Type::fp16, {tokens, k});
  Random random(1);
  fill_pruned(line, Pattern::two_of_four, random, [&] { return random.between(-2, 2); });
  x.fill([&](auto...) { return random.between(-2, 2); });
  Dense weight = line.dense();
  weight.rows = features;
  weight.cols = k;
  weight.row_stride = 4;
  const PackedWeight packed(weight);
  compress(weight, packed.packed());

  Matrix out(gpu(), Type::fp32, {tokens, features});
  linear(x.dense(), packed.packed(), out.upload().dense(), {.kernel = Kernel::mma});
  const Bytes result = out.device_bytes();
  for (std::int64_t feature = features - 1; feature >= 0; feature -= 997) {
    float sum = 0;
    for (std::int64_t i = 0; i < k; ++i) {
      sum += line.host_view().load<float>(0, 0, 4 * feature + i) * x.host_view().load<float>(0, tokens - 1, i);
    }
    ASSERT_EQ(out.view_of(result).at<float>(0, tokens - 1, feature), sum) << feature;
  }
  for (const Kernel kernel : {Kernel::narrow, Kernel::wide}) {
    linear(x.dense(), packed.packed(), out.upload().dense(), {.kernel = kernel});
    EXPECT_TRUE(out.device_bytes() == result);
  }
}

}  // namespace
}  // namespace spmul::test
