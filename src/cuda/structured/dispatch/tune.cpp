#include "cuda/structured/dispatch/tune.hpp"

#include <algorithm>
#include <memory>

#include "cuda/runtime.hpp"

namespace spmul::cuda {
namespace {

template <auto Destroy>
struct Destroyer {
  template <class T>
  void operator()(T* handle) const {
    Destroy(handle);
  }
};

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Memory = Owned<std::byte*, cudaFree>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Replay = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Memory allocate(std::int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes), "allocating memory for tuning");
  return Memory(static_cast<std::byte*>(data));
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "making an event");
  return Event(event);
}

/// A product on scratch memory and a stream of its own.
class Bench {
 public:
  Bench(Queue queue, const Product& product) : queue_(queue), product_(product) {
    check(cudaStreamSynchronize(stream_of(queue)), "waiting for the operands");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
    stream_.reset(stream);
    queue_.stream = stream;
    copy_weight();
    redirect_output();
  }

  /// The graph has one call for each copy of the weight.
  [[nodiscard]] Replay capture(const Choice& choice) const {
    launch_product(queue_, product_, choice);  // A failure is clearer outside a capture.
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal), "starting a capture");
    std::exception_ptr failure;
    try {
      Product call = product_;
      for (int copy = 0; copy < copies_; ++copy) {
        call.weight.data = weights_.get() + copy * weight_pitch_;
        launch_product(queue_, call, choice);
      }
    } catch (const Error&) {
      failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream_.get(), &captured);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    if (failure) std::rethrow_exception(failure);
    check(ended, "ending a capture");
    cudaGraphExec_t replay = nullptr;
    check(cudaGraphInstantiate(&replay, captured), "making a graph");
    return Replay(replay);
  }

  [[nodiscard]] float microseconds_a_call(const Replay& replay, double calls) const {
    const int replays = std::max(static_cast<int>(calls / copies_), 1);
    for (int i = -1; i < replays; ++i) {  // The first uploads the graph, and keeps the GPU busy as the others queue.
      if (i == 0) check(cudaEventRecord(start_.get(), stream_.get()), "starting the clock");
      check(cudaGraphLaunch(replay.get(), stream_.get()), "replaying a graph");
    }
    check(cudaEventRecord(stop_.get(), stream_.get()), "stopping the clock");
    check(cudaEventSynchronize(stop_.get()), "timing a kernel");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "reading the clock");
    return 1000 * milliseconds / static_cast<float>(replays * copies_);
  }

 private:
  void copy_weight() {
    const PackedView& weight = product_.weight;
    const std::int64_t bytes = packed_extent(weight), l2_bytes = card(queue_.device.index).l2_bytes;
    weight_pitch_ = round_up(bytes + 1, 512);  // Each copy is aligned as PyTorch would allocate it, and none is empty.
    // The copies fill L2 four times. A graph of few calls would mostly time its own launch, so only long calls make do
    // with one copy.
    const std::int64_t fewest = product_.tokens() > 1024 || bytes > 8 * l2_bytes ? 1 : 4;
    copies_ = static_cast<int>(std::clamp<std::int64_t>(ceil_div(4 * l2_bytes, weight_pitch_), fewest, 64));
    weights_ = allocate(copies_ * weight_pitch_);
    for (int copy = 0; copy < copies_ && bytes > 0; ++copy) {
      check(cudaMemcpyAsync(weights_.get() + copy * weight_pitch_, weight.data, bytes, cudaMemcpyDeviceToDevice,
                            stream_.get()),
            "copying the weight");
    }
  }

  /// The scratch output has the real one's strides and alignment, which decide what a kernel does.
  void redirect_output() {
    View& out = product_.out;
    std::int64_t below = 0, above = 1;
    for (const std::int64_t span :
         {(out.batches - 1) * out.batch_stride, (out.rows - 1) * out.row_stride, (out.cols - 1) * out.col_stride}) {
      (span < 0 ? below : above) += std::abs(span);
    }
    const auto misalignment = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(out.data) % 256);
    const std::int64_t first = round_up(below * size_of(out.type), 256) + misalignment;
    out_ = allocate(first + above * size_of(out.type));
    out.data = out_.get() + first;
  }

  Queue queue_;
  Product product_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Event start_ = make_event(), stop_ = make_event();
  Memory weights_, out_;
  std::int64_t weight_pitch_ = 0;
  int copies_ = 1;
};

}  // namespace

std::vector<float> time_choices(Queue queue, const Product& product, std::span<const Choice> choices, int rounds,
                                double round_microseconds) {
  const Bench bench(queue, product);
  std::vector<Replay> replays(choices.size());
  std::vector<std::vector<float>> samples(choices.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < choices.size(); ++i) {
      if (round == 0) replays[i] = bench.capture(choices[i]);
      samples[i].push_back(bench.microseconds_a_call(replays[i], round_microseconds / choices[i].microseconds));
    }
  }
  std::vector<float> medians;
  for (std::vector<float>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

TunedConfig find_fastest(Queue queue, const Product& product, std::vector<Choice> choices) {
  // The model is never so far out that a configuration with twice the best estimate could win.
  const Choice by_default = choices.front();
  std::erase_if(choices, [&](const Choice& c) { return c.microseconds > 2 * by_default.microseconds; });
  const std::vector<float> heats = time_choices(queue, product, choices, 1, 300);
  for (std::size_t i = 0; i < choices.size(); ++i) choices[i].microseconds = heats[i];

  // The default and the best six run for 4 ms at a time, since short runs hide what the power limit does to the clock.
  std::ranges::sort(choices.begin() + 1, choices.end(), {}, &Choice::microseconds);
  choices.resize(std::min<std::size_t>(choices.size(), 7));
  const std::vector<float> finals = time_choices(queue, product, choices, 3, 4000);
  const auto best = std::ranges::min_element(finals) - finals.begin();
  return {choices[best].config, {finals[best], finals.front()}};
}

}  // namespace spmul::cuda
